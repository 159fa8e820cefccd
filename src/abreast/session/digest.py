"""A hash of a model's weights that does not depend on how they are sharded."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.shards import LocalShards
from abreast.data.batch import groups_of
from abreast.distributed.communicator import Communicator
from abreast.engine.base import EngineState
from abreast.parallel.optimizers.transfer import Transfer
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span


@span("purpose", "the digest of the weights")
def digest_of(state: EngineState, comm: Communicator) -> str:
    """The SHA-256 of one line for each tensor in the `state_dict`: its name, dtype, shape and own SHA-256.

    A collective. Each rank gathers and hashes one tensor at a time.
    """
    named = {
        name: state.held(value.to_dense()) if isinstance(value, Tensor) else value
        for name, value in sorted(state.weights().items())
        if isinstance(value, LocalShards) or (isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value))
    }
    rank, ranks = comm.topology.rank, comm.topology.world_size
    tensors: list[Any] = sorted(dict.fromkeys(named.values()), key=lambda each: math.prod(each.shape))
    is_everywhere = comm.reduce_values([each.is_full for each in tensors], "min") if tensors else []
    sharded = [each for each, is_full in zip(tensors, is_everywhere, strict=True) if not is_full]
    transfer = Transfer(comm, lambda held, _: held)  # type: ignore[arg-type,return-value]
    transfer.survey(sharded)
    own = {}
    for group in groups_of(range(len(tensors)), ranks):
        routes = {tensors[place]: place % ranks for place in group if not is_everywhere[place]}
        gathered = transfer.gather(routes, lambda held: held)
        for place in group[rank : rank + 1]:
            own[place] = _hash(tensors[place].shards[0].values if is_everywhere[place] else gathered[tensors[place]])
    hashes = {tensors[place]: text for share in comm.all_gather_object(own) for place, text in share.items()}
    lines = (f"{name} {each.dtype} {list(each.shape)} {hashes[each]}\n" for name, each in named.items())
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _hash(values: Tensor) -> str:
    heartbeat.beats += 1
    return hashlib.sha256(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
