"""A 2-norm that does not depend on how the values are sharded.

Each square is rounded to a multiple of about 2^-40 of the largest. Those are integers, which add up to the same in any
order. The rounding is one addition: a float64 `offset + square` has that integer in its last bits.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from abreast._compat.tensors import foreach_norm
from abreast.distributed.communicator import Communicator

_MANTISSA_BITS, _INTEGER_BITS, _LOW_BITS = 52, 40, 31
# In elements. A chunk's sum must fit in 63 bits. The CPU's chunks stay in its cache; a GPU's save kernel launches.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 21


@torch.no_grad()
def exact_norm(parts: list[Tensor], comm: Communicator, device: torch.device) -> Tensor:
    """The norm of all ranks' `parts`, among which each value occurs once. In float64, with no wait for `device`."""
    chunks = list(_chunks(parts, device))
    maximum = _largest_magnitude(chunks, device)
    comm.all_reduce(maximum, "max")
    # Without its mantissa, so that it is a power of two.
    offset_bits = (maximum.square() * 2 ** (_MANTISSA_BITS - _INTEGER_BITS)).view(torch.int64) & -(1 << _MANTISSA_BITS)
    offset = offset_bits.view(torch.float64)
    sums = [torch.zeros((), dtype=torch.int64, device=device)]
    for chunk in chunks:
        values = chunk.to(torch.float64, copy=True)
        if chunk.dtype == torch.float64:
            values.square_().add_(offset)
        else:
            # Such a square is exact in float64, so it is of no account whether the kernel fuses the two operations.
            torch.addcmul(offset, values, values, out=values)
        # The sum overflows, and so does the product, by as much.
        sums.append(values.view(torch.int64).sum().sub_(offset_bits, alpha=chunk.numel()))
    # In two halves, since the sum of all chunks may need more than 63 bits.
    stacked = torch.stack(sums)
    halves = torch.stack([(stacked >> _LOW_BITS).sum(), (stacked & (1 << _LOW_BITS) - 1).sum()])
    comm.all_reduce(halves)
    high, low = halves.double()
    return torch.where(offset.isfinite(), ((high * 2**_LOW_BITS + low) * offset / 2**_MANTISSA_BITS).sqrt(), offset)


def _largest_magnitude(chunks: list[Tensor], device: torch.device) -> Tensor:
    """Infinite if any value is NaN, which a back end's maximum may lose."""
    if not chunks:
        return torch.zeros((), dtype=torch.float64, device=device)
    # On the CPU the infinity norm is not vectorised, and takes ten times as long.
    is_cpu = device.type == "cpu"
    stacked = torch.stack(
        [x for chunk in chunks for x in chunk.aminmax()] if is_cpu else foreach_norm(chunks, math.inf)
    )
    return stacked.double().abs().max().nan_to_num(math.inf, math.inf)


def _chunks(parts: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Large parts are split, and small ones joined. Each operator costs more than a small part's arithmetic."""
    size = _CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK
    small: dict[torch.dtype, list[Tensor]] = {}
    for part in parts:
        values = torch.view_as_real(part) if part.is_complex() else part
        values, count = values if values.device == device else values.to(device), values.numel()
        if count > size:
            yield from values.reshape(-1).split(size)
        elif count >= size // 16:
            yield values
        elif count:
            small.setdefault(values.dtype, []).append(values if values.ndim == 1 else values.reshape(-1))
    for group in small.values():
        yield from torch.cat(group).split(size)
