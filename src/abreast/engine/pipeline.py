"""Pipeline parallelism: torch's GPipe and 1F1B schedules, driving stages that take any shapes."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.optim import Optimizer

from abreast._compat.modules import buffer_table, non_persistent_buffers
from abreast._compat.pipelining import run_schedule
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.engine.base import Status, StepResult, Steps, TrainingSteps
from abreast.engine.mesh import MeshEngine
from abreast.engine.reduce.base import Factor
from abreast.engine.spec import spec_of
from abreast.engine.torch_engine import TorchEngine
from abreast.engine.updates import AutomaticUpdates
from abreast.errors import ConfigurationError, TrainingError, inform
from abreast.parallel import replicas
from abreast.parallel.clipping import refuse_clip_grad_norm
from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.pipeline.absent import AbsentWeight
from abreast.parallel.pipeline.stage import Pass, StageMetadata, StageRunner
from abreast.utils.optimizers import Optimization
from abreast.utils.randomness import RandomState
from abreast.utils.spans import span

# Notes travel on the host, apart from the tensors, which have tag 0.
_NOTE_TAG = 1


@span("purpose", "the pipeline")
class _Stage:
    """What torch's schedules ask of a stage. Its own `PipelineStage` fixes all shapes at the first micro-batch."""

    def __init__(
        self, mesh: ParallelMesh, runner: StageRunner, micro_batches: list[MicroBatch], steps: Steps, factor: Factor
    ) -> None:
        self.stage_index, self.num_stages = mesh.stage, mesh.shape.pipeline
        self.is_first, self.is_last = self.stage_index == 0, self.stage_index == self.num_stages - 1
        self._device = mesh.world.device
        self._host, self._group = mesh.group("cpu", "pipeline"), mesh.group(self._device.type, "pipeline")
        self._runner, self._micro_batches, self._steps, self._factor = runner, micro_batches, steps, factor
        self._passes = {chunk: Pass() for chunk in range(len(micro_batches))}
        self._scaled_losses: dict[int, Tensor] = {}
        self._output_gradients: dict[int, list[Tensor]] = {}
        self._notes_in_flight: list[Any] = []
        self.losses: list[tuple[MicroBatch, Tensor]] = []

    def get_fwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        this = self._passes[chunk]
        metadata: StageMetadata | None = None if self.is_first else self._receive_note(-1)
        if metadata is not None:
            this.received = metadata
            this.inputs = [torch.empty(s.shape, dtype=s.dtype, device=self._device) for s in metadata.specs]
        return self._ops(dist.irecv, this.inputs, -1)

    def forward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        this, micro = self._passes[chunk], self._micro_batches[chunk]
        for tensor, spec in zip(this.inputs, this.received.specs if this.received else [], strict=True):
            tensor.requires_grad_(spec.requires_grad)
        loss = self._runner.forward(this, partial(self._steps.run, micro))
        if self.is_last and loss is not None and micro.weight > 0:
            self.losses.append((micro, loss.detach().reshape(())))
            self._scaled_losses[chunk] = loss * (micro.weight * self._factor)

    def get_fwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        this = self._passes[chunk]
        self._send_note(this.to_send, 1)
        return self._ops(dist.isend, [tensor.detach().contiguous() for tensor in this.outputs], 1)

    def get_bwd_recv_ops(self, chunk: int) -> list[dist.P2POp]:
        wanting = [tensor for tensor in self._passes[chunk].outputs if tensor.requires_grad]
        self._output_gradients[chunk] = [torch.empty(t.shape, dtype=t.dtype, device=self._device) for t in wanting]
        return self._ops(dist.irecv, self._output_gradients[chunk], 1)

    def backward_one_chunk(self, chunk: int, *_: Any, **__: Any) -> None:
        this, gradients = self._passes[chunk], self._output_gradients.pop(chunk)
        pairs: list[tuple[Tensor, Tensor | None]] = []
        if not self.is_last:
            # Zeros in place of a missing gradient would make unused parameters look used.
            wanting = [tensor for tensor in this.outputs if tensor.requires_grad]
            pairs = [(t, g) for t, g, real in zip(wanting, gradients, self._receive_note(1), strict=True) if real]
        elif (loss := self._scaled_losses.pop(chunk, None)) is not None and loss.requires_grad:
            pairs = [(loss, None)]
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            self._runner.backward(this, partial(torch.autograd.backward, roots, seeds))

    def get_bwd_send_ops(self, chunk: int) -> list[dist.P2POp]:
        wanting = [tensor for tensor in self._passes.pop(chunk).inputs if tensor.requires_grad]
        if self.is_first:
            return []
        self._send_note([tensor.grad is not None for tensor in wanting], -1)
        gradients = [torch.zeros_like(t) if t.grad is None else t.grad.contiguous() for t in wanting]
        return self._ops(dist.isend, gradients, -1)

    def perform_reduce_grad(self, *_: Any, **__: Any) -> None:
        """The engine sums and scales the gradients."""

    scale_grads = perform_reduce_grad

    def run_forward_only(self) -> None:
        for chunk in range(len(self._micro_batches)):
            _exchange(self.get_fwd_recv_ops(chunk))
            self.forward_one_chunk(chunk)
            _exchange(self.get_fwd_send_ops(chunk))
        self.wait_for_notes()

    @span("collective")
    def wait_for_notes(self) -> None:
        while self._notes_in_flight:
            self._notes_in_flight.pop().wait()

    def _ops(self, op: Callable[..., Any], tensors: list[Tensor], direction: int) -> list[dist.P2POp]:
        return [
            dist.P2POp(op, t, group=self._group, group_peer=self.stage_index + direction) for t in tensors if t.numel()
        ]

    def _send_note(self, note: object, direction: int) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(note)), dtype=torch.uint8)
        for part in torch.tensor([len(content)]), content:
            self._notes_in_flight.append(self._host.send([part], self.stage_index + direction, _NOTE_TAG))

    @span("collective")
    def _receive_note(self, direction: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64)
        self._host.recv([length], self.stage_index + direction, _NOTE_TAG).wait()
        content = torch.empty(int(length), dtype=torch.uint8)
        self._host.recv([content], self.stage_index + direction, _NOTE_TAG).wait()
        return pickle.loads(content.numpy().tobytes())


@span("collective")
def _exchange(ops: list[dist.P2POp]) -> None:
    # One by one, as torch's schedules send what goes in one direction.
    for work in [op.op(op.tensor, op.peer, op.group) for op in ops]:
        work.wait()


@span("purpose", "the pipeline")
class _PipelineUpdates(AutomaticUpdates):
    engine: "PipelineEngine"

    def _run_passes(self, update: GlobalBatch, steps: TrainingSteps, factor: Factor) -> list[tuple[MicroBatch, Tensor]]:
        engine, count = self.engine, len(update.micro_batches)
        stage = _Stage(engine.mesh, engine.runner, update.micro_batches, steps, factor)
        if engine.units is not None:
            engine.units.gather_all()
        if count:
            # With fewer micro-batches than stages, 1F1B never gets past filling the pipeline, and is GPipe.
            kind = Schedule1F1B if engine.schedule == "1f1b" and count >= stage.num_stages else ScheduleGPipe
            with engine.precision.default_dtype():
                run_schedule(kind, stage, count)
            stage.wait_for_notes()
        if engine.units is not None:
            engine.units.scatter_all()
            if engine.mesh.data.reduce_values([engine.writes.are_pending()])[0]:
                engine.writes.share()
        return stage.losses

    def _show_gradients(self, optimizers: Sequence[Optimizer], steps: TrainingSteps, factor: Factor) -> Factor:
        self.engine.shows_gradients = True
        try:
            return super()._show_gradients(optimizers, steps, factor)
        finally:
            self.engine.shows_gradients = False


@span("purpose", "the pipeline")
class PipelineEngine(MeshEngine):
    """Under FSDP a stage's weights stay gathered for the entire update, since its micro-batches overlap."""

    runs_side_by_side = can_end_passes_early = False
    # True while the user's code may look at the gradients, between the reduction and the optimizer step.
    shows_gradients = False

    def __init__(self, *args: Any, schedule: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.schedule = schedule
        self.negotiator.writes = None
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
        random_state = RandomState(self.device) if self.shows_gradients else None
        with super().hook_context():
            yield
        AbsentWeight.writes_reach_owner = before
        if random_state is not None and random_state.has_been_drawn_from(self.device):
            raise TrainingError(
                "on_before_optimizer_step draws random numbers, as gradient noise does, or your loop does before "
                "optimizer_step. Each pipeline stage has only its own gradients, so they would not get the numbers "
                "that they get in one process. Use 'fsdp'."
            )

    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        return TorchEngine.call_step(self, step, batch, index)

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        refuse_clip_grad_norm(self.patches, self.module.parameters, "each pipeline stage has only its own gradients")
        super().start_training(optimization, micro_batches_per_update)
        self._updates = _PipelineUpdates(self, optimization.optimizers)
        stages, wanted = self.mesh.shape.pipeline, self.mesh.shape.pipeline * self.mesh.shape.data
        if micro_batches_per_update < wanted:
            inform(
                f"With {micro_batches_per_update} micro-batch(es) in a step, the {stages} stages mostly wait for "
                f"each other. Make the loader's batches smaller, so that a step has at least {wanted}."
            )

    def forward_backward(self, update: GlobalBatch, steps: TrainingSteps, *, accumulate: bool) -> StepResult:
        result = super().forward_backward(update, steps, accumulate=accumulate)
        self.shows_gradients = result.status is not Status.EMPTY
        return result

    @span("step")
    def evaluate(self, update: GlobalBatch, steps: Steps) -> None:
        if self.units is not None:
            self.units.gather_all()
        _Stage(self.mesh, self.runner, update.micro_batches, steps, 0.0).run_forward_only()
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
