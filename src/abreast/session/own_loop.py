"""What a Session does around a hand-written loop, which the Trainer's loop would do for itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from abreast.data.batch import GlobalBatch
from abreast.errors import ConfigurationError, TrainingError, warn
from abreast.loggers.base import Span
from abreast.parallel.negotiator import CallMismatchError
from abreast.session.call_order import CallOrder, different_calls
from abreast.session.core import SessionCore
from abreast.session.own_updates import OwnUpdates
from abreast.session.tracked import Tracked
from abreast.utils.heartbeat import heartbeat
from abreast.utils.optimizers import Optimization, Schedule
from abreast.utils.randomness import RandomState

NEXT_BATCH, CLOSING = "the next batch", "the end of the `with` block"
_EVERY_STEP = (NEXT_BATCH, "forward_backward", "optimizer_step")
_CALLS = (
    *_EVERY_STEP,
    *("setup_model", "setup_loader", "resume", "evaluate", "predict", "save", "full_state_dict"),
    *("barrier", "broadcast", "one_rank_first", CLOSING),
)
# A loop that accumulates over this many batches has forgotten to step.
_MOST_BATCHES_IN_A_STEP = 10_000


class OwnLoop:
    """The user's code between the Session's calls is treated as a hook that all ranks run."""

    def __init__(self, session: SessionCore, tracked: Tracked) -> None:
        self._session, self._tracked = session, tracked
        self._order = CallOrder(session.comm)
        self.updates = OwnUpdates(session)
        self.current_call: str | None = None
        self._users_context: AbstractContextManager[Any] = nullcontext()
        self._seeds = session.seeds("loop")
        self._epoch: Iterator[GlobalBatch] | None = None
        # The latest batch, and whether the loop is still at it. A `break` leaves that True.
        self.batch: GlobalBatch | None = None
        self._is_at_batch = False
        self._batches_since_step = self._step_seen = 0
        # Of evaluations before the run had a folder.
        self._early_reports: list[tuple[Span, dict[str, float]]] = []

    @property
    def has_started(self) -> bool:
        return self._session.train_state is not None

    def is_in_users_code(self) -> bool:
        return self.current_call is None

    @contextmanager
    def call(self, name: str, detail: int = 0) -> Iterator[None]:
        """One of the calls that all ranks must make. `detail` stands for arguments that they must agree on."""
        if self.current_call is not None:
            raise ConfigurationError(
                f"{name} needs all ranks, and the function that {self.current_call} is given runs only on those with "
                "a micro-batch. Call it in the loop."
            )
        session, code = self._session, _CALLS.index(name) + 1
        self.current_call = name
        try:
            self._leave_users_code()
            if session.has_model:
                self._rejoin(name, code)
            if code <= len(_EVERY_STEP):
                self._order.note(name, code + detail)
            else:
                self._order.meet(name, session.state.global_step)
            yield
        finally:
            self.current_call = None
            heartbeat.beats += 1
            if session.has_model:
                session.metric_logger.weight = None
                self._users_context = session.engine.hook_context()
                self._users_context.__enter__()

    def reseed(self, purpose: str) -> None:
        """Loading and the passes leave each rank in another random state, and the loop must draw alike on all."""
        state, data = self._session.state, self._session.data
        passes = self.updates.passes_over_batch if purpose == "backward" else 0
        self._seeds.apply(purpose, state.epoch, data.steps_into_epoch, passes, device=self._session.comm.device)

    def note_random_state(self) -> None:
        """Outside the loop over batches: this is the state that a resumed script will start from."""
        if not self._is_at_batch:
            device = self._session.comm.device
            self._tracked.random_state = RandomState(device).state_dict(device)

    def share_checksum(self) -> None:
        self._session.stepper.call_checksum = self._order.checksum

    def start(self, optimization: Optimization) -> None:
        session = self._session
        optimization.schedules = [Schedule(each, interval="manual") for each in self._tracked.schedulers.values()]
        session.use_optimizers(optimization)
        session.handle_signals()
        session.start_training(self._tracked)
        self._seeds, self._step_seen = session.seeds("loop"), session.state.global_step
        for report in self._early_reports if not session.state.global_step else ():
            session.output.report(*report)
        self._early_reports = []

    def next_batch(self, step: int | None, epoch: int | None) -> GlobalBatch | None:
        """Do what is due between two steps. None once a limit is reached."""
        session, state = self._session, self._session.state
        if state.global_step % session.settings.log_every_n_steps == 0:
            self._report_steps(session.reduce_step_metrics())
        # With other ranks, a signal that came after the last reduction waits for the next.
        self._leave_if_signalled(ask=session.comm.topology.world_size == 1 and bool(state.signals or state.should_stop))
        while not (state.is_stopping or _reached(state.global_step, step) or _reached(state.epoch, epoch)):
            if not self._has_untrained_batch():
                self.batch = self._next_in_epoch(step, epoch)
            if self.batch is not None:
                self._is_at_batch = True
                self.updates.start_batch()
                self.reseed("batch")
                return self.batch
        self._leave_if_signalled(ask=True)
        if self._epoch is not None and session.data.is_at_end_of_epoch and not self._has_untrained_batch():
            self._end_epoch()
        self._report_steps(session.reduce_step_metrics())
        self.reseed("end")
        self.note_random_state()
        return None

    @property
    def was_left_early(self) -> bool:
        """Whether a loop over batches has been left by `break`, in the middle of an epoch."""
        is_trained = self._is_at_batch and self.updates.passes_over_batch > 0
        return is_trained and not self._session.data.is_at_end_of_epoch

    def batch_finished(self) -> None:
        self._is_at_batch = False

    def report(self, span: Span, metrics: dict[str, float]) -> None:
        self._session.report(span, metrics)
        if not self.has_started:
            self._early_reports.append((span, metrics))

    @contextmanager
    def saving(self) -> Iterator[None]:
        session = self._session
        if self.updates.are_pending:
            raise TrainingError("A checkpoint holds no gradients, so save after optimizer_step, and not before it.")
        groups = [group for optimizer in session.optimization.optimizers for group in optimizer.param_groups]
        if not self._tracked.schedulers and any("initial_lr" in group for group in groups):
            warn("An optimizer has a scheduler, which checkpoints will not hold. Call run.track(scheduler=scheduler).")
        with session.data.loader.without_latest_batch() if self._has_untrained_batch() else nullcontext():
            yield

    def finish(self) -> None:
        """The `with` block has ended with no error."""
        session = self._session
        with self.call(CLOSING):
            if self.has_started:
                self._report_steps(session.training_metrics.reduce_steps())
                session.checkpoints.wait()
                session.stepper.timing.share()
                session.engine.settle()
                session.show_summary()
            elif session.has_model:
                self.report("steps", session.training_metrics.reduce_steps())
                if reports := [report for report in self._early_reports if report[1]]:
                    session.start_evaluation_loggers()
                for report in reports:
                    session.output.report(*report)

    def close(self) -> None:
        self._leave_users_code()
        self._order.close()
        self.updates.close()
        self._epoch = self.batch = None

    def _leave_users_code(self) -> None:
        context, self._users_context = self._users_context, nullcontext()
        context.__exit__(None, None, None)

    def _rejoin(self, name: str, code: int) -> None:
        """The loop may have run a sharded model on some ranks, which the others must serve."""
        session = self._session
        session.engine.call_id = code
        try:
            session.engine.rejoin()
        except CallMismatchError as error:
            calls = (f"rank {session.comm.topology.rank}", name), ("another rank", _CALLS[error.args[0] - 1])
            raise TrainingError(different_calls(session.state.global_step, *calls)) from None

    def _has_untrained_batch(self) -> bool:
        return self._is_at_batch and not self.updates.passes_over_batch

    def _next_in_epoch(self, step: int | None, epoch: int | None) -> GlobalBatch | None:
        session, state = self._session, self._session.state
        if self._epoch is None:
            session.data.announce_epoch()
            self._epoch = session.rest_of_epoch(replace(session.settings, max_steps=step, max_epochs=epoch))
        batch = next(self._epoch, None)
        if state.global_step != self._step_seen:
            self._batches_since_step, self._step_seen = 0, state.global_step
        self._batches_since_step += batch is not None
        if batch is None and session.position.in_epoch:
            most = _MOST_BATCHES_IN_A_STEP if self.updates.are_pending else session.data.steps_into_epoch
            if step is not None and epoch is None and self._batches_since_step >= most:
                raise TrainingError(
                    f"The loop has taken {self._batches_since_step} batches and no step, so it would never reach step "
                    f"{step}. Call run.forward_backward and run.optimizer_step in it."
                )
            # Before the epoch is counted, so that a resumed script still does what follows its loop.
            self._leave_if_signalled(ask=True)
            self._end_epoch()
        return batch

    def _end_epoch(self) -> None:
        session, metrics = self._session, self._session.training_metrics
        self._report_steps(metrics.reduce_steps())
        session.report("epoch", metrics.compute_epoch() | session.metric_logger.compute(metrics.loop_buffer))
        metrics.end_epoch([*metrics.step_buffer.metric_paths().values(), *metrics.loop_buffer.metric_paths().values()])
        session.data.end_epoch()
        self._epoch = None

    def _report_steps(self, metrics: dict[str, float] | None) -> None:
        if metrics is not None:
            self.updates.metrics_reduced()
            self._session.report("steps", metrics)

    def _leave_if_signalled(self, *, ask: bool) -> None:
        session = self._session
        if ask:
            self.share_checksum()
            session.stepper.sync_signals()
        if session.checkpoints.has_failed:
            session.checkpoints.wait()
        if session.state.agreed_signal is None:
            return
        # Gradients that are being accumulated would be lost, so their update is finished first.
        session.state.is_stopping = not self.updates.are_pending
        if session.state.is_stopping:
            with self.saving():
                session.checkpoints.save()
            session.checkpoints.wait()
            session.leave_on_signal()


def _reached(count: int, limit: int | None) -> bool:
    return limit is not None and count >= limit
