"""Logging the learning rate and the gradient's norm."""

from __future__ import annotations

import math

from torch import Tensor

from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class LearningRateMonitor(Callback):
    """Adds the next update's rates to each report: "lr", or one name for each optimizer and parameter group."""

    def on_step_report(self, trainer: Trainer, module: Module, metrics: dict[str, float]) -> None:
        for number, optimizer in enumerate(trainer.optimizers):
            name = "lr" if len(trainer.optimizers) == 1 else f"lr/{number}"
            for place, group in enumerate(optimizer.param_groups):
                part = f"/{group.get('name', f'group {place}')}" if len(optimizer.param_groups) > 1 else ""
                if group.get("lr") is not None:
                    metrics[name + part] = float(group["lr"])


class GradientNormMonitor(Callback):
    """Logs the 2-norm of each update's whole gradient before clipping, as "grad_norm" and "grad_norm_max"."""

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        engine = trainer.require_session().engine
        norm, engine.gradient_norm = engine.gradient_norm, None
        # One that is still on its device is left out later, should it not be finite.
        if isinstance(norm, Tensor) or (norm is not None and math.isfinite(norm)):
            Module.log(module, "grad_norm", norm, on_epoch=False, batch_size=1)
            Module.log(module, "grad_norm_max", norm, reduce_fx="max", on_epoch=False, batch_size=1)
