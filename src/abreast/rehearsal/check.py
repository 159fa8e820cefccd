"""Rehearsing a job on the CPU, to see whether it is the same run on other hardware and after a resume."""

import copy
import functools
import json
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from abreast.callbacks import Callback, ModelCheckpoint
from abreast.checkpoint import runs, tree
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.manifest import read_manifest
from abreast.checkpoint.reader import Checkpoint
from abreast.core.errors import ConfigurationError, require_count
from abreast.core.module import Module
from abreast.core.topology import Job
from abreast.launch.spawn import SpawnLauncher
from abreast.rehearsal import causes
from abreast.rehearsal.variant import variant_of, without_notices
from abreast.rehearsal.witnesses import Halves, Witness
from abreast.strategies import AutoStrategy, Strategy, registry
from abreast.trainer import Trainer

_TOLERANCE = 1e-5
# Adam scales up even a gradient that is only rounding noise, such as that of attention's key bias.
_NOISE = 1e-6
_VALIDATION_BATCHES = 5


@dataclass(frozen=True)
class Verdict:
    comparison: str
    # None where it could not be judged.
    same: bool | None
    detail: str
    # Where they first differ.
    step: int | None = None
    name: str | None = None
    cause: str | None = None


class Verdicts(list[Verdict]):
    @property
    def passed(self) -> bool:
        return all(verdict.same is not False for verdict in self)

    def __str__(self) -> str:
        width, lines = max(len(verdict.comparison) for verdict in self), []
        for verdict in self:
            word = {True: "same", False: "DIFFERS", None: "not judged"}[verdict.same]
            lines.append(f"{verdict.comparison:<{width}}  {word:<10}  {verdict.detail}")
            if verdict.cause:
                lines.append(
                    textwrap.fill(verdict.cause, 110, initial_indent="    Likely cause: ", subsequent_indent="    ")
                )
        return "\n".join(lines)


class _OnCopies(SpawnLauncher):
    brings_back = False


def check(
    trainer: Trainer,
    model: Module,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    devices: int = 2,
    strategy: str | Strategy | None = None,
    steps: int = 6,
) -> Verdicts:
    """Print and return the verdicts. The runs are in fresh processes, on copies, and in fp32.

    Args:
        trainer: Gives the settings and the callbacks.
        model: As for `fit`, like the next two.
        train_dataloaders: A loader or a DataModule.
        val_dataloaders: A few of their batches are compared too.
        devices: The number of CPU processes to compare with one.
        strategy: By default, the Trainer's.
        steps: The updates in each run.
    """
    require_count("devices", devices, 2)
    require_count("steps", steps, 3)
    chosen = copy.copy(trainer.strategy if strategy is None else registry.resolve(strategy, "cpu"))
    if chosen.name in ("single", "xla", "xla_fsdp"):
        chosen = registry.resolve("fsdp" if chosen.name == "xla_fsdp" else "ddp")
    with tempfile.TemporaryDirectory(prefix="abreast-check-") as folder, without_notices():
        fit = model, train_dataloaders, val_dataloaders
        verdicts = Verdicts(_Rehearsal(trainer, fit, Path(folder), chosen, devices, steps).verdicts())
    print(verdicts)
    return verdicts


@dataclass
class _Rehearsal:
    trainer: Trainer
    fit: tuple[Module, Any, Any]
    folder: Path
    strategy: Strategy
    devices: int
    steps: int

    def verdicts(self) -> Iterator[Verdict]:
        middle = (self.steps - 1) // 2
        several = self._watched("several", self.devices, middle)
        first = Checkpoint(*self._checkpoints("several")[0]).manifest["settings"]
        # One process takes the same micro-batches for each update as the ranks did.
        same_updates = {"micro_batches_per_step": first["update_size"], "accumulate_grad_batches": None}
        one = self._watched("one", 1, middle, **same_updates)

        @functools.cache
        def repeats() -> bool:
            self._watched("again", 1, middle, **same_updates)
            return self._difference("one", "again", 0)[1] is None

        yield self._verdict(
            f"1 process against {self.devices} under {first['strategy']}",
            self._difference("one", "several", _TOLERANCE),
            (one, several),
            lambda name: causes.between_layouts(one, name, first["strategy"], repeats),
        )
        saved = {manifest["step"]: folder for folder, manifest in self._checkpoints("several")}
        middle = min(middle, max(saved) - 1)
        if middle not in saved:
            yield Verdict("resumed against unbroken", None, "the job has only one step")
        else:
            resumed = self._watched("resumed", self.devices, middle, str(saved[middle]))
            yield self._verdict(
                f"resumed at step {middle} against unbroken",
                self._difference("several", "resumed", 0),
                (several, resumed),
                lambda _: causes.after_resuming(several, resumed, repeats),
            )
        yield self._halves()

    def _verdict(
        self, comparison: str, found: tuple[float, tuple[int, str] | None], seen: Any, cause: Callable[[str], str]
    ) -> Verdict:
        gap, place = found
        if place is not None:
            return Verdict(
                comparison, False, f"first after step {place[0]}, in {place[1]}, by {gap:.1e}", *place, cause(place[1])
            )
        first, second = (each["metrics"] for each in seen)
        for name in first.keys() & second.keys():
            if "val" in name and abs(first[name] - second[name]) > 1e-3 * max(1, abs(first[name])):
                detail = f"the weights agree, but {name} is {first[name]:.6g} and {second[name]:.6g}"
                advice = "a metric made from values that a hook has collected on one rank. Log them in the step."
                return Verdict(comparison, False, detail, None, name, advice)
        return Verdict(comparison, True, f"the weights are within {gap:.1e}" if gap else "bit for bit")

    def _halves(self) -> Verdict:
        comparison, file = "a batch against its two halves", self.folder / "halves.json"
        if not self.fit[0].automatic_optimization:
            return Verdict(comparison, None, "the optimization is manual")
        alone = dict.fromkeys(("global_batch_size", "accumulate_grad_batches", "micro_batches_per_step"))
        self._run("halves", 1, [Halves(file)], None, **alone, limit_val_batches=0)
        found = json.loads(file.read_text(encoding="utf-8"))
        if found["kind"] == "unknown":
            return Verdict(comparison, None, found["why"])
        if found["kind"] == "same":
            return Verdict(comparison, True, f"the gradients are within {found['gap']:.1e}")
        detail = f"first in step {found['step']}, in the gradient of {found['name']}, by {found['gap']:.1e}"
        return Verdict(comparison, False, detail, found["step"], found["name"], causes.OF_THE_LOSS[found["kind"]])

    def _watched(self, name: str, devices: int, middle: int, ckpt_path: str | None = None, **settings: Any) -> Any:
        file = self.folder / f"{name}.json"
        callbacks = [Witness(file, self.steps, middle), ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)]
        self._run(name, devices, callbacks, ckpt_path, **settings)
        return json.loads(file.read_text(encoding="utf-8"))

    def _run(self, name: str, devices: int, callbacks: list[Callback], ckpt_path: str | None, **settings: Any) -> None:
        own = self.trainer._settings
        limit = own.limit_val_batches if type(own.limit_val_batches) is int else _VALIDATION_BATCHES
        common = {
            "accelerator": "cpu",
            "precision": "64-true" if own.precision == "64-true" else "32-true",
            "compile": False,
            "seed": torch.initial_seed() if own.seed is None else own.seed,
            "limit_val_batches": min(limit, _VALIDATION_BATCHES),
        }
        twin = variant_of(self.trainer, callbacks, **common | settings)
        twin.strategy = copy.copy(self.strategy) if devices > 1 else AutoStrategy()
        twin.strategy.devices = twin.strategy.num_nodes = None
        twin._for_strategy = twin._for_strategy | {"devices": devices, "num_nodes": None}
        twin._launcher, twin._job_elsewhere = _OnCopies(), Job(world_size=devices, launcher="own")
        twin._root, twin.seed = Folder.at(self.folder / name), twin._settings.seed
        twin.fit(*self.fit, ckpt_path=ckpt_path)

    def _checkpoints(self, name: str) -> list[tuple[Folder, dict[str, Any]]]:
        found = [each for run in runs.runs_under(Folder.at(self.folder / name)) for each in runs.checkpoints_in(run)]
        if not found:
            raise ConfigurationError("The job takes no step, so there is nothing to check.")
        return [(folder, read_manifest(folder)) for folder in found]

    def _difference(self, first: str, second: str, tolerance: float) -> tuple[float, tuple[int, str] | None]:
        """The first that is too large, with its step and name, or else the largest."""
        others = {manifest["step"]: Checkpoint(folder, manifest) for folder, manifest in self._checkpoints(second)}
        largest = 0.0
        for own in (Checkpoint(*each) for each in self._checkpoints(first) if each[1]["step"] in others):
            other = others[own.manifest["step"]]
            for name, node in own.manifest["model"].items():
                if tree.key_of(node) is not None:
                    gaps = (own.decode(node).double() - other.decode(other.manifest["model"][name]).double()).abs()
                    gaps = gaps.nan_to_num() * (_has_a_real_gradient(own, name) if tolerance else 1)
                    gap = float(gaps.max()) if gaps.numel() else 0.0
                    if gap > tolerance:
                        return gap, (own.manifest["step"], name)
                    largest = max(largest, gap)
        return largest, None


def _has_a_real_gradient(checkpoint: Checkpoint, name: str) -> Any:
    states = [optimizer["state"].get(name, {}) for optimizer in checkpoint.manifest["optimizers"]]
    state = next((state for state in states if {"exp_avg_sq", "step"} <= state.keys()), None)
    if state is None:
        return 1
    # Early on, Adam's mean of squares is about a thousandth of them for each step.
    return checkpoint.decode(state["exp_avg_sq"]) * 1000 / float(checkpoint.decode(state["step"])) > _NOISE**2
