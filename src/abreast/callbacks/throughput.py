"""Logging throughput, peak memory and FLOPs utilization."""

from __future__ import annotations

import time
from typing import Any

import torch

from abreast.errors import ConfigurationError
from abreast.parallel.blocks import size_of
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.peak_memory import peak_memory

# Dense operations a second in 16 bits, by a part of the device's name. The first match counts.
_PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "V100": 125e12}


class ThroughputMonitor(Callback):
    """Logs the speed and the memory use of training with each report. Time spent in validation is not counted.

    The names are "steps_per_second", "items_per_second", "peak_memory_gb", "model_tflops" and, if the device's peak
    is known, "mfu" (model FLOPs utilization). An item is what `batch_weight` counts: a sample, or a token.

    Args:
        flops_per_item: The FLOPs of one item's forward and backward passes. By default, 6 × the parameters.
        peak_flops: One device's peak FLOPs a second. Known for the usual NVIDIA data-centre GPUs in 16 bits.

    Examples:
        >>> monitor = abreast.callbacks.ThroughputMonitor()
        >>> trainer = abreast.Trainer(max_steps=4, callbacks=[monitor], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> round(trainer.callback_metrics["items_per_second"] / trainer.callback_metrics["steps_per_second"])
        8
    """

    def __init__(self, *, flops_per_item: float | None = None, peak_flops: float | None = None) -> None:
        for name, value in ("flops_per_item", flops_per_item), ("peak_flops", peak_flops):
            if value is not None and not value > 0:
                raise ConfigurationError(f"{name} must be above 0, not {value!r}.")
        self.flops_per_item, self.peak_flops = flops_per_item, peak_flops
        self._items = self._since = self._paused_at = 0.0
        self._step = 0

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        self._items, self._since, self._step = 0.0, time.perf_counter(), trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, module: Module, batch: Any, batch_idx: int) -> None:
        session = trainer.require_session()
        self._items += (session.metric_logger.weight or 0.0) * session.comm.topology.reports

    def on_validation_start(self, trainer: Trainer, module: Module) -> None:
        self._paused_at = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Module) -> None:
        self._since += time.perf_counter() - self._paused_at

    def on_step_report(self, trainer: Trainer, module: Module, metrics: dict[str, float]) -> None:
        session = trainer.require_session()
        if module.device.type == "cuda":
            torch.cuda.synchronize(module.device)
        (items,) = session.comm.reduce_values([self._items])
        seconds, memory = session.comm.reduce_values(
            [time.perf_counter() - self._since, peak_memory(module.device)], "max"
        )
        metrics["steps_per_second"] = (trainer.global_step - self._step) / seconds
        metrics["items_per_second"] = items / seconds
        metrics["peak_memory_gb"] = memory / 1e9
        flops = (self.flops_per_item or 6 * size_of(module)) * items / seconds
        metrics["model_tflops"] = flops / 1e12
        if (peak := self.peak_flops or peak_of(module.device, session.settings.precision)) is not None:
            metrics["mfu"] = flops / (peak * trainer.world_size * trainer.strategy.devices_per_rank)
        self.on_train_start(trainer, module)


def peak_of(device: torch.device, precision: str) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and "16" in precision else ""
    return next((peak for part, peak in _PEAKS.items() if part in name), None)
