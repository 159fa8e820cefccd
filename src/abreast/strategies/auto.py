"""`auto`: the simplest strategy that fits."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from abreast.config import Job, Settings
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.precision import Precision
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.spec import builds_layers
from abreast.engine.zero1 import ShardedOptimizerEngine
from abreast.errors import ConfigurationError, warn
from abreast.launch.detect import find_job
from abreast.parallel.blocks import sparse_weights
from abreast.parallel.layout import ParallelPlan, is_sharded, layout_of
from abreast.parallel.mesh import ParallelDims, ParallelMesh
from abreast.parallel.placement import how_spread
from abreast.parallel.sharded_init import sharded_init
from abreast.strategies.ddp import DDPStrategy
from abreast.strategies.devices import count_of
from abreast.strategies.memory import STATE_SHARE, Footprint, in_words, memory_per_device


def simplest_that_fits(footprint: Footprint, ranks: int, room: float) -> tuple[str, str, bool]:
    """A strategy's name, the reason for it, and whether it fits in `room` bytes."""
    needs = {"ddp" if ranks > 1 else "single": footprint.replicated(ranks).total}
    if ranks > 1 and min(needs.values()) > room:
        needs |= {"ddp_sharded": footprint.sharded_optimizer(ranks).total, "fsdp": footprint.fsdp(ranks).total}
    if ranks > 1 and min(needs.values()) > room and (with_experts := footprint.experts(ranks)) is not None:
        needs["expert"] = with_experts.total
    name = next((name for name, need in needs.items() if need <= room), None) or min(needs, key=needs.__getitem__)
    simpler = list(needs)[: list(needs).index(name)]
    passed_over = "".join(f"; {other} would need {in_words(needs[other])}" for other in simpler)
    return name, f"needs {in_words(needs[name])} of {in_words(room)}{passed_over}", needs[name] <= room


class AutoStrategy(DDPStrategy):
    """Chooses the first of `single`, `ddp`, `ddp_sharded`, `fsdp` and `expert` under which the model fits.

    This is the default. All of them split the data in the same way, so the choice waits until the model is built.
    Its `expert` shards the other weights with FSDP.

    Args:
        memory_gb: Each device's memory, to see the choice for other hardware. By default, what the device has.
        **kwargs: The arguments of `DDPStrategy`.

    Examples:
        >>> strategy = abreast.strategies.AutoStrategy(memory_gb=16, devices=1)
        >>> abreast.Trainer(strategy=strategy, max_steps=1, enable_progress_bar=False).fit(Regression(), loader)
        >>> strategy.name
        'single'
    """

    name = "auto"

    def __init__(self, *, memory_gb: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if memory_gb is not None and not memory_gb > 0:
            raise ConfigurationError(f"memory_gb must be above 0, not {memory_gb!r}.")
        self.memory_gb = memory_gb

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        if module is not None and how_spread(module):
            # The model already uses the GPUs, so their number does not decide that of the ranks.
            job = find_job(count_of(self._asked.get("devices")), self._asked.get("num_nodes"), 1, groups.existing_job())
        else:
            job = super().locate(settings, module)
        self._job = job
        self.name, self.reason = "ddp" if job.world_size > 1 else "single", None
        return job

    def construction(self, module: nn.Module, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        if comm.topology.world_size == 1 or not builds_layers(module):
            return super().construction(module, comm, settings)
        # A model that DDP can hold is built in the ordinary way: its weights are a quarter of its state.
        host = memory_per_device(torch.device("cpu"), self._job.devices_per_node)
        return sharded_init(module, comm, int(min(self._room(comm) / 4, comm.reduce_values([host], "min")[0] / 2)))

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        ranks = comm.topology.world_size
        if ranks > 1 and is_sharded(module):
            self.name, self.reason = "fsdp", "auto: the model is sharded already"
        elif how_spread(module):
            self.reason = "auto: the model is spread over devices already"
        else:
            self._choose_by_size(module, comm, settings)
        if self.name not in ("fsdp", "expert"):
            self.engine_class = ShardedOptimizerEngine if self.name == "ddp_sharded" else ReplicatedEngine
            return super().build_engine(module, comm, settings)
        from abreast.engine.mesh import MeshEngine

        shape, plan = ParallelDims(shard=ranks), ParallelPlan(experts=() if self.name == "expert" else None)
        if (layout := layout_of(module)) is not None and layout.grid.shape.data == ranks:
            shape, plan = layout.grid.shape, layout.recipe
        mesh = ParallelMesh(shape, comm, settings.hang_timeout)
        self.device_mesh = mesh.mesh
        return MeshEngine(
            module, mesh, settings, plan, sync_batchnorm=bool(self.sync_batchnorm), strict=self.is_strict(module)
        )

    def _choose_by_size(self, module: nn.Module, comm: Communicator, settings: Settings) -> None:
        ranks = comm.topology.world_size
        footprint = Footprint(
            module,
            comm.device.type,
            Precision(settings.precision, comm.device),
            checkpointing=settings.activation_checkpointing,
            exact=settings.exact,
        )
        self.name, reason, fits = simplest_that_fits(footprint, ranks, self._room(comm))
        self.reason = f"auto: {reason}" if ranks > 1 else None
        if self.name in ("fsdp", "expert") and sparse_weights(module):
            self.name, self.reason = "ddp_sharded", "auto: FSDP cannot shard sparse gradients"
        if not fits and module.training:
            warn(
                f"Training this model with Adam may not fit: {self.name} {reason} on each device. "
                "`abreast plan` shows what more devices would bring."
            )

    def _room(self, comm: Communicator) -> float:
        memory = self.memory_gb * 1e9 if self.memory_gb else memory_per_device(comm.device, self._job.devices_per_node)
        return comm.reduce_values([memory * STATE_SHARE], "min")[0]
