"""An update's loss and weight, summed such that the number of ranks leaves no trace."""

import torch
from torch import Tensor

from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.distributed.ordered_sum import exact_sum, in_slot_order


def sum_losses_in_order(
    update: GlobalBatch, losses: list[tuple[MicroBatch, Tensor]], normalizer: float, comm: Communicator
) -> tuple[Tensor | float, float]:
    """The sum over all ranks of the weighted losses, and that of their weights. Both are divided by `normalizer`."""
    by_micro = {id(micro): (micro.weight / normalizer, loss) for micro, loss in losses}
    shares, own = zip(*(by_micro.get(id(micro), (0.0, None)) for micro in update.slots), strict=True)
    if comm.device.type == "cpu":
        weighted = [0.0 if loss is None else share * loss.item() for share, loss in zip(shares, own, strict=True)]
        table = in_slot_order([*shares, *weighted], comm)
        return exact_sum(table[len(table) // 2 :]), exact_sum(table[: len(table) // 2])
    slots = torch.zeros(len(own), comm.topology.world_size, dtype=torch.float64, device=comm.device)
    for turn, loss in enumerate(own):
        if loss is not None:
            slots[turn, comm.topology.rank] = loss.double() * shares[turn]
    comm.all_reduce(slots)
    table = in_slot_order(shares, comm)
    # A kernel's order of summation depends on the length, so leave out the idle ranks' slots at the end.
    count = max((place + 1 for place, share in enumerate(table) if share), default=0)
    return slots.view(-1)[:count].sum().float(), exact_sum(table)
