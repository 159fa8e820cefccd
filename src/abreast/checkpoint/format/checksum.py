"""A checksum of a tensor's values that is the sum of its shards' checksums, so no rank needs the full tensor.

It is the sum, modulo 2**64, of each element's bits times one odd number for each of its indices. It finds accidents,
and is no defence against forgery.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from abreast.checkpoint.shards import Shard

# Elements at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_SLAB = {"cpu": 1 << 17, "cuda": 1 << 24}


def checksum_of(tensor: Tensor) -> str:
    return combine([shard_checksum(Shard((0,) * tensor.ndim, tensor))])


def combine(parts: Iterable[int]) -> str:
    return f"{sum(parts) % (1 << 64):016x}"


def shard_checksum(shard: Shard) -> int:
    """Floats count by their float32 bits, so that widening a tensor leaves its checksum alone."""
    values = torch.atleast_1d(shard.values.detach().as_subclass(Tensor))
    if not values.numel():
        return 0
    values = values if values.device.type in _SLAB else values.cpu()
    spans = enumerate(zip(shard.offsets or (0,), values.shape, strict=True))
    of_rows, *others = (_factors(dim, start + size)[start:].to(values.device) for dim, (start, size) in spans)
    sums = []
    for slab in values.split(max(1, _SLAB[values.device.type] // values[0].numel())):
        words = (slab.float().view(torch.int32) if slab.is_floating_point() else slab).long()
        for factors in reversed(others):
            words = (words * factors).sum(-1)
        sums.append(words)
    return int((torch.cat(sums) * of_rows).sum())


def _factors(dim: int, count: int) -> Tensor:
    return torch.frombuffer(bytearray(hashlib.shake_128(bytes([dim])).digest(8 * count)), dtype=torch.int64) | 1
