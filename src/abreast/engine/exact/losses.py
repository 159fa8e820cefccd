"""An update's loss and weight, summed such that the number of ranks leaves no trace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.distributed.ordered_sum import exact_sum, in_slots
from abreast.engine.reduce.base import Gradients


def finish_in_order(
    gradients: Gradients, terms: Sequence[tuple[float, Tensor | None]], votes: list[float], comm: Communicator
) -> tuple[Tensor | float, list[float]]:
    """`gradients.finish`, for the weighted sum of the losses. The sum of their weights comes before the `votes`.

    `terms` has this rank's weight and loss for each round.
    """
    shares, count = in_slots([share for share, _ in terms], comm), len(terms) * comm.topology.world_size
    if comm.device.type == "cpu":
        weighted = in_slots([0.0 if loss is None else share * loss.item() for share, loss in terms], comm)
        _, message = gradients.finish(None, [*shares, *weighted, *votes])
        return exact_sum(message[count : 2 * count]), [exact_sum(message[:count]), *message[2 * count :]]
    slots = torch.zeros(len(terms), comm.topology.world_size, dtype=torch.float64, device=comm.device)
    for turn, (share, loss) in enumerate(terms):
        if loss is not None:
            slots[turn, comm.topology.rank] = loss.double() * share
    _, message = gradients.finish(None, [*shares, *votes])
    comm.all_reduce(slots)
    # A kernel's order of summation depends on the length, so leave out the idle ranks' slots at the end.
    used = max((place + 1 for place, share in enumerate(message[:count]) if share), default=0)
    return slots.view(-1)[:used].sum().float(), [exact_sum(message[:count]), *message[count:]]
