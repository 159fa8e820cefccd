"""Deciding which rank writes each shard, and copying the shards to host memory so that training can go on."""

import contextlib
import math
import mmap
import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.format.tensor_file import dtype_name
from abreast.checkpoint.shards import LocalShards, Shard
from abreast.errors import CheckpointError

_ALIGNMENT = 64
# cudaHostRegisterPortable.
_FOR_ALL_DEVICES = 1

# What a rank reports of a tensor: its dtype, its shape, whether it is replicated, and its shards' offsets and sizes.
ShardMetadata = tuple[str, tuple[int, ...], bool, list[tuple[tuple[int, ...], tuple[int, ...]]]]
# The shards that one rank writes: for each, the file, the tensor's key, and the offsets.
WritePlan = list[tuple[str, str, tuple[int, ...]]]


def metadata_of(tensors: Mapping[str, LocalShards]) -> dict[str, ShardMetadata]:
    return {
        key: (
            dtype_name(local_shards.dtype, key),
            local_shards.shape,
            local_shards.replicated,
            [(shard.offsets, tuple(shard.values.shape)) for shard in local_shards.shards if shard.values.numel()],
        )
        for key, local_shards in tensors.items()
    }


def assign(metadata: list[dict[str, ShardMetadata]], suffix: str) -> tuple[dict[str, Any], list[WritePlan]]:
    """The manifest's table of tensors, and each rank's share."""
    table: dict[str, Any] = {}
    holders: dict[tuple[str, bool, tuple[int, ...], tuple[int, ...]], list[int]] = {}
    # Unsharded state may differ in shape between ranks. The first rank that has any values decides.
    shapes = {key: entry[1] for of_rank in reversed(metadata) for key, entry in of_rank.items() if entry[3]}
    for rank, of_rank in enumerate(metadata):
        for key, (dtype, shape, replicated, shards) in of_rank.items():
            if shapes.get(key, shape) != shape:
                continue
            table.setdefault(key, {"dtype": dtype, "shape": list(shape), "chunks": []})
            for offsets, sizes in shards:
                holders.setdefault((key, replicated, offsets, sizes), []).append(rank)
    loads = [0] * len(metadata)
    shares: list[WritePlan] = [[] for _ in metadata]
    written: Counter[tuple[str, int]] = Counter()
    for (key, replicated, offsets, sizes), ranks in holders.items():
        writer = min(ranks, key=loads.__getitem__) if replicated else ranks[0]
        loads[writer] += math.prod(sizes)
        # A file has room for one shard of each tensor.
        name = f"shard-{writer:05}-{written[key, writer]}{suffix}.safetensors"
        written[key, writer] += 1
        table[key]["chunks"].append({"file": name, "offsets": list(offsets), "sizes": list(sizes)})
        shares[writer].append((name, key, offsets))
    for key, entry in table.items():
        if sum(math.prod(chunk["sizes"]) for chunk in entry["chunks"]) != math.prod(entry["shape"]):
            raise CheckpointError(f"{key} cannot be saved: the ranks' parts of it do not add up to the whole.")
    return table, shares


class Stage:
    """One block of host memory, kept from save to save because touching new pages takes longer than the copy."""

    def __init__(self) -> None:
        self._block = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve(self, size: int, *, pinned: bool) -> None:
        if size > len(self._block):
            self._block = self._block[:0].clone()
            self._block = _allocate(size, pinned=pinned)

    def warm(self, size: int, *, pinned: bool) -> None:
        """Touch the pages ahead of the first save. If there is no room, that save will say so."""
        with contextlib.suppress(OSError, RuntimeError):
            self.reserve(size, pinned=pinned)
            self._block[:: mmap.PAGESIZE].zero_()

    @torch.no_grad()
    def copy(self, tensors: Mapping[str, LocalShards], share: WritePlan) -> dict[str, dict[str, LocalShards]]:
        """What this rank is to write, by file."""
        own = [
            (
                name,
                key,
                next(shard for shard in tensors[key].shards if shard.offsets == offsets and shard.values.numel()),
            )
            for name, key, offsets in share
        ]
        sizes = [-(-shard.values.numel() * shard.values.element_size() // _ALIGNMENT) * _ALIGNMENT for *_, shard in own]
        gpus = {shard.values.device for *_, shard in own if shard.values.is_cuda}
        self.reserve(sum(sizes), pinned=bool(gpus))
        files: dict[str, dict[str, LocalShards]] = {}
        for (name, key, shard), room in zip(own, self._block[: sum(sizes)].split(sizes) if own else (), strict=True):
            copy = room.view(shard.values.dtype)[: shard.values.numel()].view(shard.values.shape)
            copy.copy_(shard.values, non_blocking=shard.values.is_cuda)
            local_shards = tensors[key]
            files.setdefault(name, {})[key] = LocalShards(
                local_shards.shape, local_shards.dtype, [Shard(shard.offsets, copy)], local_shards.replicated
            )
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return files


class _Memory(mmap.mmap):
    """Pinned in place. torch's pinned allocator would round the size up to a power of two, and never give it back."""

    _pinned_by: int | None = None

    def pin(self, address: int) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(self), _FOR_ALL_DEVICES))
        self._address, self._pinned_by = address, os.getpid()

    def __del__(self) -> None:
        if self._pinned_by is not None and not sys.is_finalizing() and self._pinned_by == os.getpid():
            torch.cuda.cudart().cudaHostUnregister(self._address)


def _allocate(size: int, *, pinned: bool) -> Tensor:
    memory = _Memory(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Loader workers would inherit the pages, and the next save would have to copy each of them first.
    for advice in "MADV_DONTFORK", "MADV_HUGEPAGE":
        if hasattr(mmap, advice):
            with contextlib.suppress(OSError):
                memory.madvise(getattr(mmap, advice))
    block = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        memory.pin(block.data_ptr())
    return block
