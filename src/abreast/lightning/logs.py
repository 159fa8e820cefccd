"""Lightning's `self.log` in the terms of Abreast's, whose values are always global."""

from collections.abc import Callable
from typing import Any

import torch

from abreast._compat.torchmetrics import latest_batch_value
from abreast.errors import ConfigurationError
from abreast.lightning.state import LightningState
from abreast.metrics.logger import MetricLogger
from abreast.metrics.objects import is_metric

_REDUCTIONS: dict[Any, str] = {torch.mean: "mean", "avg": "mean", torch.sum: "sum", torch.max: "max", torch.min: "min"}
_REDUCTIONS |= {sum: "sum", max: "max", min: "min"}


def record(
    state: LightningState,
    metrics: MetricLogger,
    name: str,
    value: Any,
    *,
    on_step: bool | None,
    on_epoch: bool | None,
    reduce_fx: str | Callable[..., Any],
    prog_bar: bool,
    logger: bool | None,
    batch_size: float | None,
    suffix: str,
) -> None:
    if on_step is False and on_epoch is False:
        raise ConfigurationError(f"{name!r} is logged with on_step=False and on_epoch=False, and so never. Set one.")
    training, reduction = metrics.has_steps, _REDUCTIONS.get(reduce_fx, reduce_fx)
    by_step = training and on_step is not False
    forks = (by_step and on_epoch) or (on_step and not training and on_epoch is not False)
    # A torchmetrics object has a value for the step only if it was called.
    of_step = latest_batch_value(value) if is_metric(value) else value

    def log(ending: str, what: Any, spans: tuple[bool | None, bool | None], *, shown: bool, written: bool) -> None:
        full = name + ending + suffix
        metrics.log(full, what, (reduction, *spans, prog_bar and shown), batch_size)
        if logger is False or not written:
            state.unwritten.add(full)

    if by_step and of_step is not None:
        # Between reports, hooks see this rank's latest values.
        state.recent[name] = of_step.detach() if isinstance(of_step, torch.Tensor) else of_step
    over_the_epoch = (False, True) if training and not is_metric(value) else (None, None)
    if forks:
        if training and of_step is not None:
            log("_step", of_step, (True, False), shown=True, written=True)
            state.recent[f"{name}_step"] = state.recent[name]
        log("_epoch", value, over_the_epoch, shown=True, written=True)
        log("", value, over_the_epoch, shown=False, written=False)
    elif by_step and of_step is not None:
        log("", of_step, (None, None), shown=True, written=True)
    else:
        log("", value, over_the_epoch, shown=True, written=True)
