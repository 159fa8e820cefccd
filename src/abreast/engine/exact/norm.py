"""A 2-norm that does not depend on how the values are sharded.

Each square is scaled so that the largest is 2^40, and is cut to an integer. Integers add up to the same in any order.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from abreast._compat.tensors import foreach_norm
from abreast.distributed.communicator import Communicator

_LARGEST = 2.0**20
# A smaller maximum would make the scale overflow in float32.
_SMALLEST_MAXIMUM = 1e-30
# In elements. A chunk's sum must fit in 63 bits. The CPU's chunks stay in its cache; a GPU's save kernel launches.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 21
_LOW_BITS = 31


@torch.no_grad()
def exact_norm(parts: list[Tensor], comm: Communicator, device: torch.device) -> Tensor:
    """The norm of all ranks' `parts`, among which each value occurs once. In float64, with no wait for `device`."""
    parts = [(torch.view_as_real(part) if part.is_complex() else part).reshape(-1) for part in parts if part.numel()]
    maximum = _largest_magnitude(parts, device)
    comm.all_reduce(maximum, "max")
    scale = _LARGEST / maximum.clamp(min=_SMALLEST_MAXIMUM)
    sums = [torch.zeros((), dtype=torch.int64, device=device)]
    for chunk in _chunks(parts):
        wide = chunk.to(torch.promote_types(chunk.dtype, torch.float32))
        sums.append(wide.mul(scale.to(wide)).square_().long().sum().to(device))
    # In two halves, since the sum of all chunks may need more than 63 bits.
    stacked = torch.stack(sums)
    halves = torch.stack([(stacked >> _LOW_BITS).sum(), (stacked & (1 << _LOW_BITS) - 1).sum()])
    comm.all_reduce(halves)
    high, low = halves.double()
    return torch.where(maximum.isfinite(), (high * 2**_LOW_BITS + low).sqrt() / scale, maximum)


def _largest_magnitude(parts: list[Tensor], device: torch.device) -> Tensor:
    """Infinite if any value is NaN, which a back end's maximum may lose."""
    # On the CPU the infinity norm is not vectorised, and takes ten times as long.
    bounds = [bound for part in parts if part.is_cpu for bound in torch.aminmax(part)]
    if on_device := [part for part in parts if not part.is_cpu]:
        bounds += foreach_norm(on_device, math.inf)
    stacked = torch.stack([torch.zeros((), dtype=torch.float64, device=device), *(b.to(device) for b in bounds)])
    return stacked.abs().max().nan_to_num(math.inf, math.inf)


def _chunks(parts: list[Tensor]) -> Iterator[Tensor]:
    """Large parts are split, and small ones joined."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    for part in parts:
        size, kind = _CPU_CHUNK if part.is_cpu else _DEVICE_CHUNK, (part.device, part.dtype)
        if len(part) >= size // 2:
            yield from part.split(size)
            continue
        small, count = filling.pop(kind, ([], 0))
        small.append(part)
        if count + len(part) >= size:
            yield torch.cat(small)
        else:
            filling[kind] = small, count + len(part)
    yield from (torch.cat(small) for small, _ in filling.values())
