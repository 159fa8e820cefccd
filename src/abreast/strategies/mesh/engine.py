"""The engine for a model that is laid out on a mesh."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from abreast.core.engine import TrainingSteps
from abreast.core.errors import ConfigurationError
from abreast.core.held import Held
from abreast.core.module import Module
from abreast.core.optimizers import Optimization, wrap_step
from abreast.core.progress import Outcome, Update
from abreast.core.settings import Settings
from abreast.strategies import replicas
from abreast.strategies.engine import TorchEngine
from abreast.strategies.gradients import Gradients, is_distributed
from abreast.strategies.mesh.gradients import MeshGradients
from abreast.strategies.mesh.grid import Grid
from abreast.strategies.mesh.lay_out import Recipe, lay_out
from abreast.strategies.mesh.noise import FullSizeNoise
from abreast.strategies.mesh.tensor_plan import refuse_second_derivatives
from abreast.strategies.mesh.weight_writes import WeightWrites
from abreast.strategies.mesh.whole import whole_state_dict
from abreast.strategies.optimizers.full import FullParameters
from abreast.strategies.optimizers.traits import traits_of
from abreast.strategies.state import TorchState


class _MeshState(TorchState):
    engine: "MeshEngine"

    def weights(self) -> dict[str, Any]:
        self.engine.layout.rest()
        return super().weights()

    def held_weight(self, name: str, tensor: Tensor) -> Held:
        held = super().held_weight(name, tensor)
        layout, grid = self.engine.layout, self.engine.grid
        stages = (stage for layer, stage in layout.chain.items() if name.startswith(f"{layer}."))
        # A buffer is right only on the stage that runs its layer. Only the last runs all those outside the chain.
        if not isinstance(tensor, nn.Parameter) and next(stages, grid.shape.pipeline - 1) != grid.stage:
            held.boxes = []
        return held

    def weights_loaded(self) -> None:
        self.engine.share_among_stages()


class MeshEngine(TorchEngine):
    def __init__(
        self, module: Module, grid: Grid, settings: Settings, recipe: Recipe, *, sync_batchnorm: bool, strict: bool
    ) -> None:
        super().__init__(module, grid.world, settings, sync_batchnorm=sync_batchnorm, strict=strict, peers=grid.data)
        self.grid = grid
        self._in_hook = False
        self.layout = lay_out(module, grid, recipe, self.precision.dtype)
        self.units = self.layout.units
        self.state = _MeshState(self)
        self.transform()
        if self.units is not None:
            self.wrapped = self.units.root
            lockstep = self.lockstep if grid.shape.pipeline == 1 else None
            self.units.start(lockstep, self.patches, self.precision.autocast_dtype)
        self._handles = refuse_second_derivatives(module)
        self.writes = WeightWrites(module, self.units, grid.data, self.patches)
        self.lockstep.writes = self.writes if self.units else None

    @property
    def may_overlap(self) -> bool:
        return self.units is None and super().may_overlap

    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        call = partial(super().call_step, step, batch, index)
        if self.units is None:
            return call()
        self.writes.begin_step()
        return self.units.call(call)

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        for optimizer in optimization.optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ConfigurationError("LBFGS needs all weights as one vector, so it cannot be sharded. Use 'ddp'.")
            self._take_over(optimizer)
        super().start_training(optimization, micro_batches_per_update)

    def _take_over(self, optimizer: Optimizer) -> None:
        traits = traits_of(optimizer, self.comm)
        is_cut = self.grid.shape.shard > 1 or self.grid.shape.tensor > 1
        if traits.elementwise or not (is_cut or traits.coupling):
            wrap_step(optimizer, self.patches, _step_mixed)
            return
        full = self.state.full_parameters[optimizer] = FullParameters(optimizer, traits, self.comm, self.state.held)
        self.patches.set(full, "prepare", self.layout.rest)
        self.patches.set(full, "is_on_all_ranks", self._is_on_all_ranks)

    def _is_on_all_ranks(self) -> bool:
        """Under manual optimization, ranks with no micro-batch run the step too."""
        services = self.module._services
        return services is None or not services.in_step or self._in_hook or not self.module.automatic_optimization

    @contextmanager
    def hook_context(self) -> Iterator[None]:
        self._in_hook = True
        try:
            with FullSizeNoise(self.comm.device):
                yield
        finally:
            self._in_hook = False

    def track_gradients(self, parameters: list[Tensor]) -> Gradients:
        known = set(self.module.parameters())
        if any(parameter not in known and parameter.ndim for parameter in parameters):
            raise ConfigurationError(
                "An optimizer holds a parameter that is not the Module's, or that was taken from it before it was "
                "sharded. Build optimizers in configure_optimizers, from self.parameters()."
            )
        return MeshGradients(parameters, self.layout)

    def train(self, update: Update, steps: TrainingSteps) -> Outcome:
        outcome = super().train(update, steps)
        self.layout.rest()
        self.writes.count_shard_writes()
        return outcome

    def rejoin(self) -> None:
        if self.units is None:
            super().rejoin()
        else:
            self.lockstep.finish_round()
            self.units.rest()

    def settle(self) -> None:
        whole = {
            n: p
            for n, p in self.module.named_parameters()
            if p.is_floating_point() and not (p.is_meta or is_distributed(p))
        }
        staged = {name: whole.pop(name) for name, p in list(whole.items()) if p in self.layout.stage_of}
        replicas.repair_drift(staged, self.grid.data)
        # Only the last stage runs all of a step.
        replicas.repair_drift(whole, self.comm, source=self.grid.shape.first_of_last_stage)
        self.writes.warn_of_uneven_writes()
        replicas.share_buffers(self.module.named_buffers(), self.grid.data)

    def share_among_stages(self) -> None:
        """Give every pipeline stage the buffers of the others."""

    def full_state_dict(self) -> dict[str, Any]:
        return whole_state_dict(self.module, self.comm)

    def close(self) -> None:
        self.lockstep.servers.clear()
        self.layout.rest()
        while self._handles:
            self._handles.pop().remove()
        self.writes.close()
        self.lockstep.writes = None
        super().close()


def _step_mixed(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Fused and foreach optimizers put sharded and whole parameters in one call.
    with implicit_replication():
        return step(*args, **kwargs)
