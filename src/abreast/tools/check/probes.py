"""Callbacks that observe the runs of `check`, and write what they find to a file."""

import json
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast._compat.dtensor import local
from abreast._compat.fsdp import is_marker
from abreast._compat.modules import BatchNorm
from abreast.callbacks import Callback
from abreast.data.slices import cut_rows
from abreast.engine.spec import TRAINED
from abreast.errors import ConfigurationError
from abreast.metrics.objects import is_metric
from abreast.parallel.optimizers.agreement import describe
from abreast.tools.check.hints import names_used_by
from abreast.trainer.module import Module
from abreast.trainer.task import bound_step
from abreast.trainer.trainer import Trainer
from abreast.utils.modes import evaluating
from abreast.utils.patching import Patches
from abreast.utils.samples import count_samples

_TORCHS = {*vars(nn.Module()), TRAINED}


class StateProbe(Callback):
    """Ends the run, and notes the state that lies outside the weights: at its start, at a step, and at its end."""

    def __init__(self, file: Path, steps: int, middle: int) -> None:
        self._file, self._steps, self._middle = file, steps, middle
        self._seen: dict[str, Any] = {}

    def on_train_batch_start(self, trainer: Trainer, module: Module, batch: Any, batch_idx: int) -> None:
        for moment in ("start", "middle") if trainer.global_step == self._middle else ("start",):
            if moment not in self._seen:
                self._seen[moment] = dict(_loose_state(trainer, module))

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        trainer.run_state.should_stop |= trainer.global_step >= self._steps

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        if trainer.is_global_zero:
            owners = [*module.modules(), *trainer.callbacks, *_data_of(trainer)]
            norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, BatchNorm)}
            synced = BatchNorm if trainer.strategy.sync_batchnorm else nn.SyncBatchNorm
            self._seen |= {
                "end": dict(_loose_state(trainer, module)),
                "names": {type(each).__name__: sorted(names_used_by(each)) for each in owners if each is not self},
                "batch_norms": list(norms),
                "synced_norms": [name for name, layer in norms.items() if isinstance(layer, synced)],
                "has_dropout": any(
                    "Dropout" in type(layer).__name__ and getattr(layer, "p", 0) for layer in module.modules()
                ),
                "metrics": trainer.run_state.metrics,
            }
            self._file.write_text(json.dumps(self._seen), encoding="utf-8")


def _data_of(trainer: Trainer) -> list[Any]:
    found = [getattr(trainer.require_session().data.loader.loader, "dataset", None)]
    return [*found, *(inner for each in found if (inner := getattr(each, "dataset", None)) is not None)]


def _loose_state(trainer: Trainer, module: Module) -> Iterator[tuple[str, tuple[str, int]]]:
    """Each plain attribute's kind and a checksum of it."""
    owners = [(".".join(filter(None, [type(module).__name__, n])), layer) for n, layer in module.named_modules()]
    others = [*trainer.callbacks, *_data_of(trainer)]
    owners += [(type(each).__name__, each) for each in others if not type(each).__module__.startswith("abreast.")]
    for path, owner in owners:
        for name, value in getattr(owner, "__dict__", {}).items() if not is_metric(owner) else ():
            if name not in _TORCHS and not is_marker(name) and (summary := _summary(value)) is not None:
                yield f"{path}.{name}", (summary[0], zlib.crc32(summary[1]))


def _summary(value: Any) -> tuple[str, bytes] | None:
    states: dict[type, Callable[[], Any]] = {
        torch.Generator: lambda: value.get_state().tolist(),
        np.random.Generator: lambda: value.bit_generator.state,
        np.random.RandomState: lambda: [value.get_state()[1].tolist(), value.get_state()[2]],
        random.Random: lambda: value.getstate(),
    }
    if type(value) in states:
        return "generator", repr(states[type(value)]()).encode()
    if isinstance(value, Tensor) and not value.is_meta and value.layout == torch.strided:
        return "value", repr(local(value).detach().reshape(-1)[:1000].tolist()).encode()
    if isinstance(value, int | float | str | np.ndarray | np.generic):
        return "value", repr(value).encode()
    return ("collection", repr(len(value)).encode()) if isinstance(value, list | dict | set) else None


class LossLinearityProbe(Callback):
    """Checks that a batch's gradient equals the weighted mean of the gradients of its two halves."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._finding: dict[str, Any] = {"kind": "unknown", "why": "no batch has two samples"}
        self._is_across_batch = False

    def on_train_batch_start(self, trainer: Trainer, module: Module, batch: Any, batch_idx: int) -> None:
        size = count_samples(batch)
        if not module.automatic_optimization:
            self._finding = {"kind": "unknown", "why": "the optimization is manual"}
            return
        if size < 2 or self._finding["kind"] not in ("unknown", "same"):
            return
        try:
            halves = [cut_rows(batch, size, rows) for rows in (slice(0, size // 2), slice(size // 2, size))]
        except ConfigurationError:
            self._finding = {"kind": "unknown", "why": "the batches cannot be cut along their first dimension"}
            return
        with evaluating(module), trainer.require_session().metric_logger.suspended(), closing(Patches()) as patches:
            patches.wrap(module, "across_batch", self._note_across_batch)
            found = _compare(module, trainer.task_for(module).reads_returned_weight, batch, halves)
        joined = {"kind": "unknown", "why": "the loss is over the whole batch, through across_batch"}
        self._finding = joined if self._is_across_batch else found | {"step": trainer.global_step + 1}

    def _note_across_batch(self, across_batch: Callable[..., Any], *rows: Tensor) -> Any:
        self._is_across_batch = True
        return across_batch(*rows)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        self._file.write_text(json.dumps(self._finding), encoding="utf-8")


def _compare(module: Module, reads_weight: bool, batch: Any, halves: list[Any]) -> dict[str, Any]:
    named = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    weights: list[float] = []

    def gradient_of(part: Any) -> Tensor | None:
        output = bound_step(module, "train")(part, 0)
        is_returned = reads_weight and isinstance(output, Mapping) and "weight" in output
        weights.append(float(output["weight"] if is_returned else module.batch_weight(part)))
        loss = output["loss"] if isinstance(output, Mapping) else output
        if loss is None or not loss.requires_grad:
            return None
        parts = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return torch.cat([_real(each.to_dense()).reshape(-1).double() for each in parts]).nan_to_num()

    full, again, first, second = map(gradient_of, [batch, batch, *halves])
    if full is None or again is None or first is None or second is None:
        return {"kind": "unknown", "why": "a batch was skipped"}
    tolerance = 1e-4 * float(full.abs().max())
    if (full - again).abs().max() > tolerance:
        return {"kind": "unknown", "why": "the step gives another result each time, in eval mode too"}
    gaps = (full - torch.lerp(second, first, weights[-2] / (sum(weights[-2:]) or 1))).abs()
    if gaps.max() <= tolerance:
        return {"kind": "same", "gap": float(gaps.max())}
    by_name = dict(zip(named, gaps.split([_real(parameter).numel() for parameter in named.values()]), strict=True))
    name = next(name for name, gap in by_name.items() if gap.max() > tolerance)
    # The weight of the first half that would best explain the full batch's gradient.
    share = float((full - second) @ (first - second) / (first - second).square().sum())
    fits = {"weights": torch.lerp(second, first, share), "sum": first + second}
    kind = next((kind for kind, fit in fits.items() if (full - fit).abs().max() <= tolerance), "mixed")
    return {"kind": kind, "name": name, "gap": float(by_name[name].max())}


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class OptimizerProbe(Callback):
    def __init__(self, file: Path) -> None:
        self._file = file

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        # Without the parameters' names, whose order the ranks settle among themselves.
        self._file.write_text(json.dumps(dict(describe(trainer.require_session().optimization, {}))), encoding="utf-8")
