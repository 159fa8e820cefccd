"""Taking updates: the engine's work, and the counting and agreeing that go with it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from abreast.data.batch import GlobalBatch
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine, StepResult
from abreast.errors import TrainingError
from abreast.session.across_batch.passes import AcrossBatch
from abreast.session.checkpointing.manager import CheckpointManager
from abreast.session.output.observer import Observers
from abreast.session.state import RunState
from abreast.session.steps import Step, TrainingRunner
from abreast.session.timing import Timing
from abreast.session.training_metrics import TrainingMetrics
from abreast.utils.spans import span


class StepSignals(NamedTuple):
    """What the ranks must agree on at a step boundary. They are summed with the gradients, so they cost no message."""

    should_stop: float
    terminated: float
    interrupted: float
    # One bit for each checkpoint policy whose interval has passed on rank 0's clock.
    checkpoints_due: float
    write_failed: float
    # The two sums show whether all ranks have the same checksum.
    call_checksum: float
    call_checksum_squared: float


@span("purpose", "the end of a step")
class Stepper:
    """Its methods are collectives."""

    def __init__(
        self,
        engine: Engine,
        comm: Communicator,
        state: RunState,
        runner: TrainingRunner,
        metrics: TrainingMetrics,
        checkpoints: CheckpointManager,
        observers: Observers,
        across_batch: AcrossBatch,
    ) -> None:
        self.across_batch = across_batch
        self._engine, self._comm, self._state, self._runner = engine, comm, state, runner
        self._metrics, self._checkpoints, self._observers = metrics, checkpoints, observers
        self.timing = Timing(comm, observers)
        # A small number that stands for the Session calls that this rank has made.
        self.call_checksum = 0
        runner.signals = self._own_signals

    def train_step(self, batch: GlobalBatch, step: Step) -> None:
        """A whole update: all passes, the reduction, clipping, and a step of every optimizer."""
        runner, logged_before = self._runner, len(self._metrics.step_buffer.entries)
        self._start_passes(batch, step, ())
        result = self.across_batch.train(batch)
        self._metrics.guard.record(result, batch.step, self._state.epoch, logged_before)
        self.count_step(result.loss)
        step.on_stepped()
        if step.has_end_hook:
            runner.finish()
            self._engine.rejoin()
        runner.end_passes()
        self._take_signals(result.votes)

    def forward_backward(self, batch: GlobalBatch, step: Step, *, repeat: int, accumulate: bool) -> StepResult:
        """The passes and the reduction. `repeat` counts the earlier ones over this batch, to give each other noise."""
        self._start_passes(batch, step, (repeat,) if repeat else ())
        result = self.across_batch.forward_backward(batch, accumulate=accumulate)
        self._runner.finish()
        self._runner.end_passes()
        self._take_signals(result.votes)
        return result

    def optimizer_step(
        self, optimizers: Sequence[Optimizer], loss: Tensor | float, max_norm: float | None
    ) -> StepResult:
        return self._engine.optimizer_step(optimizers, self._runner, loss, max_norm)

    def count_step(self, loss: Tensor | float | None) -> None:
        self._state.global_step += 1
        self._state.loss = loss
        self.timing.end_step()
        for observer in self._observers:
            observer.advanced(loss)

    def sync_signals(self) -> None:
        """Agree on stopping now, in a message of its own, after code that may have asked for it on some ranks."""
        self._take_signals(self._comm.reduce_values(self._own_signals()))

    def close(self) -> None:
        self._runner.close()
        self.across_batch.close()

    def _start_passes(self, batch: GlobalBatch, step: Step, repeat: tuple[int, ...]) -> None:
        runner = self._runner
        batch.step = self._state.global_step
        runner.epoch, runner.repeat, runner.reads_gradients = self._state.epoch, repeat, step.reads_gradients
        runner.start(batch, step)
        runner.mark_in_step(True)

    def _own_signals(self) -> list[float]:
        state, checkpoints, checksum = self._state, self._checkpoints, self.call_checksum
        return list(
            StepSignals(
                should_stop=state.should_stop,
                terminated="termination" in state.signals,
                interrupted="interrupt" in state.signals,
                checkpoints_due=checkpoints.policies_due_by_time(),
                write_failed=checkpoints.has_failed_here,
                call_checksum=checksum,
                call_checksum_squared=checksum * checksum,
            )
        )

    def _take_signals(self, sums: list[float]) -> None:
        if not any(sums):
            return
        state, signals = self._state, StepSignals(*sums)
        if signals.call_checksum**2 != signals.call_checksum_squared * self._comm.topology.world_size:
            raise TrainingError(
                f"The ranks have made different calls by step {state.global_step}: some have called forward_backward "
                "or optimizer_step, or taken a batch, and others have not. All ranks must make the same calls, so "
                "branch on run.step or result.loss, and not on the rank."
            )
        self._checkpoints.take_signals(int(signals.checkpoints_due), write_failed=signals.write_failed > 0)
        if state.agreed_signal is None and (signals.terminated or signals.interrupted):
            state.agreed_signal = "termination" if signals.terminated else "interrupt"
        if signals.should_stop or state.agreed_signal is not None:
            state.is_stopping = state.should_stop = True
