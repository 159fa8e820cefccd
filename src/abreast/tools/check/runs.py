"""The runs of `check`: each is a fit in fresh processes, on copies, in a folder of its own."""

import copy
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from abreast.callbacks import Callback, ModelCheckpoint
from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tree
from abreast.checkpoint.format.manifest import read_manifest
from abreast.checkpoint.reader import Checkpoint
from abreast.config import Job
from abreast.errors import ConfigurationError
from abreast.launch.fork_server import ForkServer
from abreast.launch.spawn import SpawnLauncher
from abreast.strategies import AutoStrategy, Strategy
from abreast.tools.check.probes import StateProbe
from abreast.tools.variant import variant_of
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer

TOLERANCE = 1e-5
# Adam scales up even a gradient that is only rounding noise, such as that of attention's key bias.
_NOISE = 1e-6
_VALIDATION_BATCHES = 5
_STEPS_ALONE = 4

# The arguments of `fit`.
Fit = tuple[Module, Any, Any]
# The size of a difference, and the step and the name of the weight if it is too large.
Difference = tuple[float, tuple[int, str] | None]


class OnCopies(SpawnLauncher):
    brings_back = False

    def __init__(self) -> None:
        # Two, whose hash seeds differ as those of fresh processes do, so that the order of a `set` shows.
        self._servers = [ForkServer(), ForkServer()]

    def fork_server(self) -> ForkServer:
        self._servers.reverse()
        return self._servers[0]

    def close(self) -> None:
        for server in self._servers:
            server.close()


class _StopsSoon(Callback):
    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        trainer.run_state.should_stop |= trainer.global_step >= _STEPS_ALONE


@dataclass(frozen=True)
class Runs:
    trainer: Trainer
    fit: Fit
    folder: Path
    strategy: Strategy
    launcher: OnCopies
    # In place of the Trainer's, in every run.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        return self.trainer.run_config.settings.exact

    def watched(
        self, name: str, devices: int, steps: int, middle: int, ckpt_path: str | None = None, **settings: Any
    ) -> Any:
        """Saves after every step. Returns what the `StateProbe` has seen."""
        file = self.folder / f"{name}.json"
        callbacks = [StateProbe(file, steps, middle), ModelCheckpoint(every_n_train_steps=1, save_top_k=-1)]
        own = self.trainer.run_config.settings
        as_they_are = {"precision": own.precision, "compile": own.compile} if self.is_exact else {}
        self._run(name, devices, callbacks, ckpt_path, as_they_are | settings)
        return _read(file)

    def alone(self, name: str, *probes: Callable[[Path], Callback]) -> list[Any]:
        """Run a few steps of one batch each in one process, and return what each probe wrote to its file."""
        files = [self.folder / f"{name}-{number}.json" for number in range(len(probes))]
        callbacks = [probe(file) for probe, file in zip(probes, files, strict=True)]
        settings: dict[str, Any] = dict.fromkeys(
            ("global_batch_size", "accumulate_grad_batches", "micro_batches_per_step")
        )
        # The probes compare with a plain loop, and run the model in hooks.
        settings |= {"exact": False, "exact_threads": None, "limit_val_batches": 0}
        self._run(name, 1, [*callbacks, _StopsSoon()], None, settings)
        return list(map(_read, files))

    def _run(
        self, name: str, devices: int, callbacks: list[Callback], ckpt_path: str | None, settings: dict[str, Any]
    ) -> None:
        own = self.trainer.run_config.settings
        self.folder.mkdir(exist_ok=True)
        limit = own.limit_val_batches if type(own.limit_val_batches) is int else _VALIDATION_BATCHES
        common = {
            "accelerator": "cpu",
            "precision": "64-true" if own.precision == "64-true" else "32-true",
            "compile": False,
            "seed": torch.initial_seed() if own.seed is None else own.seed,
            "limit_val_batches": min(limit, _VALIDATION_BATCHES),
        }
        twin = variant_of(self.trainer, callbacks, **{**common, **self.settings, **settings})
        twin.strategy = copy.copy(self.strategy) if devices > 1 else AutoStrategy()
        twin.strategy.devices = twin.strategy.num_nodes = None
        config = twin.run_config
        config.placement = config.placement | {"devices": devices, "num_nodes": None}
        config.launcher, config.remote_job = self.launcher, Job(world_size=devices, launcher="own")
        config.root, twin.seed = Folder.at(self.folder / name), config.settings.seed
        twin.fit(*self.fit, ckpt_path=ckpt_path)

    def checkpoints(self, name: str) -> dict[int, Checkpoint]:
        """A run's checkpoints, by step."""
        found = [each for run in runs.runs_under(Folder.at(self.folder / name)) for each in runs.checkpoints_in(run)]
        if not found:
            raise ConfigurationError("The job takes no step, so there is nothing to check.")
        checkpoints = [Checkpoint(folder, read_manifest(folder)) for folder in found]
        return {each.manifest["step"]: each for each in checkpoints}

    def difference(self, first: str, second: str, tolerance: float) -> Difference:
        """Return the first difference between two runs' weights that is too large, or else the largest."""
        others, largest = self.checkpoints(second), 0.0
        for step, own, other in ((n, own, others[n]) for n, own in self.checkpoints(first).items() if n in others):
            if self.is_exact and (found := _first_unequal_bits(own, other)) is not None:
                return found[1], (step, found[0])
            for name, node in () if self.is_exact else own.manifest["model"].items():
                if tree.key_of(node) is not None:
                    gaps = gaps_between(own.decode(node), other.decode(other.manifest["model"][name]))
                    gaps = gaps * (_has_a_real_gradient(own, name) if tolerance else 1)
                    gap = float(gaps.max()) if gaps.numel() else 0.0
                    if gap > tolerance:
                        return gap, (step, name)
                    largest = max(largest, gap)
        return largest, None


def _read(file: Path) -> Any:
    return json.loads(file.read_text(encoding="utf-8"))


def _first_unequal_bits(first: Checkpoint, second: Checkpoint) -> tuple[str, float] | None:
    """The name of a weight or of a piece of optimizer state that differs in any bit, and by how much."""
    own, others = _tensor_nodes(first), _tensor_nodes(second)
    for name in own | others:
        if name not in own or name not in others:
            return name, math.inf
        one, other = first.decode(own[name]), second.decode(others[name])
        as_bytes = (each.contiguous().view(-1).view(torch.uint8) for each in (one, other))
        if one.shape != other.shape or not torch.equal(*as_bytes):
            return name, float(gaps_between(one, other).max())
    return None


def _tensor_nodes(checkpoint: Checkpoint) -> dict[str, Any]:
    nodes = dict(checkpoint.manifest["model"])
    for optimizer in checkpoint.manifest["optimizers"]:
        for name, state in optimizer["state"].items():
            nodes |= {f"{optimizer['class']}'s {key} of {name}": node for key, node in state.items()}
    return {name: node for name, node in nodes.items() if tree.key_of(node) is not None}


def gaps_between(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape != second.shape:
        return torch.tensor(torch.inf)
    wide = torch.complex128 if first.is_complex() else torch.float64
    return (first.to(wide) - second.to(wide)).abs().nan_to_num()


def _has_a_real_gradient(checkpoint: Checkpoint, name: str) -> Any:
    states = [optimizer["state"].get(name, {}) for optimizer in checkpoint.manifest["optimizers"]]
    state = next((state for state in states if {"exp_avg_sq", "step"} <= state.keys()), None)
    if state is None:
        return 1
    squares, weight = checkpoint.decode(state["exp_avg_sq"]), checkpoint.decode(checkpoint.manifest["model"][name])
    # Other optimizers use these names for factored or quantised state.
    if not (isinstance(squares, torch.Tensor) and squares.is_floating_point() and squares.shape == weight.shape):
        return 1
    return is_above_noise(squares, float(checkpoint.decode(state["step"])))


def is_above_noise(squares: torch.Tensor, step: float) -> torch.Tensor:
    """Early on, Adam's mean of squares is about a thousandth of them for each step."""
    return squares * 1000 / max(1.0, step) > _NOISE**2
