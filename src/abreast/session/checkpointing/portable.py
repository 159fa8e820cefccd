"""A run's state as plain values on rank 0, for the files that other libraries write with `torch.save`.

All functions that take a `TrainState` are collectives.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.checkpoint.folder import Location
from abreast.checkpoint.format import tree
from abreast.checkpoint.in_memory import InMemoryCheckpoint
from abreast.checkpoint.shards import LocalShards, Shard
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.state import TorchState
from abreast.errors import CheckpointError
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.optimizers import NOT_RESTORED, SavedOptimizer
from abreast.session.checkpointing.restore import Restorer
from abreast.session.checkpointing.snapshot import TrainState
from abreast.session.exact import platform_of
from abreast.utils.nested import on_host

_WAY_OUT = "Build the optimizer as that run did, or load the weights alone."


def position_of(training: TrainState) -> dict[str, Any]:
    """All but the weights, optimizers and schedulers: those parts of a manifest, and their tensors."""
    shared, own = training.small_state(LoopState())
    topology, state, encoder = training.comm.topology, training.state, tree.Encoder()
    ranks = training.comm.gather_object(on_host(own) | {"data_rank": topology.data_rank, "reports": topology.reports})
    parts = {name: shared[name] for name in ("loop", "engine", "switches")} | {"ranks": list(ranks), "metrics": {}}
    manifest = {name: encoder.encode(part, name) for name, part in parts.items()}
    manifest |= {"step": state.global_step, "epoch": state.epoch, "settings": training.saved_settings}
    if training.engine.is_exact:
        manifest["exact"] = platform_of(training.engine.device)
    tensors = {key: tensor.shards[0].values.to("cpu", copy=True) for key, tensor in encoder.tensors.items()}
    return {"manifest": manifest, "tensors": tensors}


def restore_position(position: InMemoryCheckpoint, training: TrainState) -> None:
    """Raises a `CheckpointError` if the data is not that of the saved run."""
    restorer = Restorer(position, training, LoopState())
    restorer.restore_position()
    restorer.restore_switches()
    restorer.restore_loss_scale()


def optimizer_state_of(optimizer: Optimizer, training: TrainState) -> dict[str, Any]:
    """On rank 0, the `state_dict` that the optimizer would have in one process."""
    if is_replicated(training.engine):
        return own_state_of(optimizer)
    engine, comm, complaints = training.engine, training.comm, list[str]()
    encoder = tree.Encoder(engine.state.held)
    entry = SavedOptimizer(optimizer).encode(engine.state, training.names, encoder, "optimizer", complaints)
    states, tensors = comm.gather_object(entry["state"]), _gathered(encoder.tensors, comm)
    for complaint in (each for found in comm.all_gather_object(complaints) for each in found):
        raise CheckpointError(complaint)
    if comm.topology.rank:
        return {"state": {}, "param_groups": []}
    entry["state"] = {name: node for each in reversed(states) for name, node in each.items()}
    return numbered(tree.decode(entry, tensors), optimizer.defaults)


def own_state_of(optimizer: Optimizer) -> dict[str, Any]:
    """The engine may have chosen a fused kernel, which is no choice of the script's."""
    packed: dict[str, Any] = optimizer.state_dict()
    for group in packed.get("param_groups", ()):
        if group.get("fused"):
            group["fused"] = optimizer.defaults.get("fused")
    return packed


def numbered(entry: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's optimizer, decoded, in torch's form: with numbers in place of the parameters' names."""
    rest = entry.get("state_dict", {})
    if "whole" in rest:
        return dict(rest["whole"])
    names = [name for group in entry["groups"] for name in group["parameters"]]
    numbers = {name: number for number, name in enumerate(names)}
    kernels = {key: defaults[key] for key in NOT_RESTORED if key in defaults}
    groups = [kernels | g["options"] | {"params": [numbers[name] for name in g["parameters"]]} for g in entry["groups"]]
    state = {numbers[name]: entry["state"][name] for name in names if name in entry["state"]}
    return dict(rest) | {"state": rest.get("state", {}) | state, "param_groups": groups}


def load_optimizer_state(
    optimizer: Optimizer, saved: Mapping[str, Any], engine: Engine, path: Location, added: Sequence[list[str]] = ()
) -> None:
    """Load a one-process `state_dict`, on any layout. `added` names the parameters of groups yet to be added."""
    if is_replicated(engine) and not added:
        kernels = [{key: group[key] for key in ("fused",) if key in group} for group in optimizer.param_groups]
        try:
            optimizer.load_state_dict(dict(saved))
        except ValueError as error:
            raise CheckpointError(
                f"In {path}, an optimizer has other groups of parameters than here. {_WAY_OUT}"
            ) from error
        for group, own in zip(optimizer.param_groups, kernels, strict=False):
            group.update(own)
        return
    checkpoint, names = InMemoryCheckpoint.of_weights(path, {}), engine.state.names()
    groups = [*([names.get(p, "") for p in group["params"]] for group in optimizer.param_groups), *added]
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != list(map(len, groups)) or not all(map(all, groups)):
        raise CheckpointError(
            f"In {path}, an optimizer has groups of {sizes} parameters. Here they have {list(map(len, groups))}, all "
            f"of which must be the model's. {_WAY_OUT}"
        )
    entry: dict[str, Any] = {"class": type(optimizer).__name__, "groups": [], "state": {}, "outside": {}}
    for own_names, group in zip(groups, saved["param_groups"], strict=True):
        options = {key: value for key, value in group.items() if key not in NOT_RESTORED and tree.storable(value)}
        entry["groups"].append({"parameters": own_names, "options": checkpoint.encode(options, "options")})
        for name, number in zip(own_names, group["params"], strict=True):
            if number in saved["state"]:
                entry["state"][name] = checkpoint.encode(dict(saved["state"][number]), f"optimizer/{name}")
    SavedOptimizer(optimizer).load(checkpoint, entry, engine.state)


def is_replicated(engine: Engine) -> bool:
    """Every engine that keeps optimizer state in another way has a state class of its own."""
    return type(engine.state) is TorchState


def _gathered(tensors: Mapping[str, LocalShards], comm: Communicator) -> dict[str, Tensor]:
    """One at a time, so that rank 0 never holds the state twice."""
    listed = comm.all_gather_object({key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
    full = {}
    for key, (shape, dtype) in {key: kind for kinds in listed for key, kind in kinds.items()}.items():
        own = tensors[key].shards if key in tensors else []
        everyones = comm.gather_object([Shard(offsets, values.to("cpu", copy=True)) for offsets, values in own])
        if comm.topology.rank == 0:
            full[key] = torch.empty(shape, dtype=dtype)
            for shard in (shard for shards in everyones for shard in shards):
                full[key][shard.region] = shard.values
    return full
