"""The engine for pipeline parallelism."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.modules import buffer_table, non_persistent_buffers
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.engine.base import Steps, TrainingSteps
from abreast.engine.mesh import MeshEngine
from abreast.engine.padding import buffers_kept
from abreast.engine.reduce.base import Factor
from abreast.engine.spec import spec_of
from abreast.engine.torch_engine import TorchEngine
from abreast.engine.updates import AutomaticUpdates
from abreast.errors import ConfigurationError, inform
from abreast.parallel import replicas
from abreast.parallel.pipeline.absent import AbsentWeight
from abreast.parallel.pipeline.passes import PipelinePasses
from abreast.parallel.pipeline.schedules import Action, stages_per_rank
from abreast.parallel.pipeline.stage import StageRunner
from abreast.utils.optimizers import Optimization
from abreast.utils.randomness import RandomState
from abreast.utils.spans import span


@span("purpose", "the pipeline")
class _PipelineUpdates(AutomaticUpdates):
    engine: "PipelineEngine"

    def _run_passes(self, update: GlobalBatch, steps: TrainingSteps, factor: Factor) -> list[tuple[MicroBatch, Tensor]]:
        engine, losses = self.engine, list[tuple[MicroBatch, Tensor]]()

        def step(action: Action) -> Tensor | None:
            micro = update.micro_batches[action.micro_batch]
            loss = engine.run_stage(action.stage, micro, steps)
            if loss is None or not micro.weight > 0 or action.stage < engine.runner.last_stage:
                return None
            losses.append((micro, loss.detach().reshape(())))
            return loss * (micro.weight * factor)

        if engine.units is not None:
            engine.units.gather_all()
        with engine.precision.default_dtype():
            PipelinePasses(engine.mesh, engine.runner, engine.schedule, step).run(
                len(update.micro_batches), trains=True
            )
        if engine.units is not None:
            engine.units.scatter_all()
            if engine.mesh.data.reduce_values([engine.writes.are_pending()])[0]:
                engine.writes.share()
        return losses


@span("purpose", "the pipeline")
class PipelineEngine(MeshEngine):
    """Under FSDP a stage's weights stay gathered for the entire update, since its micro-batches overlap."""

    runs_side_by_side = can_end_passes_early = False

    def __init__(self, *args: Any, schedule: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.schedule = schedule
        self.negotiator.writes = None
        self._chain_layers = [
            layer for name in self.layout.chain for layer in self.module.get_submodule(name).modules()
        ]
        self._running: MicroBatch | None = None
        self._random_states: dict[int, RandomState] = {}
        # Watching a pass would compile it a second time.
        watches = self._compiler is None
        self.runner = StageRunner(
            self.module, self.layout.chain, self.mesh.stage, self.device, self.patches, watches=watches
        )

    def prepare_batch(self, batch: Any) -> Any:
        # Every stage runs a batch's start hook, and the step up to its own layers.
        AbsentWeight.writes_reach_owner = True
        return super().prepare_batch(batch)

    @contextmanager
    def hook_context(self) -> Iterator[None]:
        before, AbsentWeight.writes_reach_owner = AbsentWeight.writes_reach_owner, True
        with super().hook_context():
            yield
        AbsentWeight.writes_reach_owner = before

    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        if self._running is not None:
            # Only this rank's first pass over the batch has run its start hook, which may draw random numbers.
            self._random_states.setdefault(id(self._running), RandomState(self.device)).restore(self.device)
        return TorchEngine.call_step(self, step, batch, index)

    def run_stage(self, stage: int, micro: MicroBatch, steps: Steps) -> Tensor | None:
        """A rank with several stages begins the step once for each. Only the last time leaves a trace."""
        if stages_per_rank(self.schedule) == 1:
            return steps.run(micro)
        self._running, micro.runs_again = micro, stage + self.mesh.shape.pipeline <= self.runner.last_stage
        try:
            with buffers_kept(self.module, exempt=self._chain_layers) if micro.runs_again else nullcontext():
                return steps.run(micro)
        finally:
            self._running = None
            if not micro.runs_again:
                self._random_states.pop(id(micro), None)
                micro.started = None

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        super().start_training(optimization, micro_batches_per_update)
        if self._replay is not None and stages_per_rank(self.schedule) > 1:
            raise ConfigurationError(
                "Over several data ranks, an interleaved pipeline cannot keep BatchNorm's running statistics as one "
                "process does. Use schedule='1f1b'."
            )
        if self.schedule == "zero_bubble" and self.settings.activation_checkpointing:
            raise ConfigurationError(
                "With activation checkpointing, zero_bubble would run a block again for each of its weights. Use "
                "schedule='interleaved'."
            )
        self._updates = _PipelineUpdates(self, optimization.optimizers)
        stages, wanted = self.mesh.shape.pipeline, self.mesh.shape.pipeline * self.mesh.shape.data
        if micro_batches_per_update < wanted:
            inform(
                f"With {micro_batches_per_update} micro-batch(es) in a step, the {stages} stages mostly wait for "
                f"each other. Make the loader's batches smaller, so that a step has at least {wanted}."
            )

    @span("step")
    def evaluate(self, update: GlobalBatch, steps: Steps) -> None:
        if self.units is not None:
            self.units.gather_all()
        micro_batches = update.micro_batches

        def step(action: Action) -> None:
            self.run_stage(action.stage, micro_batches[action.micro_batch], steps)

        PipelinePasses(self.mesh, self.runner, self.schedule, step).run(len(micro_batches), trains=False)
        self.layout.rest()

    def settle(self) -> None:
        super().settle()
        self.share_among_stages()

    def share_among_stages(self) -> None:
        layers = {
            layer: stage
            for name, stage in self.layout.chain.items()
            for layer in self.module.get_submodule(name).modules()
        }
        last = self.mesh.shape.pipeline - 1
        for stage in range(last + 1):
            # Only the last stage runs all the layers outside the chain.
            own = [(path, layer) for path, layer in self.module.named_modules() if layers.get(layer, last) == stage]
            self._take_buffer_shapes([(path, layer) for path, layer in own if layer in layers], stage)
            buffers = [named for path, layer in own for named in layer.named_buffers(path, recurse=False)]
            replicas.share_buffers(buffers, self.mesh.stages, stage)

    def _take_buffer_shapes(self, layers: list[tuple[str, nn.Module]], stage: int) -> None:
        """Copy buffer shapes from `stage`, the only one that runs these layers.

        A buffer may get its shape from a batch.
        """
        own = {path: {n: (b.shape, b.dtype) for n, b in layer.named_buffers(recurse=False)} for path, layer in layers}
        kinds = self.mesh.stages.broadcast_object(own, stage)
        for path, layer in layers:
            for name, (shape, dtype) in kinds[path].items():
                if own[path].get(name) != (shape, dtype) and name not in non_persistent_buffers(layer):
                    buffer_table(layer)[name] = torch.zeros(shape, dtype=dtype, device=self.device)

    def close(self) -> None:
        AbsentWeight.writes_reach_owner = True
        self.runner.close()
        super().close()


def refuse_unsupported(module: nn.Module, *, sync_batchnorm: bool) -> None:
    if spec_of(module).manual_optimization:
        raise ConfigurationError(
            "A pipeline's schedule decides when backward runs, so it cannot do manual optimization. Use 'fsdp'."
        )
    if sync_batchnorm or any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise ConfigurationError(
            "Pipelines do not run their micro-batches side by side, so they cannot synchronise BatchNorm. "
            "Use plain BatchNorm without sync_batchnorm, or use 'fsdp'."
        )
