"""Frozen weights that a checkpoint refers to by checksum, because the model loads them from a pretrained base."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from abreast.checkpoint.format.checksum import combine, shard_checksum
from abreast.checkpoint.format.tensor_file import dtype_name
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, listed
from abreast.utils.heartbeat import heartbeat

_ATTRIBUTE = "_abreast_base"


class Checksums(NamedTuple):
    loaded: str
    # After rounding to the run's precision.
    rounded: str


@dataclass(frozen=True)
class BaseWeights:
    """`source` says how to load the base again, and has its "name". `checksums` are by name in the `state_dict`."""

    source: dict[str, Any]
    checksums: dict[str, Checksums]

    def attach_to(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = self


def base_of(module: nn.Module) -> BaseWeights:
    base: BaseWeights = vars(module).get(_ATTRIBUTE) or BaseWeights({}, {})
    return base


def refer_to_base(module: nn.Module, weights: Mapping[str, Any], comm: Communicator) -> dict[str, Any] | None:
    """The manifest's entry for the weights that still have the base's values. A collective."""
    base = base_of(module)
    entries = {
        name: {"dtype": dtype_name(weights[name].dtype, name), "shape": list(weights[name].shape), "checksum": checksum}
        for name, checksum in _checksums(module, weights, base.checksums, comm).items()
        if checksum == base.checksums[name].loaded
    }
    return {"source": base.source, "weights": entries} if entries else None


def require_same_base(
    checkpoint: Checkpoint, module: nn.Module, weights: Mapping[str, Any], comm: Communicator
) -> None:
    """Raise unless the model has the values that the checkpoint refers to. A collective."""
    entries = checkpoint.base_weights
    found = _checksums(module, weights, entries, comm)
    if others := [name for name, checksum in found.items() if checksum != entries[name]["checksum"]]:
        raise other_base(checkpoint, f"{len(others)} of them differ in this model: {listed(others, 2)}")


def other_base(checkpoint: Checkpoint, problem: str) -> CheckpointError:
    source = checkpoint.manifest["base"]["source"]
    revision = f", at revision {source['revision']}" if source.get("revision") else ""
    return CheckpointError(
        f"{checkpoint.folder} refers to the frozen weights of its base model ({source['name']}{revision}), and "
        f"{problem}. Restore its files, and load it as the run did. To resume, they may be in another folder."
    )


def _checksums(
    module: nn.Module, weights: Mapping[str, Any], names: Iterable[str], comm: Communicator
) -> dict[str, str]:
    """A weight that has only been rounded since it was loaded counts as it was loaded."""
    if not (present := [name for name in names if isinstance(weights.get(name), LocalShards | Tensor)]):
        return {}
    own = {}
    with heartbeat.busy("checking the base model's weights"):
        for name in present:
            held = weights[name] if isinstance(weights[name], LocalShards) else LocalShards.full(weights[name])
            own[name] = {(shard.offsets, shard_checksum(shard)) for shard in held.shards}
    by_rank, known, found = comm.all_gather_object(own), base_of(module).checksums, {}
    for name in present:
        # The set counts a shard once, however many ranks hold it.
        checksum = combine(part for _, part in set().union(*(each[name] for each in by_rank)))
        found[name] = known[name].loaded if checksum in known.get(name, ()) else checksum
    return found
