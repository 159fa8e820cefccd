"""Engines that run the user's module with torch's autograd and optimizers."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._compat.dtensor import local
from abreast.config import Settings
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.distributed.store import ensure_job_store
from abreast.engine.base import Engine, Status, StepResult, Steps, TrainingSteps
from abreast.engine.exact.kernels import ExactKernels, needs_exact_kernels, step_exactly
from abreast.engine.exact.model import (
    StateWatch,
    keep_instance_statistics,
    make_weights_contiguous,
    refuse_inexact_layers,
)
from abreast.engine.fused_optimizers import FusedOptimizers
from abreast.engine.manual import ManualUpdates
from abreast.engine.padding import BufferSnapshot, buffers_kept, running_statistics
from abreast.engine.precision import Precision
from abreast.engine.prefetch import DevicePrefetcher
from abreast.engine.reduce.base import Gradients
from abreast.engine.running_statistics import StatisticsReplay, layers_with_statistics
from abreast.engine.spec import spec_of
from abreast.engine.state import TorchState
from abreast.engine.updates import AutomaticUpdates, Updates
from abreast.errors import ConfigurationError, inexact
from abreast.parallel.blocks import sparse_weights
from abreast.parallel.gather_discovery import Gathers
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.sync_batchnorm import SyncedBatchNorm
from abreast.parallel.transforms import checkpoint_blocks, compile_blocks, compiler_for, refuse_cuda_graphs
from abreast.utils.nested import moved
from abreast.utils.optimizers import Optimization, count_parameters, parameters_of, wrap_step
from abreast.utils.patching import Patches
from abreast.utils.spans import span

_NOTHING = nullcontext()
_RUN_BEHIND_THE_HOST = ("cuda",)


class TorchEngine(Engine):
    """A subclass says where the weights live and how their gradients are summed."""

    state: TorchState
    # Whether the ranks run a round's micro-batches at the same time, and so can exchange values in a step.
    runs_side_by_side = True
    # Whether running the model needs the other ranks even in a hook or in evaluation, as it does with sharded weights.
    always_negotiates = False
    # True while the user's code may look at the gradients, between the reduction and the optimizer step.
    shows_gradients = False

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        settings: Settings,
        *,
        sync_batchnorm: bool,
        strict: bool,
        negotiator: CollectiveNegotiator | None = None,
    ) -> None:
        self.module = self.wrapped = module
        self.comm = comm
        self.settings = settings
        self.strict = strict
        self.is_exact = settings.exact
        spec = spec_of(module)
        self.is_manual = spec.manual_optimization
        self.device = comm.device
        self.precision = Precision(settings.precision, comm.device)
        self.negotiator = negotiator or CollectiveNegotiator(comm, learns=not self.is_exact)
        # The ranks that hold the same layers as this one, and run other micro-batches through them.
        self.peers = self.negotiator.peers
        self.patches = Patches()
        self.gradients = Gradients([])
        self.state = TorchState(self)
        # What the micro-batches' weights are divided by before backward, once the ranks have agreed on it.
        self.loss_normalizer: float | None = None
        self._sync_batchnorm = sync_batchnorm
        self._norms: SyncedBatchNorm | None = None
        self._updates: Updates | None = None
        self._optimized_count = 0
        self._statistics = BufferSnapshot([])
        self._replay: StatisticsReplay | None = None
        self._with_exact_kernels: set[Optimizer] = set()
        self._state_watch: StateWatch | None = None
        self.fusion = FusedOptimizers(steps_shards=self.is_exact)
        self._compiler = spec.compiler or (compiler_for(settings.compile) if settings.compile else None)
        self._prefetcher: DevicePrefetcher | None = None
        # Whether the device drops non-finite updates by itself, so that the host need not wait to see the norm.
        self.judges_on_device = False
        can_gather = self.peers.topology.world_size > 1 and self.runs_side_by_side and not self.is_exact
        if can_gather:
            ensure_job_store(comm)
        self.gathers = Gathers(self.peers, self.negotiator, spec.gathers_across_ranks if can_gather else False)

    @abstractmethod
    def track_gradients(self, parameters: list[Tensor]) -> Gradients: ...

    @property
    def may_overlap(self) -> bool:
        """Synchronised BatchNorm and gathers have collectives in backward, whose order buckets would upset."""
        return not (self._norms and self._norms.layers) and not self.gathers.is_in_use

    def prepare_batch(self, batch: Any) -> Any:
        if self.device.type == "cuda":
            self._prefetcher = self._prefetcher or DevicePrefetcher(self.device)
            batch = self._prefetcher(batch)
        return moved(batch, self.device, self.precision.dtype)

    @span("step")
    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        if self._replay is not None:
            self._replay.next_pass()
        with self.precision.forward_context():
            return step(batch, index)

    def transform(self) -> None:
        """Apply activation checkpointing and compilation. A subclass calls this once the weights are in place."""
        if self.is_exact:
            refuse_inexact_layers(self.module)
            make_weights_contiguous(self.module)
            keep_instance_statistics(self.module, self.patches)
        if self._compiler is not None:
            compile_blocks(self.module, self.patches, self._compiler)
        # Outside the compiled code, which cannot trace the context of the second pass.
        if self.settings.activation_checkpointing:
            checkpoint_blocks(self.module, self.patches, self._repeated_pass)

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        if self._compiler is not None and self.device.type == "cuda":
            refuse_cuda_graphs(self._compiler)
        if self.is_manual:
            # Now, to come inside the wrapper that synchronises the ranks.
            self._use_exact_kernels(optimization.optimizers)
            self._updates = ManualUpdates(self, optimization.optimizers, micro_batches_per_update)
        else:
            self._updates = AutomaticUpdates(self, optimization.optimizers)
        self._optimized_count = 0
        if self._norms is None:
            self._watch_layers()

    def _watch_layers(self) -> None:
        self._norms = SyncedBatchNorm(
            self.module, self.peers, self.negotiator, self.patches, everywhere=self._sync_batchnorm
        )
        self._statistics = BufferSnapshot(running_statistics(self.module))
        self._state_watch = StateWatch(self.module, watches_weights=not self.is_manual) if self.is_exact else None
        layers = [layer for layer in layers_with_statistics(self.module) if layer not in self._norms.layers]
        # A slice of a micro-batch has other statistics than the micro-batch, whatever their order.
        if layers and (self.is_exact or self.comm.topology.data_size > 1):
            self._replay = StatisticsReplay(layers, self.peers, self.patches, ordered=self.is_exact)

    @span("step")
    def train(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        assert self._updates is not None
        self._before_passes(update)
        self._statistics.retake()
        return self._after_step(self._updates.run(update, steps))

    @span("step")
    def forward_backward(self, update: GlobalBatch, steps: TrainingSteps, *, accumulate: bool) -> StepResult:
        assert isinstance(self._updates, AutomaticUpdates)
        self._before_passes(update)
        if not accumulate:
            self._statistics.retake()
        return self._updates.forward_backward(update, steps, accumulate=accumulate)

    @span("step")
    def optimizer_step(
        self, optimizers: Sequence[Optimizer], steps: TrainingSteps, loss: Tensor | float, max_norm: float | None
    ) -> StepResult:
        assert isinstance(self._updates, AutomaticUpdates)
        return self._after_step(self._updates.optimizer_step(optimizers, steps, loss, max_norm))

    @span("step")
    def forward(self, update: GlobalBatch, steps: Steps) -> None:
        with self.negotiator.update(("forward", len(update.slots))):
            for micro in update.slots:
                if micro is not None:
                    with self.training_pass(micro):
                        steps.run(micro)
                self.finish_round()
                self._after_forward()

    def _after_forward(self) -> None:
        """A round's forward passes have ended, and will have no backward pass."""

    def restore_statistics(self) -> None:
        self._statistics.restore()

    def _before_passes(self, update: GlobalBatch) -> None:
        assert self._updates is not None
        optimizers = self._updates.optimizers
        # A callback may add a parameter group at any time.
        count = count_parameters(optimizers)
        if count != self._optimized_count:
            self.gradients.close()
            self.gradients, self._optimized_count = self.track_gradients(parameters_of(*optimizers)), count
            if self.is_exact and not self.gradients.is_ordered:
                raise inexact(type(self).__name__, "it sums in an order of its own", "Use 'ddp' or 'fsdp'")
            self._use_exact_kernels(filter(needs_exact_kernels, optimizers))
            for optimizer in optimizers:
                self.fusion.apply(optimizer, to_judge=self._would_judge_on_device and not sparse_weights(self.module))
            self.precision.loss_scale.fetch()
            self.judges_on_device = self._can_judge_on_device(optimizers)
        if self._replay is not None:
            self._replay.start(len(update.slots))
        if self._state_watch is not None:
            self._state_watch.before_passes()

    def _use_exact_kernels(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers if self.is_exact else ():
            if optimizer not in self._with_exact_kernels:
                self._with_exact_kernels.add(optimizer)
                wrap_step(optimizer, self.patches, step_exactly)

    def after_reduction(self) -> None:
        """Every rank calls this when all of an update's passes have run, and their gradients are summed."""
        self.gathers.after_reduction()
        if self._state_watch is not None:
            self._state_watch.after_passes()
        if self._replay is not None:
            self._replay.finish()

    def _after_step(self, result: StepResult) -> StepResult:
        if result.status is Status.NON_FINITE:
            self._statistics.restore()
        elif result.dropped is not None:
            self._statistics.restore_if(result.dropped)
        return result

    def training_pass(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        """The context of one micro-batch's forward and backward passes."""
        return self._watched_pass(micro) if micro.is_padding or not self.may_overlap else _NOTHING

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        if self._updates is None:
            raise ConfigurationError("manual_backward can only be called during fit.")
        self._updates.manual_backward(loss, **options)

    @span("step")
    def evaluate(self, update: GlobalBatch, steps: Steps) -> None:
        if self._state_watch is not None:
            self._state_watch.before_passes()
        with self.negotiator.update("evaluate") if self.always_negotiates else _NOTHING:
            for micro in update.micro_batches:
                steps.run(micro)
            if self._state_watch is not None:
                self._state_watch.after_passes()
            self.rejoin()

    def hook_context(self) -> AbstractContextManager[Any]:
        return ExactKernels() if self.is_exact else _NOTHING

    def all_gather(self, rows: Tensor) -> Tensor:
        if self.is_exact:
            raise inexact(
                "all_gather",
                "it joins the micro-batches that run side by side, and those depend on the number of ranks",
                "Use across_batch",
            )
        if self.peers.topology.world_size == 1:
            return rows
        if self.gathers.is_allowed:
            is_padding = self._norms is not None and self._norms.active and self._norms.is_padding
            return self.gathers.gather(rows, is_negotiated_round=self._is_negotiated_round(), is_padding=is_padding)
        if not self.runs_side_by_side:
            raise ConfigurationError("Pipelines do not run their micro-batches side by side, so cannot all_gather.")
        raise ConfigurationError(
            f"all_gather needs the ranks with no micro-batch too, and {type(self.module).__name__} has declared that "
            "it never does. Set gathers_across_ranks = True on that class, or leave it unset."
        )

    def rejoin(self) -> None:
        negotiates = bool(self.negotiator.servers) and (self.always_negotiates or self.gathers.is_on)
        self.gathers.end_round(is_negotiated_round=negotiates)
        if negotiates:
            self.negotiator.finish_round(self.call_id)

    def finish_round(self) -> None:
        """Every rank calls this after each round of training passes, with or without a micro-batch."""
        self.gathers.end_round(is_negotiated_round=bool(self.negotiator.servers))
        self.negotiator.finish_round()

    def _is_negotiated_round(self) -> bool:
        """Whether the round that this rank is in will end with a negotiation even if no rank gathers."""
        in_training_pass = (self._norms is not None and self._norms.active) or (
            self._updates is not None and self._updates.is_in_manual_step
        )
        return bool(self.negotiator.servers) and (self.always_negotiates or in_training_pass)

    def close(self) -> None:
        self.gathers.close()
        self.gradients.close()
        self.patches.close()
        self.fusion.close()
        self._with_exact_kernels.clear()
        self._updates = self._norms = self._replay = self._state_watch = None
        self.gradients = Gradients([])
        self.negotiator.servers.clear()

    @property
    def _would_judge_on_device(self) -> bool:
        return (
            self.device.type in _RUN_BEHIND_THE_HOST
            and not self.is_manual
            and not self.judges_before_stepping
            and self.gradients.has_norm_on_device
        )

    def _can_judge_on_device(self, optimizers: list[Optimizer]) -> bool:
        """Whether all ranks can skip a non-finite step on the device, which takes a fused optimizer. A collective."""
        if not self._would_judge_on_device:
            return False
        devices = {local(parameter).device for parameter in parameters_of(*optimizers) if not parameter.is_meta}
        can = all(map(self.fusion.is_fused, optimizers)) and devices <= {self.device}
        return bool(self.comm.reduce_values([can], "min")[0])

    @contextmanager
    def _watched_pass(self, micro: MicroBatch) -> Iterator[None]:
        norms = self._norms
        assert norms is not None
        norms.active, norms.is_padding = True, micro.is_padding
        try:
            with buffers_kept(self.module, exempt=norms.layers) if micro.is_padding else _NOTHING:
                yield
        finally:
            norms.active = False

    @contextmanager
    def _repeated_pass(self, block: nn.Module) -> Iterator[None]:
        """The context in which activation checkpointing runs a block again."""
        assert self._norms is not None
        self._norms.repeating = True
        try:
            with buffers_kept(block, exempt=()), _NOTHING if self._replay is None else self._replay.calls_uncounted():
                yield
        finally:
            self._norms.repeating = False
