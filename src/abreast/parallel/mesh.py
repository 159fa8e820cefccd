"""The mesh: which ranks share a pipeline, a model's shards, or a micro-batch."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch

from abreast.config import Topology
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.distributed.torch_communicator import DistributedCommunicator

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ParallelDims(NamedTuple):
    """Outermost first, so that the axes which talk most lie within a machine."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1

    @property
    def data(self) -> int:
        return self.replicate * self.shard

    @property
    def weight_shards(self) -> int:
        """FSDP also shards over the ranks that share a sequence, since they would otherwise hold the same weights."""
        return self.shard * self.context

    @property
    def first_of_last_stage(self) -> int:
        return (self.pipeline - 1) * self.data * self.tensor * self.context

    def topology(self, rank: int) -> Topology:
        rest, place_among_peers = divmod(rank, self.tensor * self.context)
        stage, data_rank = divmod(rest, self.data)
        # Only the last stage gets to the end of a step.
        reports = stage == self.pipeline - 1 and place_among_peers == 0
        return Topology(rank, math.prod(self), data_rank, self.data, reports=reports)

    def partition(self, *axes: str) -> groups.Partition:
        """The groups of ranks that differ only along these axes."""
        inner = [self._fields.index(axis) for axis in axes]
        order = [axis for axis in range(len(self)) if axis not in inner] + inner
        ranks = self.ranks().permute(order).reshape(-1, math.prod(self[axis] for axis in inner))
        return tuple(map(tuple, ranks.tolist()))

    def ranks(self) -> torch.Tensor:
        return torch.arange(math.prod(self), device="cpu").view(self)

    def __str__(self) -> str:
        return " × ".join(f"{size} {axis}" for axis, size in self._asdict().items() if size > 1)


class ParallelMesh:
    """The device mesh and the communicators for a `ParallelDims`."""

    def __init__(self, shape: ParallelDims, world: Communicator, timeout: float) -> None:
        self.shape = shape
        self.world = world
        self._timeout = timeout
        self.data = self.along("replicate", "shard")
        self.stages = self.along("pipeline")
        self.tensor = self.along("tensor")
        self.context = self.along("context")
        # The ranks that take part in FSDP's collectives.
        self.data_and_context = self.along("replicate", "shard", "context") if shape.context > 1 else self.data
        # One mesh for all calls, since torch combines only tensors of the same one.
        self.mesh = groups.lasting((shape, world.device.type), self._make_mesh)

    @property
    def stage(self) -> int:
        return self.stages.topology.rank

    @cached_property
    def shards(self) -> Communicator:
        """Its first use is a collective of all ranks, as is that of `replicas`."""
        return self.along("shard")

    @cached_property
    def replicas(self) -> Communicator:
        return self.along("replicate")

    @property
    def fsdp_mesh(self) -> "DeviceMesh":
        return self.mesh["replicate", "shard"] if self.shape.replicate > 1 else self.mesh["shard"]

    def group(self, device_type: str, axis: str) -> torch.distributed.ProcessGroup:
        return groups.own_group(device_type, self._timeout, self.shape.partition(axis))

    def along(self, *axes: str) -> Communicator:
        """For the ranks that differ from this rank only along these axes. A collective of all ranks."""
        partition, rank = self.shape.partition(*axes), self.world.topology.rank
        own = next(ranks for ranks in partition if rank in ranks)
        if len(own) == 1:
            return LocalCommunicator(self.world.device)
        return DistributedCommunicator(Topology(own.index(rank), len(own)), self.world.device, self._timeout, partition)

    def _make_mesh(self) -> "DeviceMesh":
        from torch.distributed.device_mesh import DeviceMesh

        device_type, shape = self.world.device.type, self.shape
        axes = {"pipeline": (), "replicate": (), "shard": ("context",), "tensor": ()}
        partitions = [shape.partition(axis, *joined) for axis, joined in axes.items()]
        ranks = shape.ranks().transpose(-2, -1).flatten(2, 3).contiguous()
        own = [groups.own_group(device_type, self._timeout, partition, for_mesh=True) for partition in partitions]
        return DeviceMesh.from_group(own, device_type, ranks, mesh_dim_names=tuple(axes))
