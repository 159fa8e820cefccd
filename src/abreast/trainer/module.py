"""The class that users subclass."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.errors import ConfigurationError
from abreast.session import SessionCore
from abreast.session.across_batch.passes import call_across_batch
from abreast.trainer.hooks import ModuleHooks
from abreast.trainer.link import TrainerLink, link_to
from abreast.utils.samples import count_samples

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from abreast.trainer.trainer import Trainer


class Module(ModuleHooks, nn.Module):
    """An `nn.Module` that also defines how it is trained: its steps, its optimizers and its hooks.

    Define `training_step` and `configure_optimizers` to fit it, and the other steps as you need them. Write each step
    for one micro-batch on one device. The Trainer moves the batch, runs backward and steps the optimizer.

    Examples:
        >>> class Line(abreast.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = nn.Linear(8, 1)
        ...     def training_step(self, batch, batch_idx):
        ...         loss = mse_loss(self.layer(batch[0]), batch[1])
        ...         self.log("loss", loss)
        ...         return loss
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> trainer = abreast.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(Line(), loader)
        >>> list(trainer.callback_metrics)
        ['loss']
    """

    # Set to False to call `manual_backward` and step the optimizers yourself.
    automatic_optimization: bool = True
    # False makes it an error if no rank uses a parameter in an update. None leaves it to the Trainer.
    find_unused_parameters: bool | None = None
    # Whether `all_gather` is called. None finds out at the first call, which then takes longer.
    gathers_across_ranks: bool | None = None

    # The name of the Trainer subclass that this module needs, if the plain Trainer cannot run it.
    required_trainer: str | None = None
    _trainer_link: TrainerLink | None = None

    def configure_model(self) -> None:
        """Build large layers here. Called at the start of every Trainer call, so build them only once."""
        self.configure_sharded_model()

    def configure_sharded_model(self) -> None:
        """The older name of `configure_model`."""

    def configure_optimizers(self) -> Any:
        """Return an optimizer, `{"optimizer": o, "lr_scheduler": {"scheduler": s, ...}}`, or a list of either."""
        raise NotImplementedError

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)`, and return the mean loss, `{"loss": ...}`, or `None` to skip the batch.

        `{"loss": ..., "weight": ...}` also says what the loss is a mean over, in place of `batch_weight`.
        """
        raise NotImplementedError

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take `(batch, batch_idx)` and log the batch's metrics. A third argument, `dataloader_idx`, is optional."""
        raise NotImplementedError

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Log the metrics of a test batch. The arguments are those of `validation_step`."""
        raise NotImplementedError

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Return a batch's output, by default `self(batch)`. The arguments are those of `validation_step`."""
        return self(args[0])

    def batch_weight(self, batch: Any) -> float | Tensor:
        """Return the count that the loss and the metrics are a mean over. By default, it is the number of samples.

        Args:
            batch: A micro-batch, before it moves to the device. For a loss over tokens, count its target tokens.
        """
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
            sync_dist: Must be True, since values are always reduced over the ranks.
        """
        if not sync_dist:
            raise ConfigurationError(
                f"{name!r} is logged with sync_dist=False, but metrics are always global. Leave it out."
            )
        self._running("log").metric_logger.log(name, value, (reduce_fx, on_step, on_epoch, prog_bar), batch_size)

    def log_dict(self, values: Mapping[str, Any], **options: Any) -> None:
        """Log several values at once.

        Args:
            values: A dict of names and values, or a torchmetrics `MetricCollection`.
            **options: Passed on to `log` for each value.
        """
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
        """Run backward under manual optimization. Afterwards `.grad` holds the gradient over all ranks.

        Args:
            loss: This micro-batch's mean loss.
            **options: Passed on to `Tensor.backward`.
        """
        self._running("manual_backward").engine.manual_backward(loss, **options)

    def across_batch(self, *rows: Tensor) -> Any:
        """In `training_step`: the rows of all micro-batches of the update, in order, for a loss that compares samples.

        The gradient is that of one pass over the whole global batch, on any layout. The step runs up to this call once
        more for each micro-batch. Outside training it returns the rows as they are.

        Args:
            *rows: Tensors that are each joined along their first dimension.

        Returns:
            One tensor for one, and a tuple for several.
        """
        session = self.current_session
        return call_across_batch(None, rows) if session is None else session.across_batch(*rows)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return every rank's rows, concatenated in rank order. Gradients flow back to each rank.

        Args:
            rows: This rank's tensor. Only its first dimension may differ between ranks.
        """
        if not isinstance(rows, Tensor):
            raise ConfigurationError(f"all_gather takes a tensor, not a {type(rows).__name__}. Call it for each one.")
        return self._running("all_gather").engine.all_gather(torch.atleast_1d(rows))

    @property
    def trainer(self) -> "Trainer | None":
        """The Trainer that runs, or last ran, this module."""
        return None if self._trainer_link is None else self._trainer_link.trainer_of(self)

    @trainer.setter
    def trainer(self, trainer: "Trainer | None") -> None:
        self._trainer_link = None if trainer is None else link_to(trainer)

    @property
    def current_session(self) -> SessionCore | None:
        """The Session of the Trainer call that is running this module, from when the model is on its devices."""
        session = None if self._trainer_link is None else self._trainer_link.session
        return session if session is not None and session.engine.module is self else None

    @property
    def current_epoch(self) -> int:
        """The index of the current epoch, from 0. It is 0 without a Trainer."""
        return 0 if self.trainer is None else self.trainer.current_epoch

    @property
    def global_step(self) -> int:
        """The number of updates so far. It is 0 without a Trainer."""
        return 0 if self.trainer is None else self.trainer.global_step

    @property
    def global_rank(self) -> int:
        """This process's rank in the job. It is 0 without a Trainer."""
        return 0 if self.trainer is None else self.trainer.global_rank

    @property
    def device(self) -> torch.device:
        """Where batches arrive during a Trainer call; otherwise where the first parameter is."""
        if (session := self.current_session) is not None:
            return session.engine.device
        first = next(itertools.chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    @property
    def device_mesh(self) -> "DeviceMesh | None":
        """The axes "pipeline", "replicate", "shard" and "tensor", under a strategy that shards the model."""
        return None if self.trainer is None else self.trainer.strategy.device_mesh

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as a callback's average of the weights, is not part of the run.
        return {key: value for key, value in nn.Module.__getstate__(self).items() if key != "_trainer_link"}

    def _running(self, method: str) -> SessionCore:
        if (session := self.current_session) is None:
            raise ConfigurationError(
                f"self.{method} works only while a Trainer runs this Module, in its steps and hooks."
            )
        return session


def overrides(module: Module, name: str) -> bool:
    return name in vars(module) or getattr(type(module), name) is not getattr(Module, name)
