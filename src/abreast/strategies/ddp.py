"""Data parallelism: a whole model on every device."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from abreast.config import Job, Settings, Topology
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.reduce.buckets import Bucketing
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.zero1 import ShardedOptimizerEngine
from abreast.errors import ConfigurationError
from abreast.strategies.base import Strategy


class DDPStrategy(Strategy):
    """Each rank runs whole micro-batches, and the gradients are summed once for each update."""

    name = "ddp"
    bucketing = Bucketing()
    engine_class = ReplicatedEngine

    def __init__(
        self,
        *,
        devices: int | Sequence[int] | None = None,
        num_nodes: int | None = None,
        sync_batchnorm: bool | None = None,
        find_unused_parameters: bool | None = None,
        bucket_cap_mb: float = Bucketing.cap_mb,
        ddp_comm_hook: Callable[[Any, Any], Any] | None = None,
        ddp_comm_state: Any = None,
    ) -> None:
        """
        Args:
            devices: Taken from the Trainer if left out, as are the next three.
            num_nodes: The number of machines.
            sync_batchnorm: Compute BatchNorm's statistics over all ranks' micro-batches.
            find_unused_parameters: False makes a parameter that a whole update left unused an error.
            bucket_cap_mb: Gradients are sent in buckets of about this size while backward goes on.
            ddp_comm_hook: One of torch's DDP communication hooks, or a function like them.
            ddp_comm_state: The hook's first argument.
        """
        super().__init__(
            devices=devices,
            num_nodes=num_nodes,
            sync_batchnorm=sync_batchnorm,
            find_unused_parameters=find_unused_parameters,
        )
        if not bucket_cap_mb > 0:
            raise ConfigurationError(f"bucket_cap_mb must be above 0, not {bucket_cap_mb!r}.")
        if ddp_comm_state is not None and ddp_comm_hook is None:
            raise ConfigurationError("ddp_comm_state is given, but no ddp_comm_hook to pass it to. Add the hook.")
        self.bucketing = Bucketing(bucket_cap_mb, ddp_comm_hook, ddp_comm_state)

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        return self.engine_class(
            module,
            comm,
            settings,
            sync_batchnorm=bool(self.sync_batchnorm),
            strict=self.is_strict(module),
            bucketing=self.bucketing,
        )


class DDPSpawnStrategy(DDPStrategy):
    """`ddp` on ranks that last for one call, and run no other part of the script."""

    name = "ddp_spawn"
    spawns = True


class DataParallelStrategy(DDPStrategy):
    """`DataParallel`'s meaning on DDP's engine: each of the loader's batches is cut up among the devices."""

    name = "dp"

    def topology(self, job: Job) -> Topology:
        return Topology(job.rank, job.world_size, slice_rank=job.rank, slice_count=job.world_size)


class DDPShardedStrategy(DDPStrategy):
    """DDP with the optimizer state divided among the ranks."""

    name = "ddp_sharded"
    engine_class = ShardedOptimizerEngine
