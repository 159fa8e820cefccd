"""Gathering a run's state for a checkpoint. Every key that is written here is part of the format."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast.checkpoint.format import tree
from abreast.checkpoint.writer import WEIGHTS, Snapshot
from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.parallel.zero3 import shape_of
from abreast.session.checkpointing.base_weights import base_of, refer_to_base
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.optimizers import SavedOptimizer
from abreast.session.checkpointing.schedulers import SchedulerState
from abreast.session.checkpointing.weights import buffer_kinds, buffers_of_own
from abreast.session.digest import digest_of
from abreast.session.exact import platform_of
from abreast.session.state import LoopPosition, RunState
from abreast.session.training_data import TrainingData
from abreast.session.training_metrics import TrainingMetrics
from abreast.utils.optimizers import Optimization
from abreast.utils.spans import span

# The fields of `Settings` that a manifest has.
_SAVED_SETTINGS = (
    *("accelerator", "precision", "max_epochs", "max_steps"),
    *("global_batch_size", "micro_batches_per_step", "accumulate_grad_batches", "gradient_clip_val"),
    *("val_check_interval", "val_interval_within_epoch", "check_val_every_n_epoch", "log_every_n_steps"),
    *("max_non_finite_steps", "hang_timeout", "seed", "activation_checkpointing", "compile"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches"),
    "num_sanity_val_steps",
)


def switches_of(module: nn.Module) -> dict[str, dict[str, bool]]:
    """Which parameters are trainable, and which layers are in train mode."""
    return {
        "requires_grad": {name: parameter.requires_grad for name, parameter in module.named_parameters()},
        "training": {name: layer.training for name, layer in module.named_modules()},
    }


@dataclass
class TrainState:
    """Every part of a run that a checkpoint holds. It outlasts its Session, so that it can be saved afterwards."""

    engine: Engine
    comm: Communicator
    settings: Settings
    state: RunState
    position: LoopPosition
    data: TrainingData
    metrics: TrainingMetrics
    optimization: Optimization
    strategy_name: str

    def __post_init__(self) -> None:
        self._first_switches = switches_of(self.engine.module)
        self._first_buffers = buffer_kinds(self.engine.module)
        self.optimizers = [SavedOptimizer(optimizer) for optimizer in self.optimization.optimizers]
        self.schedulers = [SchedulerState(schedule.scheduler) for schedule in self.optimization.schedules]
        self.names = self.engine.state.names()
        self._frozen: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._training_modes: dict[str, bool] | None = None

    @property
    def layout(self) -> dict[str, Any]:
        """What a resumed run must have in common with this one, and what else describes it."""
        return {
            "strategy": self.strategy_name,
            "world_size": self.comm.topology.world_size,
            "data_size": self.comm.topology.data_size,
            "batch_size": self.data.batch_size,
            "update_size": self.data.update_size,
            "total_steps": self.settings.total_steps(self.data.steps_per_epoch),
        }

    @property
    def saved_settings(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in _SAVED_SETTINGS} | self.layout

    @contextmanager
    def modes_kept(self) -> Iterator[None]:
        """A checkpoint that is saved in here, during a validation, has the layers' modes from before it."""
        self._training_modes = switches_of(self.engine.module)["training"]
        try:
            yield
        finally:
            self._training_modes = None

    def reshaped_buffers(self) -> list[str]:
        """The buffers that the run has made or changed in shape or type, as an observer does at its first batch."""
        kinds = buffer_kinds(self.engine.module)
        return [name for name, kind in kinds.items() if self._first_buffers.get(name) != kind]

    def freeze(self, loop: LoopState) -> None:
        """Later checkpoints get the `small_state` of this moment."""
        self._frozen = copy.deepcopy(self.small_state(loop))

    def bytes_per_rank(self) -> int:
        """A little more than each rank will write, judged once the optimizers have stepped."""
        optimizers = self.optimization.optimizers
        states = [s for each in optimizers for s in getattr(each, "state", {}).values() if isinstance(s, dict)]
        copies = max((sum(isinstance(v, Tensor) and v.ndim > 0 for v in state.values()) for state in states), default=0)
        of_the_base = base_of(self.engine.module).checksums
        size = sum(
            shape_of(parameter).numel() * parameter.element_size() * (1 + copies * parameter.requires_grad)
            for name, parameter in self.engine.module.named_parameters()
            if not is_lazy(parameter) and name not in of_the_base
        )
        return int(1.05 * size / self.comm.topology.world_size)

    def small_state(self, loop: LoopState) -> tuple[dict[str, Any], dict[str, Any]]:
        """All but weights and optimizers: the sections that the ranks share, and what is this rank's own."""
        if self._frozen is not None:
            return self._frozen
        counters = {"epoch": self.state.epoch, "global_step": self.state.global_step}
        sections = {"callbacks": {}, "datamodule": {}, "user": counters} | loop.state_dict()
        shared_metrics, own_metrics = self.metrics.state_dict()
        switches = switches_of(self.engine.module)
        switches["training"] = self._training_modes or switches["training"]
        shared = {
            "loop": self.position.state_dict() | shared_metrics,
            "engine": self.engine.state.numbers(),
            # Only what the run itself has changed, as a callback that unfreezes layers does.
            "switches": {
                kind: {name: on for name, on in now.items() if self._first_switches[kind].get(name, on) != on}
                for kind, now in switches.items()
            },
            **sections,
        }
        loader, topology = self.data.loader, self.comm.topology
        position = loader.state_dict()
        for part in "cursors", "samplers", "attributes":
            if not tree.storable(position.get(part)):
                position[part], position["replay"] = {}, True
        # Ranks that read the same data are at the same place in it.
        needs_position = topology.rank == 0 or (loader.split and topology.reports)
        own = {"loop": own_metrics, "data": position if needs_position else None, "generators": loader.own_state()}
        return shared, own


@span("purpose", "a checkpoint")
def take_snapshot(
    engine: Engine,
    comm: Communicator,
    training: TrainState | None,
    loop: LoopState,
    claims: Sequence[Mapping[str, Any]] = (),
) -> tuple[Snapshot, list[str]]:
    """A collective. Also gives a complaint for each piece of the user's state that had to be left out.

    Without `training` it has the weights alone. `claims` say which policies keep it.
    """
    encoder, topology = tree.Encoder(engine.state.held), comm.topology
    complaints: list[str] = []
    weights = engine.state.weights()
    if (base := refer_to_base(engine.module, weights, comm)) is not None:
        weights = {name: value for name, value in weights.items() if name not in base["weights"]}
    content: dict[str, Any] = {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "module": type(engine.module).__name__,
        "kept_for": list(claims),
        "model": _encode_each(weights, WEIGHTS.rstrip("/"), encoder, complaints),
    }
    if base is not None:
        content["base"] = base
    if engine.is_exact:
        content["exact"] = {"digest": digest_of(engine.state, comm), **platform_of(engine.device)}
    if arguments := loop.model_arguments():
        content["arguments"] = encoder.encode(arguments, "arguments")
    trainable = {f"{WEIGHTS}{name}" for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
    if training is None:
        return Snapshot(encoder.tensors, None, lambda _: content, trainable), complaints

    shared, own = training.small_state(loop)
    optimizers = [
        optimizer.encode(engine.state, training.names, encoder, f"optimizer/{place}", complaints)
        for place, optimizer in enumerate(training.optimizers)
    ]
    content |= {
        "step": training.state.global_step,
        "epoch": training.state.epoch,
        "settings": training.saved_settings,
        "metrics": encoder.encode(training.state.metrics, "metrics"),
        "schedulers": [each.encode(encoder, f"scheduler/{place}") for place, each in enumerate(training.schedulers)],
        **{part: _encode_each(state, part, encoder, complaints) for part, state in shared.items()},
    }
    own = own | {"buffers": buffers_of_own(weights, comm), "data_rank": topology.data_rank, "reports": topology.reports}
    own["reshaped_buffers"] = training.reshaped_buffers()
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
