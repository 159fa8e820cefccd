"""The LightningModule."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import IO, Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.checkpoint.folder import Location
from abreast.engine.reduce.base import scale_gradients, values_of
from abreast.engine.spec import mark_trained
from abreast.errors import CheckpointError, ConfigurationError, require_choice, warn
from abreast.lightning import logs
from abreast.lightning.attributes import Attributes, as_lightning
from abreast.lightning.checkpoints import read_model
from abreast.lightning.data import TRANSFER_HOOKS, DataHooks
from abreast.lightning.hyperparameters import HasHyperparameters, rebuilt
from abreast.trainer.module import Module
from abreast.utils.nested import map_leaves
from abreast.utils.optimizers import Schedule, parameters_of
from abreast.utils.patching import Patches

T = TypeVar("T", bound="LightningModule")
BACKWARD_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward")


class LightningModule(DataHooks, HasHyperparameters, Module):
    """An `abreast.Module` with the methods and hooks of Lightning's. It needs `abreast.lightning.Trainer`.

    Examples:
        >>> class Line(L.LightningModule):
        ...     def __init__(self, lr):
        ...         super().__init__()
        ...         self.save_hyperparameters()
        ...         self.layer = nn.Linear(8, 1)
        ...     def training_step(self, batch, batch_idx):
        ...         return mse_loss(self.layer(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), self.hparams.lr)
        >>> trainer = L.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(Line(lr=0.05), loader)
        >>> Line.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams.lr
        0.05
    """

    strict_loading = True
    example_input_array: Any = None
    required_trainer = "abreast.lightning.Trainer"
    extra_hooks = (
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
        schedules = self._running("lr_scheduler_step").optimization.schedules
        schedule = next((each for each in schedules if each.scheduler is scheduler), None) or Schedule(scheduler)
        schedule.step(metric, steps=self.global_step, epochs=self.current_epoch + 1)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by value, or by the norm of the full gradient, even if it is sharded."""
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
        if (session := self.current_session) is None:
            warn(f"{name!r} is logged outside a Trainer call, and is not kept.")
            return
        if enable_graph or sync_dist_group is not None:
            raise ConfigurationError(
                "A metric is a plain number over all ranks. Leave out enable_graph and sync_dist_group."
            )
        state = self._trainer.lightning_state
        several = session.engine.in_step and len(session.loaders.get(session.state.stage or "", ())) > 1
        suffix = f"/dataloader_idx_{state.loader_index}" if several and add_dataloader_idx else ""
        options: dict[str, Any] = {"on_step": on_step, "on_epoch": on_epoch, "reduce_fx": reduce_fx, "logger": logger}
        options |= {"prog_bar": prog_bar, "batch_size": batch_size, "suffix": suffix}
        logs.record(state, session.metric_logger, name, value, **options)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """Return the plain torch optimizers. During the call, they have the methods that Lightning's wrapper adds."""
        found, trainer = super().optimizers(), self._trainer
        for optimizer in trainer.optimizers if use_pl_optimizer else ():
            if not hasattr(optimizer, "toggle_model"):
                patches = trainer.require_session().exit_stack.enter_context(closing(Patches()))
                # An optimizer that wraps another, as Lookahead does, already uses this attribute.
                if not hasattr(optimizer, "optimizer"):
                    patches.set(optimizer, "optimizer", optimizer)
                patches.set(
                    optimizer, "toggle_model", lambda sync_grad=True, own=optimizer: self.toggled_optimizer(own)
                )
        return found

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        self._running("manual_backward")
        self._trainer.call_backward_hook("on_before_backward", loss)
        super().manual_backward(loss, **options)
        self._trainer.call_backward_hook("on_after_backward")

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
        """Build the module from an Abreast or Lightning checkpoint, on the CPU or on `map_location`.

        `kwargs` replace saved hyperparameters. `weights_only=False` trusts the checkpoint to name code to run.
        """
        if "hparams_file" in kwargs or not isinstance(map_location, str | torch.device | None):
            raise ConfigurationError(
                "load_from_checkpoint takes a device as map_location, and hyperparameters by name."
            )
        if hasattr(checkpoint_path, "read"):
            raise ConfigurationError("load_from_checkpoint takes a path or a URL, not an open file.")
        saved, unedited = read_model(checkpoint_path, weights_only)
        module = rebuilt(cls, saved, kwargs)
        module.configure_model()
        # A folder has what a saving hook has removed, and tells what it has added.
        own, edited = module.state_dict().keys(), saved["state_dict"].keys() if unedited else set()
        added, removed = edited - unedited.keys() - own, (unedited.keys() - edited) & own
        module.on_load_checkpoint(saved)
        weights = saved["state_dict"]
        weights |= {name: unedited[name] for name in removed - weights.keys()}
        for name in added:
            weights.pop(name, None)
        try:
            module.load_state_dict(weights, module.strict_loading if strict is None else strict)
        except RuntimeError as error:
            raise CheckpointError(f"{checkpoint_path} does not fit this model. {error}") from None
        mark_trained(module)
        return module if map_location is None else module.to(map_location)

    @property
    def _trainer(self) -> Attributes:
        return as_lightning(self.trainer)

    @property
    def logger(self) -> Any:
        return None if self.trainer is None else self._trainer.logger

    @property
    def loggers(self) -> list[Any]:
        return [] if self.trainer is None else list(self._trainer.loggers)

    @property
    def local_rank(self) -> int:
        return 0 if self.trainer is None else int(self._trainer.local_rank)

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.parameters() if p.is_floating_point()), torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"
