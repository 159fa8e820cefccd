"""Where `self.log` goes, and the latest global value of every name."""

import numbers
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, require_choice
from abreast.metrics.buffer import Accumulator, MetricBuffer, Options, require_same_options
from abreast.metrics.exact import ExactBuffer
from abreast.metrics.objects import MetricObjects, is_metric
from abreast.metrics.ordered_objects import OrderedMetricObjects
from abreast.utils.spans import span

_REDUCTIONS = ("mean", "sum", "min", "max")


@span("purpose", "the reduction of metrics")
class MetricLogger:
    """Checks each logged value, and puts it in the buffer of the stage that is running."""

    def __init__(
        self, module: nn.Module, comm: Communicator, latest: dict[str, float], names: set[str], *, exact: bool = False
    ) -> None:
        self._comm = comm
        self._buffer_class = ExactBuffer if exact else MetricBuffer
        self.objects = (OrderedMetricObjects if exact else MetricObjects)(module, comm)
        # The same on every rank.
        self.latest = latest
        # Includes the names that have no value until the epoch ends.
        self.names = names
        self.times_noted: Counter[str] = Counter()
        self.bar_names: set[str] = set()
        # The loop points these at the stage and the micro-batch that are running. No buffer means no logging.
        self.buffer: MetricBuffer | None = None
        # None in code that all ranks run, where each value has weight 1.
        self.weight: float | None = None
        self.is_suspended = False
        self.has_steps = False

    def new_buffer(self) -> MetricBuffer:
        return self._buffer_class(self._comm)

    @contextmanager
    def logging_to(self, buffer: MetricBuffer | None, *, has_steps: bool = False) -> Iterator[None]:
        """`has_steps` says that the values are reported every few steps, and not only at the end of a pass."""
        before = self.buffer, self.has_steps
        self.buffer, self.has_steps = buffer, has_steps
        try:
            yield
        finally:
            self.buffer, self.has_steps = before

    def log(self, name: str, value: Any, options: tuple[Any, ...], weight: float | None) -> None:
        buffer = self.buffer
        if buffer is None:
            raise ConfigurationError(
                f"{name!r} is logged where no metrics are kept: in predict, or after the last report. "
                "Log it in a step or an epoch hook."
            )
        if self.is_suspended:
            return
        if isinstance(value, Tensor) and value.numel() == 1:
            # On a device the value stays there, because reading it would make the host wait.
            value = value.item() if value.is_cpu else value.detach().float().reshape(()).clone()
        elif type(value) is not float:
            if is_metric(value):
                self._declare(buffer, name, Options(*options)._replace(metric_path=self.objects.path_of(name, value)))
                return
            value = _as_number(name, value)
        if buffer.checked.get(name) != options:
            self._declare(buffer, name, Options(*options))
            buffer.checked[name] = options
        if self.weight is None:
            buffer.add_on_all_ranks(name, value, 1.0 if weight is None else float(weight))
        else:
            buffer.entries.append((name, value, self.weight if weight is None else float(weight)))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Drop what is logged, and undo updates to torchmetrics objects."""
        saved = self.objects.save(self.objects.counts())
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False
            self.objects.restore(saved)

    def all_reduce(self, buffer: MetricBuffer) -> dict[str, Accumulator]:
        accumulators = buffer.all_reduce()
        self.names.update(buffer.options)
        self.bar_names.update(name for name, options in buffer.options.items() if options.prog_bar)
        return accumulators

    def compute(self, buffer: MetricBuffer) -> dict[str, float]:
        """Reduce a buffer at the end of a pass, and compute its torchmetrics objects too."""
        values = {name: accumulator.value for name, accumulator in self.all_reduce(buffer).items()}
        for name, path in buffer.metric_paths().items():
            values |= self.objects.compute(name, path)
        return values

    def note(self, metrics: dict[str, float]) -> None:
        self.latest.update(metrics)
        self.times_noted.update(metrics.keys())

    def _declare(self, buffer: MetricBuffer, name: str, options: Options) -> None:
        if name in buffer.declared:
            require_same_options(name, buffer.declared[name], options)
            return
        if not isinstance(name, str):
            raise ConfigurationError(f"A metric's name must be a string, not {name!r}. Use log_dict for a dict.")
        require_choice("reduce_fx", options.reduce_fx, _REDUCTIONS)
        per_step = self.has_steps and options.metric_path is None
        if (options.on_step and not per_step) or (
            options.on_epoch is False and (options.on_step is False or not per_step)
        ):
            kind = "A torchmetrics object" if options.metric_path else "Outside training steps, a value"
            reason = "It would never be reported" if per_step else f"{kind} is reported once, at the epoch's end"
            raise ConfigurationError(
                f"{name!r} is logged with on_step={options.on_step}, on_epoch={options.on_epoch}. {reason}: "
                "leave both out."
            )
        if options.metric_path and options.reduce_fx != "mean":
            raise ConfigurationError(f"{name!r} is a torchmetrics object, which reduces itself. Leave reduce_fx out.")
        buffer.declared[name] = options


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Real) or (
        isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
    ):
        return float(np.asarray(value).item())
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ConfigurationError(
        f"{name!r} is logged as a {type(value).__name__}{shape}, but a metric is one number. "
        "Reduce it first, with .mean() for example."
    )
