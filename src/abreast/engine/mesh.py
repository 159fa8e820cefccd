"""The engine for a model that is laid out on a mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from abreast._compat.dtensor import is_distributed
from abreast.checkpoint.shards import LocalShards
from abreast.config import Settings
from abreast.data.batch import GlobalBatch
from abreast.engine.base import Status, StepResult, TrainingSteps
from abreast.engine.exact.sharded import OrderedMeshGradients
from abreast.engine.reduce.base import Gradients
from abreast.engine.reduce.sharded import MeshGradients
from abreast.engine.state import TorchState
from abreast.engine.torch_engine import TorchEngine
from abreast.engine.updates import stray_backward
from abreast.errors import ConfigurationError, TrainingError
from abreast.parallel import replicas
from abreast.parallel.clipping import refuse_clip_grad_norm
from abreast.parallel.context.blocks import blocks_to_cut, cut_blocks
from abreast.parallel.context.split import in_full
from abreast.parallel.experts import ExpertCalls
from abreast.parallel.fsdp.weight_writes import WeightWrites
from abreast.parallel.full_state import full_state_dict_of
from abreast.parallel.layout import ParallelPlan
from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.noise import FullSizeNoise
from abreast.parallel.optimizers.full import FullParameters
from abreast.parallel.optimizers.traits import traits_of
from abreast.parallel.parallelize import parallelize
from abreast.parallel.tensor import refuse_second_derivatives
from abreast.parallel.transforms import compiled_layers
from abreast.utils.nested import map_leaves
from abreast.utils.optimizers import Optimization, wrap_step
from abreast.utils.randomness import RandomState


class _MeshState(TorchState):
    engine: "MeshEngine"

    def weights(self) -> dict[str, Any]:
        self.engine.layout.rest()
        return super().weights()

    def weight_shards(self, name: str, tensor: Tensor) -> LocalShards:
        local_shards = super().weight_shards(name, tensor)
        layout, mesh = self.engine.layout, self.engine.mesh
        stages = (stage for layer, stage in layout.chain.items() if name.startswith(f"{layer}."))
        # A buffer is right only on the stage that runs its layer. Only the last stage runs all the layers outside the
        # chain.
        if not isinstance(tensor, nn.Parameter) and next(stages, mesh.shape.pipeline - 1) != mesh.stage:
            local_shards.shards = []
        return local_shards

    def weights_loaded(self) -> None:
        self.engine.share_among_stages()


class MeshEngine(TorchEngine):
    def __init__(
        self,
        module: nn.Module,
        mesh: ParallelMesh,
        settings: Settings,
        plan: ParallelPlan,
        *,
        sync_batchnorm: bool,
        strict: bool,
    ) -> None:
        sharers = mesh.data_and_context if plan.fsdp else mesh.data
        negotiator = CollectiveNegotiator(sharers, learns=not settings.exact, peers=mesh.data)
        options = {"sync_batchnorm": sync_batchnorm, "strict": strict}
        super().__init__(module, mesh.world, settings, **options, negotiator=negotiator)
        self.mesh = mesh
        self._in_hook = False
        sequence_axes = blocks_to_cut(module, plan.sequence_axis) if mesh.shape.context > 1 else {}
        if sequence_axes and compiled_layers(module, by_block=self._compiler is not None):
            raise ConfigurationError("Context parallelism cannot run compiled layers. Do not compile, or use 'fsdp'.")
        self.layout = parallelize(module, mesh, plan, self.precision.dtype)
        self.units = self.layout.units
        self.state = _MeshState(self)
        self._handles = cut_blocks(module, sequence_axes, mesh.context, self.patches) if sequence_axes else []
        self.transform()
        if self.layout.experts.names:
            ExpertCalls(module, self.layout.experts, self.layout.owners, self.negotiator, self.patches)
            self.always_negotiates = True
        if self.units is not None:
            self.wrapped, self.always_negotiates = self.units.root, True
            served_by = negotiator if mesh.shape.pipeline == 1 else None
            self.units.start(served_by, self.patches, self.precision.autocast_dtype)
            if self.is_exact:
                self.units.reduce_in_order(
                    mesh, self.patches, compiled_layers(module, by_block=self._compiler is not None)
                )
        self._handles += refuse_second_derivatives(module)
        self.writes = WeightWrites(module, self.units, sharers, self.patches)
        self.negotiator.writes = self.writes if self.units else None

    @property
    def may_overlap(self) -> bool:
        return not self.always_negotiates and super().may_overlap

    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        call = partial(super().call_step, step, batch, index)
        if self.units is not None:
            self.writes.begin_step()
        output = call() if self.units is None else self.units.call(call)
        # Only some of the ranks that share a sequence may go on to read it.
        return map_leaves(in_full, output) if self.mesh.shape.context > 1 else output

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        for optimizer in optimization.optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ConfigurationError("LBFGS needs all weights as one vector, so it cannot be sharded. Use 'ddp'.")
            self._prepare_optimizer(optimizer)
        if self.layout.owner_of:
            refuse_clip_grad_norm(self.patches, self.module.parameters, f"{self._owners} only its own gradients")
        if self.is_exact and self.is_manual and self.units is not None:
            reason = "in an exact run, a manual step would add up the shards' norms in an order of their own"
            refuse_clip_grad_norm(self.patches, self.module.parameters, reason)
        super().start_training(optimization, micro_batches_per_update)

    def _prepare_optimizer(self, optimizer: Optimizer) -> None:
        traits = traits_of(optimizer, self.comm)
        is_sharded = self.units is not None or self.mesh.shape.shard > 1 or self.mesh.shape.tensor > 1
        if traits.elementwise or not (is_sharded or traits.coupling):
            wrap_step(optimizer, self.patches, _step_mixed)
            return
        full = self.state.full_parameters[optimizer] = FullParameters(optimizer, traits, self.comm, self.state.held)
        self.patches.set(full, "prepare", self.layout.rest)
        self.patches.set(full, "is_on_all_ranks", self._is_on_all_ranks)

    def _is_on_all_ranks(self) -> bool:
        """Under manual optimization, ranks with no micro-batch run the step too."""
        return not self.in_step or self._in_hook or self.is_manual

    @contextmanager
    def hook_context(self) -> Iterator[None]:
        self._in_hook = True
        random_state = RandomState(self.device) if self.shows_gradients and self.layout.owner_of else None
        try:
            with (
                FullSizeNoise(self.comm.device, refuses_partial_reads=self.refuses_partial_reads),
                super().hook_context(),
            ):
                yield
        finally:
            self._in_hook = False
        if random_state is not None and random_state.has_been_drawn_from(self.device):
            raise TrainingError(
                "on_before_optimizer_step draws random numbers, as gradient noise does, or your loop does before "
                f"optimizer_step. But {self._owners} only its own gradients, so they would not get the numbers "
                "that they get in one process. Use 'fsdp'."
            )

    @property
    def _owners(self) -> str:
        return "each pipeline stage has" if self.layout.chain else "each owner of experts has"

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        known = set(self.module.parameters())
        if any(parameter not in known and parameter.ndim for parameter in parameters):
            raise ConfigurationError(
                "An optimizer holds a parameter that is not the model's, or that was taken from it before it was "
                "sharded. Build optimizers from the model's parameters(), in configure_optimizers or after setup_model."
            )
        if self.is_exact:
            return OrderedMeshGradients(parameters, self.layout)
        ends_negotiation = not self.is_manual and self.negotiator.ranks == self.comm.topology.world_size
        return MeshGradients(parameters, self.layout, self.negotiator if ends_negotiation else None)

    def forward_backward(self, update: GlobalBatch, steps: TrainingSteps, *, accumulate: bool) -> StepResult:
        result = super().forward_backward(update, steps, accumulate=accumulate)
        if self.units is not None:
            self.units.used.clear()
        self.shows_gradients = result.status is not Status.EMPTY
        return result

    def optimizer_step(
        self, optimizers: Sequence[Optimizer], steps: TrainingSteps, loss: Tensor | float, max_norm: float | None
    ) -> StepResult:
        if self.units is not None and self.units.used:
            raise stray_backward()
        return super().optimizer_step(optimizers, steps, loss, max_norm)

    def _after_forward(self) -> None:
        self.layout.rest()

    def _after_step(self, result: StepResult) -> StepResult:
        super()._after_step(result)
        self.layout.rest()
        self.writes.count_shard_writes()
        return result

    def rejoin(self) -> None:
        super().rejoin()
        if self.units is not None:
            self.units.rest()

    def settle(self) -> None:
        replicated = {
            n: p
            for n, p in self.module.named_parameters()
            if p.is_floating_point() and not (p.is_meta or is_distributed(p))
        }
        staged = {name: replicated.pop(name) for name, p in list(replicated.items()) if p in self.layout.owner_of}
        replicas.repair_drift(staged, self.layout.co_owners)
        # Only the last stage runs all of a step.
        replicas.repair_drift(replicated, self.comm, source=self.mesh.shape.first_of_last_stage)
        self.writes.warn_of_uneven_writes()
        replicas.share_buffers(self.module.named_buffers(), self.mesh.data)

    def share_among_stages(self) -> None:
        """Give every pipeline stage the buffers of the others."""

    def full_state_dict(self) -> dict[str, Any]:
        return full_state_dict_of(self.module, self.comm)

    def close(self) -> None:
        self.negotiator.servers.clear()
        self.layout.rest()
        while self._handles:
            self._handles.pop().remove()
        self.writes.close()
        self.negotiator.writes = None
        super().close()


def _step_mixed(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Fused and foreach optimizers put sharded and replicated parameters in one call.
    with implicit_replication():
        return step(*args, **kwargs)
