"""Logging the learning rate and the gradient's norm."""

from __future__ import annotations

import math

from torch import Tensor

from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class LearningRateMonitor(Callback):
    """Logs the learning rate of the next update with each report of training metrics.

    The name is "lr". With several optimizers or parameter groups, each gets a name such as "lr/0/group 1".

    Examples:
        >>> monitor = abreast.callbacks.LearningRateMonitor()
        >>> trainer = abreast.Trainer(max_steps=2, callbacks=[monitor], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> trainer.callback_metrics["lr"]
        0.1
    """

    def on_step_report(self, trainer: Trainer, module: Module, metrics: dict[str, float]) -> None:
        for number, optimizer in enumerate(trainer.optimizers):
            name = "lr" if len(trainer.optimizers) == 1 else f"lr/{number}"
            for place, group in enumerate(optimizer.param_groups):
                part = f"/{group.get('name', f'group {place}')}" if len(optimizer.param_groups) > 1 else ""
                if group.get("lr") is not None:
                    metrics[name + part] = float(group["lr"])


class GradientNormMonitor(Callback):
    """Logs the 2-norm of each update's full gradient, before clipping.

    "grad_norm" is the mean since the last report, and "grad_norm_max" is the maximum.

    Examples:
        >>> monitor = abreast.callbacks.GradientNormMonitor()
        >>> trainer = abreast.Trainer(max_steps=4, callbacks=[monitor], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> 0 < trainer.callback_metrics["grad_norm"] < trainer.callback_metrics["grad_norm_max"]
        True
    """

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        engine = trainer.require_session().engine
        norm, engine.gradient_norm = engine.gradient_norm, None
        # Reading a tensor here would sync with its device. If it is not finite, it is dropped later.
        if isinstance(norm, Tensor) or (norm is not None and math.isfinite(norm)):
            Module.log(module, "grad_norm", norm, on_epoch=False, batch_size=1)
            Module.log(module, "grad_norm_max", norm, reduce_fx="max", on_epoch=False, batch_size=1)
