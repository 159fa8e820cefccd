"""The strategies that shard a model over a device mesh."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import nn

from abreast.config import Job, Settings, Topology
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.spec import builds_layers
from abreast.errors import ConfigurationError, inexact, require_choice, require_count
from abreast.parallel.fsdp.wrapping import WrapPolicy
from abreast.parallel.layout import ParallelPlan
from abreast.parallel.mesh import ParallelDims, ParallelMesh
from abreast.parallel.sharded_init import sharded_init
from abreast.strategies.base import Strategy


class MeshStrategy(Strategy):
    """Any mix of pipeline stages, tensor parallelism and FSDP. The ranks that are left over hold replicas.

    Args:
        pipeline_stages: None is one more than there are split points, or else every rank that is left.
        tensor_size: How many ranks each tensor-parallel layer is split over. None is every device of a node.
        shard_size: How many data ranks share one copy of the weights. None is all of them, and 1 is no FSDP.
        split_points: The first layer of each stage after the first. By default, the stages are balanced.
        schedule: 1F1B keeps fewer activations than GPipe.
        tensor_plan: A style for each pattern of layer names. By default, a transformers model's own plan.
        wrap_policy: FSDP's units: their classes, or a function of (name, layer). By default, repeated blocks.
        cpu_offload: Keep FSDP's shards, their gradients and their optimizer state in the host's memory.
        reshard_after_forward: False keeps units gathered until backward, which saves a gather and costs memory.
        **kwargs: The arguments of `Strategy`.

    Examples:
        >>> strategy = abreast.strategies.MeshStrategy(pipeline_stages=2, tensor_size=2, shard_size=2)
        >>> trainer = abreast.Trainer(strategy=strategy, accelerator="cpu", devices=8)
        >>> trainer.world_size, trainer.data_world_size
        (8, 2)
    """

    name = "mesh"
    pipeline_stages: int | None = 1
    tensor_size: int | None = 1
    shard_size: int | None = None
    schedule = "1f1b"
    recipe = ParallelPlan()

    def __init__(
        self,
        *,
        pipeline_stages: int | None = 1,
        tensor_size: int | None = 1,
        shard_size: int | None = None,
        split_points: Sequence[str] | None = None,
        schedule: Literal["1f1b", "gpipe"] = "1f1b",
        tensor_plan: Mapping[str, Any] | None = None,
        wrap_policy: WrapPolicy | None = None,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, size in (
            ("pipeline_stages", pipeline_stages),
            ("tensor_size", tensor_size),
            ("shard_size", shard_size),
        ):
            require_count(name, size)
        require_choice("pipeline schedule", schedule, ("1f1b", "gpipe"))
        if split_points is not None:
            split_points = [split_points] if isinstance(split_points, str) else list(split_points)
            if pipeline_stages not in (None, len(split_points) + 1):
                raise ConfigurationError(
                    f"{len(split_points)} split point(s) make {len(split_points) + 1} stages, not {pipeline_stages}."
                )
            pipeline_stages = len(split_points) + 1
        policy = (wrap_policy,) if isinstance(wrap_policy, type) else wrap_policy
        self.pipeline_stages, self.tensor_size, self.shard_size = pipeline_stages, tensor_size, shard_size
        self.schedule = schedule
        self.recipe = ParallelPlan(policy, cpu_offload, reshard_after_forward, tensor_plan, split_points)

    def shape(self, job: Job) -> ParallelDims:
        tensor = self.tensor_size or max(1, job.devices_per_node // (self.pipeline_stages or 1))
        stages = self.pipeline_stages or max(1, job.world_size // (tensor * (self.shard_size or 1)))
        shard = self.shard_size or self.default_shard_size(max(1, job.world_size // (tensor * stages)), job)
        replicas, rest = divmod(job.world_size, stages * shard * tensor)
        if rest or not replicas:
            raise ConfigurationError(
                f"A mesh of {ParallelDims(stages, 1, shard, tensor)} needs a multiple of {stages * shard * tensor} "
                f"ranks, and this job has {job.world_size}. Change devices, or those sizes."
            )
        return ParallelDims(stages, replicas, shard, tensor)

    def default_shard_size(self, data_size: int, job: Job) -> int:
        return data_size

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        job = super().locate(settings, module)
        shape = self.shape(job)
        self.reason = str(shape) if sum(size > 1 for size in shape) > 1 else None
        plan, plain = self.recipe, ParallelPlan()
        needs_fsdp = [
            n for n in ("wrap_policy", "cpu_offload", "reshard_after_forward") if getattr(plan, n) != getattr(plain, n)
        ]
        # On one device nothing is sharded, so only offloading would have changed anything.
        if shape.shard == 1 and (plan.cpu_offload or (needs_fsdp and job.world_size > 1)):
            raise ConfigurationError(
                f"{needs_fsdp[-1]} is an option of FSDP, but here no weights are sharded over data ranks. "
                "Use more devices or a larger shard_size, or leave it out."
            )
        if plan.tensor_plan is not None and self.tensor_size == 1:
            raise ConfigurationError("A tensor plan is given, but tensor_size is 1. Set tensor_size too.")
        return job

    def require_exact(self, job: Job, settings: Settings) -> None:
        super().require_exact(job, settings)
        shape = self.shape(job)
        if shape.tensor > 1:
            raise inexact("tensor parallelism", "it splits the sums inside a matrix product among ranks", "Use 'fsdp'")
        if shape.pipeline > 1:
            raise inexact("pipeline parallelism", "its stages sum gradients in an order of their own", "Use 'fsdp'")
        if self.recipe.cpu_offload and settings.accelerator != "cpu":
            reason = "the optimizer would step on the CPU, which rounds otherwise than a GPU"
            raise inexact("cpu_offload", reason, "Use more devices")

    def topology(self, job: Job) -> Topology:
        return self.shape(job).topology(job.rank)

    def connect(self, job: Job, settings: Settings) -> Communicator:
        comm = super().connect(job, settings)
        self._mesh = ParallelMesh(self.shape(job), comm, settings.hang_timeout) if job.world_size > 1 else None
        self.device_mesh = self._mesh.mesh if self._mesh else None
        return comm

    def construction(self, module: nn.Module, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        if self._mesh is None or not builds_layers(module):
            return super().construction(module, comm, settings)
        return sharded_init(module, comm)

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        mesh = self._mesh
        if mesh is None:
            return super().build_engine(module, comm, settings)
        options = {"sync_batchnorm": bool(self.sync_batchnorm), "strict": self.is_strict(module)}
        # Imported only when chosen: torch's engines take a second to load.
        if mesh.shape.pipeline == 1:
            from abreast.engine.mesh import MeshEngine

            return MeshEngine(module, mesh, settings, self.recipe, **options)
        from abreast.engine.pipeline import PipelineEngine, refuse_unsupported

        refuse_unsupported(module, sync_batchnorm=options["sync_batchnorm"])
        return PipelineEngine(module, mesh, settings, self.recipe, schedule=self.schedule, **options)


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
        schedule: The order of the passes. 1F1B keeps fewer activations than GPipe.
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
        schedule: Literal["1f1b", "gpipe"] = "1f1b",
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


def _refuse_mesh_names(strategy: MeshStrategy, given: Mapping[str, Any], **own_names: str) -> None:
    for name, own in own_names.items():
        if name in given:
            raise ConfigurationError(f"{type(strategy).__name__} takes {own}, not {name}. MeshStrategy takes {name}.")
