"""What Lightning's users reach through `trainer.strategy`, which here only holds settings."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast.errors import ConfigurationError, require_choice
from abreast.trainer import Trainer

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "amax", "min": "amin"}


def add_collectives_to_strategy(trainer: Trainer) -> None:
    added = {
        "barrier": lambda name=None: trainer.barrier(),
        "broadcast": trainer.broadcast,
        "reduce": partial(_reduce, trainer),
        "reduce_boolean_decision": partial(_decide, trainer),
    }
    if trainer.current_session is not None:
        added |= {
            name: getattr(trainer, name) for name in ("global_rank", "local_rank", "world_size", "is_global_zero")
        }
        added["root_device"] = trainer.current_session.comm.device
    vars(trainer.strategy).update(added)


def _reduce(trainer: Trainer, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
    """Reduce over the data ranks, so that ranks which share a batch count once. In place, except an integer mean."""
    name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
    require_choice("reduce_op", name, _REDUCTIONS)
    if group is not None:
        raise ConfigurationError("reduce is over all data ranks. Leave out group.")
    if not isinstance(tensor, Tensor) or trainer.world_size == 1:
        return tensor
    with trainer.communicator("reduce") as comm:
        parts = comm.all_gather_object(tensor.detach().cpu() if comm.topology.reports else None)
    stacked = torch.stack([part for part in parts if part is not None])
    if _REDUCTIONS[name] == "mean" and not stacked.is_floating_point():
        stacked = stacked.float()
    total = getattr(stacked, _REDUCTIONS[name])(0).to(tensor.device)
    if total.dtype != tensor.dtype:
        return total
    tensor.detach().copy_(total)
    return tensor


def _decide(trainer: Trainer, decision: bool, all: bool = True) -> bool:
    with trainer.communicator("reduce_boolean_decision") as comm:
        return bool(comm.reduce_values([bool(decision)], "min" if all else "max")[0])
