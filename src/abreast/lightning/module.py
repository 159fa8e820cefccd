"""The LightningModule."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import IO, Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.checkpoint.folder import Location
from abreast.engine.reduce.base import scale_gradients, values_of
from abreast.engine.spec import mark_trained
from abreast.errors import CheckpointError, ConfigurationError, require_choice, warn
from abreast.lightning import logs
from abreast.lightning.checkpoints import read_checkpoint
from abreast.lightning.data import TRANSFER_HOOKS, DataHooks, defines
from abreast.lightning.hyperparameters import HasHyperparameters, rebuilt
from abreast.trainer.module import Module
from abreast.utils.nested import map_leaves
from abreast.utils.optimizers import parameters_of
from abreast.utils.patching import Patches

T = TypeVar("T", bound="LightningModule")
BACKWARD_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")


class LightningModule(DataHooks, HasHyperparameters, Module):
    strict_loading = True
    example_input_array: Any = None
    _trainer: Any
    _services: Any
    _loader_index = 0
    _reads_returned_weight = False
    _more_hooks = (
        *(*BACKWARD_HOOKS, *TRANSFER_HOOKS, "prepare_data"),
        *("configure_callbacks", "configure_gradient_clipping", "lr_scheduler_step", "optimizer_step"),
    )

    def configure_callbacks(self) -> Any:
        """Callbacks that replace the Trainer's of the same class, or join them."""
        return []

    def on_before_zero_grad(self, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, loss: Tensor) -> None: ...

    def on_after_backward(self) -> None: ...

    def lr_scheduler_step(self, scheduler: Any, metric: float | None) -> None:
        super()._step_scheduler(scheduler, metric)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """By the norm of the whole gradient, however it is sharded, or by value."""
        require_choice("gradient_clip_algorithm", gradient_clip_algorithm or "norm", ("norm", "value"))
        parameters, engine = parameters_of(optimizer), self._running("clip_gradients").engine
        if not gradient_clip_val:
            return
        if gradient_clip_algorithm == "value":
            for values in values_of(parameters):
                values.detach().clamp_(-gradient_clip_val, gradient_clip_val)
        elif (gradients := getattr(engine, "gradients", None)) is None or "deepspeed" in self._trainer.strategy.name:
            raise ConfigurationError("This strategy clips by itself. Use Trainer(gradient_clip_val=...).")
        else:
            scale_gradients(parameters, min(1.0, gradient_clip_val / (gradients.norm(parameters) + 1e-6)))

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: float | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """The result is that of all ranks which log the name, whatever `sync_dist` and `rank_zero_only` say."""
        run = self._services
        if run is None:
            warn(f"{name!r} is logged outside a Trainer call, and is not kept.")
            return
        if enable_graph or sync_dist_group is not None:
            raise ConfigurationError(
                "A metric is a plain number over all ranks. Leave out enable_graph and sync_dist_group."
            )
        several = run.book.objects.in_step and len(self._trainer._feeds.get(run.progress.stage, ())) > 1
        suffix = f"/dataloader_idx_{self._loader_index}" if several and add_dataloader_idx else ""
        options: dict[str, Any] = {"on_step": on_step, "on_epoch": on_epoch, "reduce_fx": reduce_fx, "logger": logger}
        logs.record(self._trainer, run, name, value, **options, prog_bar=prog_bar, batch_size=batch_size, suffix=suffix)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """They are torch's own either way. For the length of the call, they have what Lightning's wrapper adds."""
        found, trainer = super().optimizers(), self._trainer
        for optimizer in trainer.optimizers if use_pl_optimizer else ():
            if not hasattr(optimizer, "toggle_model"):
                patches = trainer._call.stack.enter_context(closing(Patches()))
                # One that wraps another, as Lookahead does, has the name in use.
                if not hasattr(optimizer, "optimizer"):
                    patches.set(optimizer, "optimizer", optimizer)
                patches.set(
                    optimizer, "toggle_model", lambda sync_grad=True, own=optimizer: self.toggled_optimizer(own)
                )
        return found

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        self._tell("on_before_backward", loss)
        super().manual_backward(loss, **options)
        self._tell("on_after_backward")

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze what only the other optimizers train, until `untoggle_optimizer`."""
        own = set(parameters_of(optimizer))
        others = [p for p in parameters_of(*self._trainer.optimizers) if p.requires_grad and p not in own]
        vars(self).setdefault("_toggled", []).extend(parameter.requires_grad_(False) for parameter in others)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        for parameter in vars(self).pop("_toggled", ()):
            parameter.requires_grad_(True)

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor with a new first dimension over the ranks. Rows of unequal number are joined, as one rank's."""
        if group is not None:
            raise ConfigurationError("all_gather is over all data ranks. Leave out group.")

        def gather(leaf: Any) -> Any:
            tensor = torch.as_tensor(leaf, device=self.device)
            if self._trainer.world_size == 1:
                return tensor
            rows = torch.atleast_1d(tensor)
            joined, counts = (
                Module.all_gather(self, each) for each in (rows, torch.tensor([len(rows)]).to(self.device))
            )
            return joined.view(len(counts), *tensor.shape) if len(counts.unique()) == 1 else joined[None]

        with nullcontext() if sync_grads else torch.no_grad():
            return map_leaves(gather, data)

    def freeze(self) -> None:
        self.requires_grad_(False).eval()

    def unfreeze(self) -> None:
        self.requires_grad_(True).train()

    def to_torchscript(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError("Abreast has no to_torchscript. Use torch.export.export(model, example_inputs).")

    def to_onnx(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError("Abreast has no to_onnx. Use torch.onnx.export(model, example_inputs, path).")

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.global_rank == 0:
            print(*args, **kwargs)

    @classmethod
    def load_from_checkpoint(
        cls: type[T],
        checkpoint_path: Location | IO[bytes],
        map_location: str | torch.device | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> T:
        """Abreast's or Lightning's, onto the CPU or `map_location`. `kwargs` replace hyperparameters."""
        if "hparams_file" in kwargs or not isinstance(map_location, str | torch.device | None):
            raise ConfigurationError(
                "load_from_checkpoint takes a device as map_location, and hyperparameters by name."
            )
        if hasattr(checkpoint_path, "read"):
            raise ConfigurationError("load_from_checkpoint takes a path or a URL, not an open file.")
        saved = read_checkpoint(checkpoint_path)
        module = rebuilt(cls, saved, kwargs)
        module.configure_model()
        module.on_load_checkpoint(saved)
        try:
            module.load_state_dict(saved["state_dict"], module.strict_loading if strict is None else strict)
        except RuntimeError as error:
            raise CheckpointError(f"{checkpoint_path} does not fit this model. {error}") from None
        mark_trained(module)
        return module if map_location is None else module.to(map_location)

    @property
    def logger(self) -> Any:
        return None if self._trainer is None else self._trainer.logger

    @property
    def loggers(self) -> list[Any]:
        return [] if self._trainer is None else list(self._trainer.loggers)

    @property
    def local_rank(self) -> int:
        return 0 if self._trainer is None else int(self._trainer.local_rank)

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.parameters() if p.is_floating_point()), torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _require_trainer(self, trainer: object) -> None:
        if not hasattr(trainer, "lightning_module"):
            raise ConfigurationError(f"{type(self).__name__} is a LightningModule. Use abreast.lightning.Trainer.")

    def _tell(self, hook: str, *args: Any) -> None:
        if self._services.book.is_suspended:
            return
        for callback in self._trainer.callbacks:
            if hasattr(callback, hook):
                getattr(callback, hook)(self._trainer, self, *args)
        getattr(self, hook)(*args)

    def _deliver(self, batch: Any, move: Callable[[Any], Any], loader_index: int, batch_index: int) -> Any:
        trainer = self._trainer
        vars(self)["_loader_index"], trainer._batch_index = loader_index, batch_index
        trainer._end_backward()
        owners = trainer.datamodule, self
        before, transfer, after = (
            next((getattr(owner, name) for owner in owners if defines(owner, DataHooks, name)), None)
            for name in TRANSFER_HOOKS
        )
        batch = batch if before is None else before(batch, loader_index)
        batch = move(batch) if transfer is None else transfer(batch, self.device, loader_index)
        return batch if after is None else after(batch, loader_index)

    def _around(self, stage: str, step: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
        if stage != "train":
            return step
        trainer, cleared_at = self._trainer, -1
        tells = self.automatic_optimization and trainer._follows_backward
        (feed,) = trainer._feeds["training"]

        def train(batch: Any, index: int) -> Any:
            nonlocal cleared_at
            # Manual steps branch on it, as in `batch_idx % 2`, and ranks that run side by side must branch alike.
            is_round = not self.automatic_optimization and not feed.split
            output = step(batch, index // trainer.data_world_size if is_round else index)
            output = {"loss": output} if isinstance(output, Tensor) else output
            if tells and cleared_at != trainer.global_step:
                cleared_at = trainer.global_step
                self._tell("on_before_zero_grad", trainer.optimizers[0])
            if tells and isinstance(output, Mapping) and "loss" in output and not self._services.book.is_suspended:
                self._tell("on_before_backward", output["loss"])
                trainer._in_backward = True
            return output

        return train

    def _step_scheduler(self, scheduler: Any, metric: float | None) -> None:
        self.lr_scheduler_step(scheduler, metric)

    def _optimization(self) -> Any:
        returned = self.configure_optimizers()
        if returned is None:
            warn("configure_optimizers returned None, so this fit trains nothing.")
            return torch.optim.SGD([nn.Parameter(torch.zeros(1, device=self.device))], 0.0)
        return self._in_the_cores_terms(returned)

    def _in_the_cores_terms(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._in_the_cores_terms(part) for part in item]
        if not isinstance(item, Mapping):
            return item
        if "scheduler" not in item:
            kept = {key: value for key, value in item.items() if key != "monitor" or self.automatic_optimization}
            return {key: self._in_the_cores_terms(value) for key, value in kept.items()}
        if item.get("name") and self._trainer is not None:
            self._trainer._rate_names[item["scheduler"].optimizer] = item["name"]
        if not self.automatic_optimization:
            return item["scheduler"]
        plateau = isinstance(item["scheduler"], torch.optim.lr_scheduler.ReduceLROnPlateau)
        if item.get("reduce_on_plateau", plateau) != plateau:
            raise ConfigurationError("reduce_on_plateau follows the scheduler's class. Subclass ReduceLROnPlateau.")
        spare = ("name", "strict", "reduce_on_plateau", *(() if plateau else ["monitor"]))
        return {key: value for key, value in item.items() if key not in spare}

    def _arguments(self) -> dict[str, Any]:
        data = None if self._trainer is None else self._trainer.datamodule
        of_data = data._stored_hyperparameters("datamodule_") if isinstance(data, HasHyperparameters) else {}
        return self._stored_hyperparameters() | of_data
