"""Data parallelism: a full copy of the model on every device."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from abreast.config import Job, Settings, Topology
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.reduce.buckets import Bucketing
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.zero1 import ShardedOptimizerEngine
from abreast.errors import ConfigurationError, inexact
from abreast.strategies.base import Strategy


class DDPStrategy(Strategy):
    """Data parallelism: each rank has the full model and its own micro-batches.

    The gradients are summed over the ranks once for each update.

    Args:
        devices: The number of devices on each node, or their indices. By default the Trainer's, like the next three.
        num_nodes: The number of machines.
        sync_batchnorm: Compute BatchNorm's statistics over the micro-batches that the ranks run side by side.
        find_unused_parameters: False makes it an error if no rank uses a parameter in an update.
        bucket_cap_mb: Gradients are sent in buckets of about this size while backward goes on.
        ddp_comm_hook: One of torch's DDP communication hooks, or a function like them.
        ddp_comm_state: The hook's first argument.

    Examples:
        >>> strategy = abreast.strategies.DDPStrategy(bucket_cap_mb=50)
        >>> trainer = abreast.Trainer(strategy=strategy, accelerator="cpu", devices=4)
        >>> trainer.world_size, trainer.data_world_size
        (4, 4)
    """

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

    def require_exact(self, job: Job, settings: Settings) -> None:
        super().require_exact(job, settings)
        if self.bucketing.hook is not None:
            raise inexact("ddp_comm_hook", "the hook sums the gradients in an order of its own", "Remove the hook")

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
    """DDP on new processes that last for one Trainer call, and run no other part of the script.

    It takes the arguments of `DDPStrategy`.

    Examples:
        >>> abreast.Trainer(strategy=abreast.strategies.DDPSpawnStrategy(), accelerator="cpu", devices=2).world_size
        2
    """

    name = "ddp_spawn"
    spawns = True


class DataParallelStrategy(DDPStrategy):
    """Splits each of the loader's batches among the devices, as `nn.DataParallel` does, but with one process each.

    It takes the arguments of `DDPStrategy`.

    Examples:
        >>> trainer = abreast.Trainer(strategy=abreast.strategies.DataParallelStrategy(), accelerator="cpu", devices=4)
        >>> trainer.world_size, trainer.data_world_size
        (4, 1)
    """

    name = "dp"

    def topology(self, job: Job) -> Topology:
        return Topology(job.rank, job.world_size, slice_rank=job.rank, slice_count=job.world_size)


class DDPShardedStrategy(DDPStrategy):
    """DDP with the optimizer state sharded over the ranks, as in ZeRO stage 1.

    It takes the arguments of `DDPStrategy`.

    Examples:
        >>> trainer = abreast.Trainer(strategy=abreast.strategies.DDPShardedStrategy(), accelerator="cpu", devices=4)
        >>> trainer.strategy.name
        'ddp_sharded'
    """

    name = "ddp_sharded"
    engine_class = ShardedOptimizerEngine
