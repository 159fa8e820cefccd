"""Gathering a run's state into a checkpoint's draft."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast.checkpoint.format import tree
from abreast.checkpoint.writer import WEIGHTS, Snapshot
from abreast.data.sharded_loader import ShardedLoader
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.parallel.zero3 import shape_of
from abreast.session.checkpointing.optimizers import SavedOptimizer
from abreast.session.checkpointing.schedulers import SchedulerState
from abreast.session.checkpointing.weights import buffer_kinds, buffers_of_own
from abreast.session.run import Run
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.fit_loop import FitLoop


def callback_keys(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    seen: Counter[str] = Counter()
    keys = {}
    for callback in callbacks:
        seen[key := callback.state_key] += 1
        keys[key if seen[key] == 1 else f"{key} #{seen[key]}"] = callback
    return keys


def switches_of(module: nn.Module) -> dict[str, dict[str, bool]]:
    return {
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        "training": {name: layer.training for name, layer in module.named_modules()},
    }


@dataclass
class Fit:
    """All that a fit is made of. It outlasts the call, so that a checkpoint can be saved afterwards."""

    run: Run
    loop: FitLoop
    feed: ShardedLoader
    callbacks: Sequence[Callback]
    data: DataModule | None
    # What a resumed run must have in common with this one, and what else describes it.
    facts: dict[str, Any]

    def __post_init__(self) -> None:
        self._first_switches = switches_of(self.run.module)
        self._first_buffers = buffer_kinds(self.run.module)
        self.optimizers = [SavedOptimizer(optimizer) for optimizer in self.run.optimization.optimizers]
        self.schedulers = [SchedulerState(schedule.scheduler) for schedule in self.run.optimization.schedules]
        self.names = self.run.engine.state.names()
        self._frozen: tuple[dict[str, Any], dict[str, Any]] | None = None

    def reshaped_buffers(self) -> list[str]:
        """Those that the run has made, or given another shape or type, as an observer does at its first batch."""
        return [name for name, kind in buffer_kinds(self.run.module).items() if self._first_buffers.get(name) != kind]

    def freeze(self) -> None:
        self._frozen = copy.deepcopy(self.small_state())

    def share_of_state(self) -> int:
        """A little more than the bytes that each rank will write, judged once the optimizers have stepped."""
        optimizers = self.run.optimization.optimizers
        states = [s for each in optimizers for s in getattr(each, "state", {}).values() if isinstance(s, dict)]
        copies = max((sum(isinstance(v, Tensor) and v.ndim > 0 for v in state.values()) for state in states), default=0)
        size = sum(
            shape_of(parameter).numel() * parameter.element_size() * (1 + copies * parameter.requires_grad)
            for parameter in self.run.module.parameters()
            if not is_lazy(parameter)
        )
        return int(1.05 * size / self.run.comm.topology.world_size)

    def small_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """All but weights and optimizers: what the ranks share, and what is this rank's own."""
        if self._frozen is not None:
            return self._frozen
        run = self.run
        user = {"epoch": run.progress.epoch, "global_step": run.progress.global_step}
        run.hooks("on_save_checkpoint", user)
        shared_loop, own_loop = self.loop.state_dict()
        switches = switches_of(run.module)
        # In validation every layer is in eval mode.
        switches["training"] = run.training_modes or switches["training"]
        shared = {
            "loop": shared_loop,
            "engine": run.engine.state.numbers(),
            # Only what the run itself has changed, as a callback that unfreezes layers does.
            "switches": {
                kind: {name: on for name, on in now.items() if self._first_switches[kind].get(name, on) != on}
                for kind, now in switches.items()
            },
            "callbacks": {
                key: state for key, each in callback_keys(self.callbacks).items() if (state := each.state_dict())
            },
            "datamodule": {} if self.data is None else self.data.state_dict(),
            "user": user,
        }
        position = self.feed.state_dict()
        for part in "cursors", "samplers", "attributes":
            if not tree.storable(position.get(part)):
                position[part], position["replay"] = {}, True
        topology = run.comm.topology
        # Ranks that read the same data are at the same place in it.
        needs_position = topology.rank == 0 or (self.feed.split and topology.reports)
        return shared, {
            "loop": own_loop,
            "data": position if needs_position else None,
            "generators": self.feed.own_state(),
        }


def take_snapshot(
    engine: Engine, comm: Communicator, fit: Fit | None, claims: Sequence[Mapping[str, Any]] = ()
) -> tuple[Snapshot, list[str]]:
    """A collective. Also gives a complaint for each piece of the user's state that had to be left out."""
    encoder, topology = tree.Encoder(engine.state.held), comm.topology
    complaints: list[str] = []
    weights = engine.state.weights()
    content: dict[str, Any] = {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "module": type(engine.module).__name__,
        "kept_for": list(claims),
        "model": _encode_each(weights, WEIGHTS.rstrip("/"), encoder, complaints),
    }
    if arguments := engine.module._arguments():
        content["arguments"] = encoder.encode(arguments, "arguments")
    trainable = {f"{WEIGHTS}{name}" for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
    if fit is None:
        return Snapshot(encoder.tensors, None, lambda _: content, trainable), complaints
    run = fit.run
    shared, own = fit.small_state()
    optimizers = [
        optimizer.encode(run.engine.state, fit.names, encoder, f"optimizer/{place}", complaints)
        for place, optimizer in enumerate(fit.optimizers)
    ]
    content |= {
        "step": run.progress.global_step,
        "epoch": run.progress.epoch,
        "settings": dataclasses.asdict(run.settings) | fit.facts,
        "metrics": encoder.encode(run.book.latest, "metrics"),
        "schedulers": [each.encode(encoder, f"scheduler/{place}") for place, each in enumerate(fit.schedulers)],
        **{part: _encode_each(state, part, encoder, complaints) for part, state in shared.items()},
    }
    own = own | {"buffers": buffers_of_own(weights, comm), "data_rank": topology.data_rank, "reports": topology.reports}
    own["reshaped_buffers"] = fit.reshaped_buffers()
    # An optimizer's state may be on another rank, and all ranks must raise alike.
    complaints = list(dict.fromkeys(each for found in comm.all_gather_object(complaints[:4]) for each in found))
    content["left_out"] = complaints
    # Rank 0 lacks a buffer that another pipeline stage has made.
    made = {name: content["model"][name] for name in own["reshaped_buffers"] if name in content["model"]}
    notes = encoder.encode(own, f"rank/{topology.rank}"), [entry["state"] for entry in optimizers], made

    def compose(everyones: list[Any]) -> dict[str, Any]:
        ranks, states, buffers = zip(*everyones, strict=True)
        for place, entry in enumerate(optimizers):
            entry["state"] = {name: node for each in reversed(states) for name, node in each[place].items()}
        model = content["model"] | {name: node for each in buffers for name, node in each.items()}
        return content | {"model": model, "optimizers": optimizers, "ranks": list(ranks)}

    return Snapshot(encoder.tensors, notes, compose, trainable), complaints


def _encode_each(state: Mapping[str, Any], path: str, encoder: tree.Encoder, complaints: list[str]) -> dict[str, Any]:
    nodes = {}
    for key, value in state.items():
        try:
            if not isinstance(key, str) or key == tree.TAG:
                raise tree.UnstorableError(f"A checkpoint cannot hold {path}[{key!r}]. Use a name as its key.")
            nodes[key] = encoder.encode(value, f"{path}/{key}")
        except tree.UnstorableError as error:
            complaints.append(str(error))
    return nodes
