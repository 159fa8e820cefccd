"""Moving parameters between their shards and the ranks that need them in full, however they are sharded."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.shards import LocalShards
from abreast.distributed.communicator import Communicator

# Of full parameters in one exchange, which bounds its buffers.
_CHUNK_BYTES = 256 << 20

Region = tuple[slice, ...]
# The rank that has each parameter in full, or None for all ranks.
Routes = Mapping[Tensor, int | None]


class Transfer:
    """Every method is a collective. Each rank sends only its own shards, straight to where they are needed."""

    def __init__(self, comm: Communicator, shards_of: Callable[[Tensor, Tensor], LocalShards]) -> None:
        self._comm, self._shards_of = comm, shards_of
        self._rank, self._ranks = comm.topology.rank, range(comm.topology.world_size)
        self._shapes: dict[Tensor, tuple[int, ...]] = {}
        # For each parameter, the regions of it that each rank holds.
        self._regions: dict[Tensor, tuple[list[Region], ...]] = {}

    def survey(self, parameters: list[Tensor]) -> None:
        if new := [parameter for parameter in parameters if parameter not in self._regions]:
            own = [self._shards_of(parameter, parameter) for parameter in new]
            everyones = self._comm.all_gather_object([[region for region, _ in _shards(each)] for each in own])
            self._shapes.update(zip(new, (each.shape for each in own), strict=True))
            self._regions.update(zip(new, zip(*everyones, strict=True), strict=True))

    def gather(self, routes: Routes, select: Callable[[Tensor], Any]) -> dict[Tensor, Tensor]:
        """The full `select(parameter)` for each parameter that is routed to this rank."""
        found = {}
        for chunk in self._chunks(routes):
            outgoing: list[list[Tensor]] = [[] for _ in self._ranks]
            incoming: list[list[Tensor]] = [[] for _ in self._ranks]
            for parameter in chunk:
                regions, targets = self._regions[parameter], self._targets(routes[parameter])
                # Of ranks that hold the same regions, the first sends them.
                senders = [rank for rank in self._ranks if regions[rank] and regions.index(regions[rank]) == rank]
                if self._rank in senders:
                    shards = [values for _, values in _shards(self._shards_of(select(parameter), parameter))]
                    for target in targets:
                        outgoing[target] += shards
                if self._rank in targets:
                    full = torch.empty(self._shapes[parameter], dtype=parameter.dtype, device=self._comm.device)
                    found[parameter] = full
                    for sender in senders:
                        incoming[sender] += [full[region] for region in regions[sender]]
            self._exchange(outgoing, incoming)
        return found

    def scatter(self, routes: Routes, full: Mapping[Tensor, Tensor]) -> None:
        """Write full values to all of each parameter's shards."""
        for parameter in (parameter for parameter, owner in routes.items() if owner is None):
            self.copy_own_part(full[parameter], parameter, parameter)
        owners = {parameter: owner for parameter, owner in routes.items() if owner is not None}
        for chunk in self._chunks(owners):
            outgoing: list[list[Tensor]] = [[] for _ in self._ranks]
            incoming: list[list[Tensor]] = [[] for _ in self._ranks]
            for parameter in chunk:
                incoming[owners[parameter]] += [values for _, values in _shards(self._shards_of(parameter, parameter))]
                for rank in self._ranks if owners[parameter] == self._rank else ():
                    outgoing[rank] += [full[parameter].detach()[region] for region in self._regions[parameter][rank]]
            self._exchange(outgoing, incoming)

    def copy_own_part(self, full: Tensor, target: Tensor, parameter: Tensor) -> None:
        """Copy this rank's part of `full` to `target`, which is sharded like `parameter`. Sends nothing."""
        for region, values in _shards(self._shards_of(target, parameter)):
            values.copy_(full.detach()[region])

    def _targets(self, owner: int | None) -> range:
        return self._ranks if owner is None else range(owner, owner + 1)

    def _chunks(self, routes: Routes) -> Iterator[list[Tensor]]:
        """Of one type each, and of about `_CHUNK_BYTES`."""
        filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
        for parameter in routes:
            chunk, size = filling.pop(parameter.dtype, ([], 0))
            chunk.append(parameter)
            size += math.prod(self._shapes[parameter]) * parameter.dtype.itemsize
            if size >= _CHUNK_BYTES:
                yield chunk
            else:
                filling[parameter.dtype] = chunk, size
        yield from (chunk for chunk, _ in filling.values())

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """As bytes, which every back end can send whatever the type."""
        device = self._comm.device
        parts = [part.to(device).reshape(-1).contiguous().view(torch.uint8) for parts in outgoing for part in parts]
        sent = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])
        sent_sizes, sizes = ([sum(part.nbytes for part in parts) for parts in side] for side in (outgoing, incoming))
        received = self._comm.all_to_all(sent, sent_sizes, sizes)
        targets = [part for parts in incoming for part in parts]
        for target, data in zip(targets, received.split([t.nbytes for t in targets]) if targets else (), strict=True):
            target.copy_(data.view(target.dtype).view(target.shape))


def _shards(local_shards: LocalShards) -> list[tuple[Region, Tensor]]:
    return [(shard.region, shard.values) for shard in local_shards.shards if shard.values.numel()]
