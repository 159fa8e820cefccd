"""The strategy that lays a model out on a device mesh."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from abreast.config import Job, Settings, Topology
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.spec import builds_layers
from abreast.errors import ConfigurationError, inexact, require_choice, require_count
from abreast.parallel.fsdp.wrapping import WrapPolicy
from abreast.parallel.layout import ParallelPlan
from abreast.parallel.mesh import ParallelDims, ParallelMesh
from abreast.parallel.pipeline.schedules import SCHEDULES, Schedule, stages_per_rank
from abreast.parallel.sharded_init import sharded_init
from abreast.strategies.base import Strategy


class MeshStrategy(Strategy):
    """A mix of FSDP and of pipeline, tensor, context or expert parallelism. Ranks that are left over hold replicas.

    Args:
        pipeline_stages: None is one more than there are split points, or else every rank that is left.
        tensor_size: How many ranks each tensor-parallel layer is split over. None is every device of a node.
        shard_size: How many data ranks share one copy of the weights. None is all of them, and 1 is no FSDP.
        split_points: The first layer of each stage after the first. By default, the stages are balanced.
        schedule: The order of a pipeline's passes: "1f1b", "gpipe", "interleaved" or "zero_bubble".
        tensor_plan: A style for each pattern of layer names. By default, a transformers model's own plan.
        wrap_policy: FSDP's units: their classes, or a function of (name, layer). By default, repeated blocks.
        cpu_offload: Keep FSDP's shards, their gradients and their optimizer state in the host's memory.
        reshard_after_forward: False keeps units gathered until backward, which saves a gather and costs memory.
        context_size: How many ranks share each sequence. None is every device of a node. FSDP shards over them too.
        sequence_axis: Where the blocks' inputs have their sequence, unless a module around them declares it.
        expert_size: How many data ranks have one copy of the experts. None is all. FSDP shards over the same ranks.
        experts: Patterns for the names of your own lists of experts. Those of transformers' models are found.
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
    context_size: int | None = 1
    expert_size: int | None = 1
    schedule = "1f1b"
    recipe = ParallelPlan()

    def __init__(
        self,
        *,
        pipeline_stages: int | None = 1,
        tensor_size: int | None = 1,
        shard_size: int | None = None,
        split_points: Sequence[str] | None = None,
        schedule: Schedule = "1f1b",
        tensor_plan: Mapping[str, Any] | None = None,
        wrap_policy: WrapPolicy | None = None,
        cpu_offload: bool = False,
        reshard_after_forward: bool = True,
        context_size: int | None = 1,
        sequence_axis: int | None = None,
        expert_size: int | None = 1,
        experts: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("sequence_axis", sequence_axis, 0)
        for name, size in (
            ("pipeline_stages", pipeline_stages),
            ("tensor_size", tensor_size),
            ("shard_size", shard_size),
            ("context_size", context_size),
            ("expert_size", expert_size),
        ):
            require_count(name, size)
        require_choice("pipeline schedule", schedule, SCHEDULES)
        per_rank = stages_per_rank(schedule)
        if split_points is not None:
            split_points = [split_points] if isinstance(split_points, str) else list(split_points)
            ranks, rest = divmod(len(split_points) + 1, per_rank)
            if rest or pipeline_stages not in (None, ranks):
                wanted = f"{per_rank} for each rank" if per_rank > 1 else pipeline_stages
                raise ConfigurationError(
                    f"{len(split_points)} split point(s) make {len(split_points) + 1} stages, not {wanted}."
                )
            pipeline_stages = ranks
        policy = (wrap_policy,) if isinstance(wrap_policy, type) else wrap_policy
        self.pipeline_stages, self.tensor_size, self.shard_size = pipeline_stages, tensor_size, shard_size
        self.schedule = schedule
        self.context_size, self.expert_size = context_size, expert_size
        patterns = (experts,) if isinstance(experts, str) else tuple(experts)
        self.recipe = ParallelPlan(
            *(policy, cpu_offload, reshard_after_forward, tensor_plan, split_points, per_rank, sequence_axis),
            experts=None if expert_size == 1 else patterns,
            fsdp=shard_size != 1,
        )
        self._refuse_contradictions(has_experts=bool(patterns))

    def _refuse_contradictions(self, *, has_experts: bool) -> None:
        sizes = {
            name: getattr(self, name) for name in ("pipeline_stages", "tensor_size", "context_size", "expert_size")
        }
        used = [name for name, size in sizes.items() if size != 1]
        if len(used) > 1 and ("expert_size" in used or {"pipeline_stages", "context_size"} <= set(used)):
            raise ConfigurationError(f"{used[0]} cannot be combined with {used[-1]}. Combine either with FSDP.")
        if self.expert_size != 1 and self.shard_size not in (None, 1, self.expert_size):
            raise ConfigurationError("FSDP shards over the ranks that share the experts. Leave shard_size out.")
        for option, is_given, size in (
            ("experts", has_experts, "expert_size"),
            ("sequence_axis", self.recipe.sequence_axis is not None, "context_size"),
        ):
            if is_given and size not in used:
                raise ConfigurationError(f"{option} is given, but {size} is 1. Set {size} too.")

    def shape(self, job: Job) -> ParallelDims:
        tensor = self.tensor_size or max(
            1, job.devices_per_node // (self.pipeline_stages or 1) // (self.context_size or 1)
        )
        context = self.context_size or max(1, job.devices_per_node // tensor)
        stages = self.pipeline_stages or max(1, job.world_size // (tensor * (self.shard_size or 1)))
        data = max(1, job.world_size // (tensor * context * stages))
        if self.expert_size == 1:
            shard = self.shard_size or self.default_shard_size(data, job)
        else:
            shard = self.expert_size or (self.shard_size if self.recipe.fsdp else None) or data
        one = ParallelDims(stages, 1, shard, tensor, context)
        replicas, rest = divmod(job.world_size, math.prod(one))
        if rest or not replicas:
            raise ConfigurationError(
                f"A mesh of {one} needs a multiple of {math.prod(one)} ranks, and this job has {job.world_size}. "
                "Change devices, or those sizes."
            )
        return one._replace(replicate=replicas)

    def default_shard_size(self, data_size: int, job: Job) -> int:
        return data_size

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        job = super().locate(settings, module)
        shape = self.shape(job)
        plan, plain = self.recipe, ParallelPlan()
        self.reason = self._details_of(shape)
        needs_fsdp = [
            n for n in ("wrap_policy", "cpu_offload", "reshard_after_forward") if getattr(plan, n) != getattr(plain, n)
        ]
        # On one device nothing is sharded, so only offloading would have changed anything.
        if (shape.weight_shards == 1 or not plan.fsdp) and (plan.cpu_offload or (needs_fsdp and job.world_size > 1)):
            raise ConfigurationError(
                f"{needs_fsdp[-1]} is an option of FSDP, but here no weights are sharded over data ranks. "
                "Use more devices or a larger shard_size, or leave it out."
            )
        if plan.tensor_plan is not None and self.tensor_size == 1:
            raise ConfigurationError("A tensor plan is given, but tensor_size is 1. Set tensor_size too.")
        return job

    def _details_of(self, shape: ParallelDims) -> str | None:
        """What the strategy's name does not say."""
        has_other_use_for_shards = shape.context > 1 or (self.recipe.experts is not None and shape.shard > 1)
        details = {
            str(shape): sum(size > 1 for size in shape) > 1,
            "with FSDP": has_other_use_for_shards and self.recipe.fsdp,
            self.schedule: shape.pipeline > 1 and self.schedule != "1f1b",
        }
        return ", ".join(detail for detail, applies in details.items() if applies) or None

    def require_exact(self, job: Job, settings: Settings) -> None:
        super().require_exact(job, settings)
        shape = self.shape(job)
        if shape.tensor > 1:
            raise inexact("tensor parallelism", "it splits the sums inside a matrix product among ranks", "Use 'fsdp'")
        if shape.pipeline > 1:
            raise inexact("pipeline parallelism", "its stages sum gradients in an order of their own", "Use 'fsdp'")
        if shape.context > 1:
            raise inexact("context parallelism", "it splits the sums over a sequence among ranks", "Use 'fsdp'")
        if self.recipe.experts is not None and shape.shard > 1:
            raise inexact("expert parallelism", "an expert sums gradients in an order of its own", "Use 'fsdp'")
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
