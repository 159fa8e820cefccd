"""The usual meshes, each under a name of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from abreast.config import Job
from abreast.errors import ConfigurationError
from abreast.parallel.fsdp.wrapping import WrapPolicy
from abreast.parallel.pipeline.schedules import Schedule
from abreast.strategies.mesh_strategy import MeshStrategy


class FSDPStrategy(MeshStrategy):
    """Fully sharded data parallelism: weights, gradients and optimizer state are sharded over all ranks.

    Args:
        wrap_policy: FSDP's units: their classes, or a function of (name, layer). By default, repeated blocks.
        cpu_offload: Keep the shards, their gradients and their optimizer state in the host's memory.
        reshard_after_forward: False keeps units gathered until backward, which saves a gather and costs memory.
        **kwargs: The other arguments of `MeshStrategy`.

    Examples:
        >>> strategy = abreast.strategies.FSDPStrategy(wrap_policy={nn.TransformerEncoderLayer})
        >>> abreast.Trainer(strategy=strategy, accelerator="cpu", devices=4).data_world_size
        4
    """

    name = "fsdp"

    def __init__(
        self,
        *,
        wrap_policy: WrapPolicy | None = None,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            wrap_policy=wrap_policy, cpu_offload=cpu_offload, reshard_after_forward=reshard_after_forward, **kwargs
        )


class HSDPStrategy(FSDPStrategy):
    """Hybrid sharding: FSDP within groups of ranks, and replicas across the groups.

    Args:
        shard_size: The number of ranks in a group. By default, a group is a node.
        **kwargs: The arguments of `FSDPStrategy`.

    Examples:
        >>> from abreast.strategies import HSDPStrategy, Job
        >>> shape = HSDPStrategy().shape(Job(world_size=32, num_nodes=4))
        >>> shape.replicate, shape.shard
        (4, 8)
    """

    name = "hsdp"

    def __init__(self, *, shard_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(shard_size=shard_size, **kwargs)

    def default_shard_size(self, data_size: int, job: Job) -> int:
        if job.num_nodes > 1:
            return max(1, data_size // job.num_nodes)
        # On one node, use two groups, so that the run still has both sharding and replicas.
        return data_size // 2 if data_size >= 4 and data_size % 2 == 0 else data_size


class TensorParallelStrategy(MeshStrategy):
    """Tensor parallelism: the weights of single layers are split over ranks that run the same micro-batch.

    Args:
        plan: A style, such as "colwise", for each pattern of layer names. By default, a transformers model's own.
        size: How many ranks each of those layers is split over. By default, every device of a node.
        fsdp: Shard the model over the remaining ranks. Otherwise they hold replicas.
        **kwargs: The other arguments of `MeshStrategy`.

    Examples:
        >>> plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        >>> strategy = abreast.strategies.TensorParallelStrategy(plan, size=2)
        >>> abreast.Trainer(strategy=strategy, accelerator="cpu", devices=8).data_world_size
        4
    """

    name = "tensor_parallel"

    def __init__(
        self, plan: Mapping[str, Any] | None = None, *, size: int | None = None, fsdp: bool = False, **kwargs: Any
    ) -> None:
        _refuse_mesh_names(self, kwargs, tensor_plan="plan", tensor_size="size", shard_size="fsdp")
        super().__init__(tensor_plan=plan, tensor_size=size, shard_size=None if fsdp else 1, **kwargs)


class PipelineStrategy(MeshStrategy):
    """Pipeline parallelism: the model is split into stages of consecutive layers, and each rank runs one stage.

    Args:
        split_points: The first layer of each stage after the first. By default, the stages are balanced.
        stages: The number of stages. By default one more than there are split points, or else one for each rank.
        schedule: "1f1b", "gpipe", "zero_bubble", or "interleaved", which splits each rank's stage in two.
        fsdp: Shard each stage over the remaining ranks. Otherwise they hold replicas.
        **kwargs: The other arguments of `MeshStrategy`.

    Examples:
        >>> strategy = abreast.strategies.PipelineStrategy(["blocks.4", "blocks.8"])
        >>> trainer = abreast.Trainer(strategy=strategy, accelerator="cpu", devices=6)
        >>> strategy.pipeline_stages, trainer.data_world_size
        (3, 2)
    """

    name = "pipeline"

    def __init__(
        self,
        split_points: Sequence[str] | None = None,
        *,
        stages: int | None = None,
        schedule: Schedule = "1f1b",
        fsdp: bool = False,
        **kwargs: Any,
    ) -> None:
        _refuse_mesh_names(self, kwargs, pipeline_stages="stages", shard_size="fsdp")
        super().__init__(
            split_points=split_points,
            pipeline_stages=stages,
            schedule=schedule,
            shard_size=None if fsdp else 1,
            **kwargs,
        )


class ContextParallelStrategy(MeshStrategy):
    """Context parallelism: ranks that run the same micro-batch each take a part of its sequences through the blocks.

    Args:
        size: How many ranks share each sequence. By default, every device of a node.
        sequence_axis: Where the blocks' inputs have their sequence, unless a module around them declares it.
        fsdp: Shard the model over all ranks, including those that share a sequence. Otherwise each holds all of it.
        **kwargs: The other arguments of `MeshStrategy`.

    Examples:
        >>> strategy = abreast.strategies.ContextParallelStrategy(size=4, fsdp=True)
        >>> abreast.Trainer(strategy=strategy, accelerator="cpu", devices=8).data_world_size
        2
    """

    name = "context"

    def __init__(
        self, *, size: int | None = None, sequence_axis: int | None = None, fsdp: bool = False, **kwargs: Any
    ) -> None:
        _refuse_mesh_names(self, kwargs, context_size="size", shard_size="fsdp")
        super().__init__(context_size=size, sequence_axis=sequence_axis, shard_size=None if fsdp else 1, **kwargs)


class ExpertParallelStrategy(MeshStrategy):
    """Expert parallelism: each rank runs its own micro-batches, and holds some of the experts for all.

    Args:
        experts: Patterns for the names of your own lists of experts. Those of transformers' models are found.
        size: How many ranks have one copy of the experts between them. By default, all.
        fsdp: Shard the rest of the model over the same ranks. Otherwise each holds all of it.
        **kwargs: The other arguments of `MeshStrategy`.

    Examples:
        >>> strategy = abreast.strategies.ExpertParallelStrategy("blocks.*.experts", size=4, fsdp=True)
        >>> abreast.Trainer(strategy=strategy, accelerator="cpu", devices=8).data_world_size
        8
    """

    name = "expert"

    def __init__(
        self, experts: str | Sequence[str] = (), *, size: int | None = None, fsdp: bool = False, **kwargs: Any
    ) -> None:
        _refuse_mesh_names(self, kwargs, expert_size="size", shard_size="fsdp")
        super().__init__(experts=experts, expert_size=size, shard_size=None if fsdp else 1, **kwargs)


def _refuse_mesh_names(strategy: MeshStrategy, given: Mapping[str, Any], **own_names: str) -> None:
    for name, own in own_names.items():
        if name in given:
            raise ConfigurationError(f"{type(strategy).__name__} takes {own}, not {name}. MeshStrategy takes {name}.")
