"""A hash of a model's weights that does not depend on how they are sharded."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.shards import LocalShards
from abreast.distributed.communicator import Communicator
from abreast.engine.base import EngineState
from abreast.parallel.optimizers.owners import assign_owners
from abreast.parallel.optimizers.transfer import Transfer
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span


@span("purpose", "the digest of the weights")
def digest_of(state: EngineState, comm: Communicator) -> str:
    """The SHA-256 of one line for each tensor in the `state_dict`: its name, dtype, shape and own SHA-256.

    A collective. Each rank gathers and hashes an equal share of the tensors.
    """
    named = {
        name: state.held(value.to_dense()) if isinstance(value, Tensor) else value
        for name, value in sorted(state.weights().items())
        if isinstance(value, LocalShards) or (isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value))
    }
    tensors: list[Any] = list(dict.fromkeys(named.values()))
    sizes = [math.prod(each.shape) * each.dtype.itemsize for each in tensors]
    owners = dict(zip(tensors, assign_owners(sizes, [0] * comm.topology.world_size), strict=True))
    is_everywhere = comm.reduce_values([each.is_full for each in tensors], "min") if tensors else []
    routes = {each: owners[each] for each, is_full in zip(tensors, is_everywhere, strict=True) if not is_full}
    transfer = Transfer(comm, lambda held, _: held)  # type: ignore[arg-type,return-value]
    transfer.survey(list(routes))
    gathered = transfer.gather(routes, lambda held: held)
    own = {
        place: _hash(gathered[each] if each in routes else each.shards[0].values)
        for place, each in enumerate(tensors)
        if owners[each] == comm.topology.rank
    }
    hashes = {tensors[place]: text for share in comm.all_gather_object(own) for place, text in share.items()}
    lines = (f"{name} {each.dtype} {list(each.shape)} {hashes[each]}\n" for name, each in named.items())
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _hash(values: Tensor) -> str:
    heartbeat.beats += 1
    return hashlib.sha256(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
