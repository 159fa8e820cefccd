"""The Task of a LightningModule: its transfer and backward hooks, and its forms of `configure_optimizers`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import ConfigurationError, warn
from abreast.lightning.attributes import Attributes
from abreast.lightning.data import TRANSFER_HOOKS, DataHooks, defines
from abreast.lightning.hyperparameters import HasHyperparameters
from abreast.lightning.module import LightningModule
from abreast.lightning.state_dict_edits import keep_only_edits, load_edits
from abreast.session.state import RunState, Stage
from abreast.trainer.task import STEP_NAMES, ModuleTask
from abreast.utils.optimizers import Schedule


class LightningTask(ModuleTask):
    module: LightningModule
    # In a LightningModule's output that key is the user's own.
    reads_returned_weight = False

    def __init__(self, module: LightningModule, compiler: Callable[..., Any] | None, trainer: Attributes) -> None:
        super().__init__(module, compiler)
        self._trainer, self._state = trainer, trainer.lightning_state

    def transfer(self, batch: Any, index: int, loader_index: int, to_device: Callable[[Any], Any]) -> Any:
        self._state.loader_index, self._state.batch_index = loader_index, index
        self._trainer.end_backward()
        owners = self._trainer.datamodule, self.module
        before, transfer, after = (
            next((getattr(owner, name) for owner in owners if defines(owner, DataHooks, name)), None)
            for name in TRANSFER_HOOKS
        )
        batch = batch if before is None else before(batch, loader_index)
        batch = to_device(batch) if transfer is None else transfer(batch, self.module.device, loader_index)
        return batch if after is None else after(batch, loader_index)

    def step(self, stage: Stage, loader_index: int = 0) -> Callable[[Any, int], Any]:
        step, module, trainer = super().step(stage, loader_index), self.module, self._trainer
        if stage != "train":
            own = getattr(module, STEP_NAMES[stage])
            purpose, session = "prediction" if stage == "predict" else stage, trainer.current_session
            loaders = () if session is None else session.loaders.get(purpose, ())
            # It passes its arguments on, and Lightning gives `dataloader_idx` only where there are several loaders.
            takes_any = any(each.kind is each.VAR_POSITIONAL for each in inspect.signature(own).parameters.values())
            return own if takes_any and len(loaders) == 1 else step
        calls_hooks, cleared_at = module.automatic_optimization and self._state.follows_backward, -1

        def train(batch: Any, index: int) -> Any:
            nonlocal cleared_at
            session = trainer.require_session()
            # Manual steps branch on it, as in `batch_idx % 2`, and ranks that run side by side must branch alike.
            is_round = not module.automatic_optimization and not session.data.loader.split
            output = step(batch, index // trainer.data_world_size if is_round else index)
            output = {"loss": output} if isinstance(output, Tensor) else output
            if calls_hooks and cleared_at != trainer.global_step:
                cleared_at = trainer.global_step
                trainer.call_backward_hook("on_before_zero_grad", trainer.optimizers[0])
            has_loss = isinstance(output, Mapping) and "loss" in output
            if calls_hooks and has_loss and not session.metric_logger.is_suspended:
                trainer.call_backward_hook("on_before_backward", output["loss"])
                self._state.in_backward = True
            return output

        return train

    def step_scheduler(self, schedule: Schedule, metric: float | None, state: RunState) -> None:
        self.module.lr_scheduler_step(schedule.scheduler, metric)

    def listeners(self) -> dict[str, Callable[..., Any]]:
        own = super().listeners()
        after: dict[str, Callable[..., None]] = {
            "on_save_checkpoint": keep_only_edits,
            "on_load_checkpoint": partial(load_edits, self.module),
        }

        def edit(name: str, checkpoint: dict[str, Any]) -> None:
            getattr(self.module, name)(checkpoint)
            given, self._state.given_weights = self._state.given_weights, {}
            if given:
                after[name](checkpoint, given)

        return own | {name: partial(edit, name) for name in after if self._state.follows_checkpoints}

    def model_arguments(self) -> dict[str, Any]:
        data = self._trainer.datamodule
        of_data = data.stored_hyperparameters("datamodule_") if isinstance(data, HasHyperparameters) else {}
        of_data |= {} if data is None else {"datamodule_class": type(data).__qualname__}
        return self.module.stored_hyperparameters() | of_data

    def configure_optimizers(self) -> Any:
        returned = self.module.configure_optimizers()
        if returned is None:
            warn("configure_optimizers returned None, so this fit trains nothing.")
            return torch.optim.SGD([nn.Parameter(torch.zeros(1, device=self.module.device))], 0.0)
        return self._in_the_cores_terms(returned)

    def _in_the_cores_terms(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._in_the_cores_terms(part) for part in item]
        if not isinstance(item, Mapping):
            return item
        if "scheduler" not in item:
            is_automatic = self.module.automatic_optimization
            kept = {key: value for key, value in item.items() if key != "monitor" or is_automatic}
            return {key: self._in_the_cores_terms(value) for key, value in kept.items()}
        if item.get("name"):
            self._state.rate_names[item["scheduler"].optimizer] = item["name"]
        if not self.module.automatic_optimization:
            return item["scheduler"]
        plateau = isinstance(item["scheduler"], torch.optim.lr_scheduler.ReduceLROnPlateau)
        if item.get("reduce_on_plateau", plateau) != plateau:
            raise ConfigurationError("reduce_on_plateau follows the scheduler's class. Subclass ReduceLROnPlateau.")
        spare = ("name", "strict", "reduce_on_plateau", *(() if plateau else ["monitor"]))
        return {key: value for key, value in item.items() if key not in spare}
