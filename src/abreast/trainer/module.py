"""The class that users subclass."""

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.errors import ConfigurationError
from abreast.trainer.hooks import ModuleHooks
from abreast.trainer.link import TrainerLink, link_to
from abreast.utils.optimizers import Schedule
from abreast.utils.samples import count_samples

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from abreast.engine.base import Engine
    from abreast.trainer.trainer import Trainer
    from abreast.utils.optimizers import Optimization


class Services(Protocol):
    """What a module can ask of the call that is running it."""

    @property
    def engine(self) -> "Engine": ...

    @property
    def optimization(self) -> "Optimization": ...

    @property
    def in_step(self) -> bool:
        """True in steps and batch hooks, which not all ranks run."""

    def log(self, name: str, value: Any, options: tuple[Any, ...], weight: float | None) -> None: ...


class Module(ModuleHooks, nn.Module):
    """An `nn.Module` with steps, optimizers and hooks."""

    # Set to False to call `manual_backward` and step the optimizers yourself.
    automatic_optimization: bool = True
    # False makes a parameter that a whole update left unused an error. None leaves it to the Trainer.
    find_unused_parameters: bool | None = None
    # Whether `all_gather` is called. None means: if one of this class's methods names it.
    gathers_across_ranks: bool | None = None

    _trainer_link: TrainerLink | None = None
    _services: Services | None = None
    # False for a layer above this one in whose steps the key "weight" is the user's own.
    _reads_returned_weight = True
    # What `torch.compile(module)` applies to a function, if the Trainer was given its result.
    _compiler: Any = None

    def configure_model(self) -> None:
        """Build large layers here. Called at the start of every Trainer call, so build them only once."""
        self.configure_sharded_model()

    def configure_sharded_model(self) -> None:
        """The older name of `configure_model`."""

    def configure_optimizers(self) -> Any:
        """An optimizer, `{"optimizer": o, "lr_scheduler": {"scheduler": s, ...}}`, or a list of those."""
        raise NotImplementedError

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """`(batch, batch_idx)`: the mean loss, `{"loss": ...}`, or `None` to skip the batch.

        `{"loss": ..., "weight": ...}` also says what the loss is a mean over, in place of `batch_weight`.
        """
        raise NotImplementedError

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """`(batch, batch_idx)`, with `dataloader_idx` as a third argument if you want it."""
        raise NotImplementedError

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like `validation_step`."""
        raise NotImplementedError

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Like `validation_step`, returning the batch's output. By default, `self(batch)`."""
        return self(args[0])

    def batch_weight(self, batch: Any) -> float | Tensor:
        """What the loss and the metrics are a mean over: samples by default, tokens for a token loss."""
        return count_samples(batch)

    def log(
        self,
        name: str,
        value: Any,
        *,
        reduce_fx: Literal["mean", "sum", "min", "max"] = "mean",
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        prog_bar: bool = False,
        batch_size: float | None = None,
        sync_dist: Literal[True] = True,
    ) -> None:
        """Record a number or a torchmetrics object. The result is always that of all ranks.

        Args:
            name: Values are joined by name, so ranks may log different names in any order.
            value: A number, a tensor of one element, or a torchmetrics object that the module holds.
            reduce_fx: How values combine. A mean is weighted by `batch_weight`.
            on_step: In training, False leaves the name out of the report every `log_every_n_steps`.
            on_epoch: In training, False leaves it out of the epoch's report.
            prog_bar: Show it beside the progress bar.
            batch_size: This value's weight, in place of `batch_weight`.
            sync_dist: Always so.
        """
        if not sync_dist:
            raise ConfigurationError(
                f"{name!r} is logged with sync_dist=False, but metrics are always global. Leave it out."
            )
        (self._services or self._running("log")).log(name, value, (reduce_fx, on_step, on_epoch, prog_bar), batch_size)

    def log_dict(self, values: Mapping[str, Any], **options: Any) -> None:
        """`log` each item of a dict or of a torchmetrics `MetricCollection`."""
        collection: Any = values
        # A collection's plain `items()` would copy every metric's state.
        items = collection.items(copy_state=False) if hasattr(values, "compute_groups") else values.items()
        for name, value in items:
            self.log(name, value, **options)

    def optimizers(self) -> Any:
        """The optimizer, or a list where there are several."""
        optimizers: list[Optimizer] = self._running("optimizers").optimization.optimizers
        return optimizers[0] if len(optimizers) == 1 else list(optimizers)

    def lr_schedulers(self) -> Any:
        """The scheduler, a list where there are several, or `None`."""
        schedulers = [entry.scheduler for entry in self._running("lr_schedulers").optimization.schedules]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        """`loss.backward(**options)` for manual optimization. Leaves the gradient of all ranks in place."""
        self._running("manual_backward").engine.manual_backward(loss, **options)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, joined along the first dimension in rank order. Gradients flow back to their ranks."""
        if not isinstance(rows, Tensor):
            raise ConfigurationError(f"all_gather takes a tensor, not a {type(rows).__name__}. Call it for each one.")
        return self._running("all_gather").engine.all_gather(torch.atleast_1d(rows))

    @property
    def trainer(self) -> "Trainer | None":
        """The Trainer that runs, or last ran, this module."""
        return self._trainer

    @property
    def current_epoch(self) -> int:
        return 0 if self._trainer is None else self._trainer.current_epoch

    @property
    def global_step(self) -> int:
        return 0 if self._trainer is None else self._trainer.global_step

    @property
    def global_rank(self) -> int:
        return 0 if self._trainer is None else self._trainer.global_rank

    @property
    def device(self) -> torch.device:
        """Where batches arrive during a Trainer call; otherwise where the first parameter is."""
        if self._services is not None:
            return self._services.engine.device
        first = next(itertools.chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    @property
    def device_mesh(self) -> "DeviceMesh | None":
        """The axes "pipeline", "replicate", "shard" and "tensor", under a strategy that divides the model."""
        return None if self._trainer is None else self._trainer.strategy.device_mesh

    @property
    def _trainer(self) -> "Trainer | None":
        return None if self._trainer_link is None else self._trainer_link.trainer_of(self)

    @_trainer.setter
    def _trainer(self, trainer: "Trainer | None") -> None:
        self._trainer_link = None if trainer is None else link_to(trainer)

    # The next six are for a layer above this one that gives its users more hooks.

    def _require_trainer(self, trainer: object) -> None:
        pass

    def _deliver(self, batch: Any, move: Callable[[Any], Any], loader_index: int, batch_index: int) -> Any:
        return move(batch)

    def _around(self, stage: str, step: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
        return step

    def _optimization(self) -> Any:
        return self.configure_optimizers()

    def _step_scheduler(self, scheduler: Any, metric: float | None) -> None:
        schedules = self._running("lr_scheduler_step").optimization.schedules
        schedule = next((each for each in schedules if each.scheduler is scheduler), None) or Schedule(scheduler)
        schedule.step(metric, steps=self.global_step, epochs=self.current_epoch + 1)

    def _arguments(self) -> dict[str, Any]:
        """What checkpoints are to hold for building this object again."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as a callback's average of the weights, is not part of the run.
        state = nn.Module.__getstate__(self)
        return {key: value for key, value in state.items() if key not in ("_trainer_link", "_services", "_compiler")}

    def _running(self, method: str) -> Services:
        if self._services is None:
            raise ConfigurationError(
                f"self.{method} works only while a Trainer runs this Module, in its steps and hooks."
            )
        return self._services


def overrides(module: Module, name: str) -> bool:
    return name in vars(module) or getattr(type(module), name) is not getattr(Module, name)
