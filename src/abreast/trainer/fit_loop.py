"""The Trainer's training loop."""

from contextlib import closing, suppress

from abreast.session import SessionCore
from abreast.trainer.evaluation_loop import evaluate
from abreast.trainer.hooks import Hooks
from abreast.trainer.schedules import Schedules
from abreast.trainer.steps import TrainingStep
from abreast.trainer.task import Task
from abreast.utils.spans import span

# These run after an update's signals have been sent, and may ask to stop, so they need a message of their own.
_LATE_HOOKS = ("on_before_optimizer_step", "on_train_batch_end", "on_update_end")


class _Preempted(Exception):
    """Leaves a validation, which a resumed run does again."""


@span("purpose", "the end of a step")
class FitLoop:
    """Holds no state of the run: that is all in the Session, and so in its checkpoints."""

    def __init__(self, session: SessionCore, task: Task, hooks: Hooks, schedules: Schedules) -> None:
        self._session, self._task, self._hooks, self._schedules = session, task, hooks, schedules
        self._settings, self._state, self._position = session.settings, session.state, session.position
        self._data, self._metrics, self._checkpoints = session.data, session.training_metrics, session.checkpoints
        self._val_loaders = session.loaders["validation"]

    def run(self) -> None:
        with self._session.metric_logger.logging_to(self._metrics.loop_buffer):
            self._start()
            with suppress(_Preempted):
                while not self._is_done():
                    self._start_epoch()
                    if not self._state.is_stopping:
                        self._train_epoch()
            self._finish()

    def _train_epoch(self) -> None:
        session, hooks, state, is_complete = self._session, self._hooks, self._state, True
        step = TrainingStep(self._task, hooks, self._schedules.step_after_update)
        has_late_hooks = any(map(hooks.has, _LATE_HOOKS))
        with closing(session.rest_of_epoch(self._settings)) as batches:
            for batch in batches:
                with session.metric_logger.logging_to(self._metrics.step_buffer, has_steps=True):
                    session.stepper.train_step(batch, step)
                    hooks.on_all_ranks("on_update_end")
                if has_late_hooks:
                    session.stepper.sync_signals()

                self._log_and_validate_if_due()

                is_last = self._is_out_of_steps()
                self._checkpoints.maybe_save("step", more_follows=is_last or self._data.is_at_end_of_epoch)
                if is_last:
                    is_complete = self._data.is_at_end_of_epoch
                    break
        if state.agreed_signal is None and self._position.in_epoch:
            self._end_epoch(is_complete=is_complete)

    def _log_and_validate_if_due(self) -> None:
        step, validates = self._state.global_step, self._is_time_to_validate()
        needs_metrics = validates or self._schedules.needs_metrics("step", step) or self._checkpoints.needs_metrics()
        is_due = needs_metrics or step % self._settings.log_every_n_steps == 0
        if not is_due or self._position.finished_at == step or self._state.agreed_signal is not None:
            return
        self._log()
        if validates:
            self._session.engine.settle()
            self._validate()
        self._schedules.step_on_plateau("step", step, validation_pending=self._is_validation_pending())
        self._position.finished_at = step
        self._session.stepper.sync_signals()

    def _log(self) -> None:
        if (metrics := self._session.reduce_step_metrics()) is not None:
            self._hooks.on_all_ranks("on_step_report", metrics)
            self._hooks.report("steps", metrics)

    def _validate(self) -> None:
        position, step = self._position, self._state.global_step
        if not self._val_loaders or position.validated_at == step:
            return
        before, position.validated_at = position.validated_at, step
        try:
            with self._metrics.objects_set_aside():
                evaluate(self._session, self._task, self._hooks, "validation", self._leave_if_preempted)
        except _Preempted:
            position.validated_at = before
            self._hooks.on_all_ranks("on_validation_abort")
            raise

    def _start(self) -> None:
        self._hooks.on_all_ranks("on_fit_start")
        if self._settings.num_sanity_val_steps and self._val_loaders and not self._state.global_step:
            self._check_validation()
        self._state.stage = "train"
        self._hooks.on_all_ranks("on_train_start")
        self._session.stepper.sync_signals()
        if not self._position.in_epoch or self._is_done():
            self._checkpoints.finish_resuming()

    def _start_epoch(self) -> None:
        self._data.announce_epoch()
        self._hooks.on_all_ranks("on_train_epoch_start")
        self._session.metric_logger.objects.find()
        if self._position.in_epoch:
            # The run is resumed in the middle of this epoch, and perhaps before a validation that was due.
            self._checkpoints.finish_resuming()
            self._log_and_validate_if_due()
        else:
            self._metrics.start_epoch()
        self._session.stepper.sync_signals()

    def _end_epoch(self, *, is_complete: bool) -> None:
        session, settings, epochs = self._session, self._settings, self._state.epoch + 1
        if not is_complete:
            self._checkpoints.snapshot_loop_state()
        self._log()
        session.engine.settle()
        metrics = self._metrics.compute_epoch()
        self._state.metrics.update(metrics)
        is_due = settings.val_check_interval is None and epochs % (settings.check_val_every_n_epoch or 1) == 0
        # The last figures that a run shows are those of the weights that it ends with.
        if is_due or self._is_out_of_steps() or epochs == settings.max_epochs:
            self._validate()
        fed = self._metrics.fed_objects()
        if not self._position.epoch_closed:
            self._position.epoch_closed = True
            self._hooks.on_all_ranks("on_train_epoch_end")
        self._hooks.report("epoch", metrics | session.metric_logger.compute(self._metrics.loop_buffer))
        self._metrics.end_epoch(fed)
        if is_complete:
            self._schedules.step("epoch", epochs)
            self._schedules.step_on_plateau("epoch", epochs, validation_pending=self._is_validation_pending())
            self._data.end_epoch()
        session.stepper.sync_signals()
        if is_complete:
            self._checkpoints.maybe_save("epoch")

    def _finish(self) -> None:
        session = self._session
        self._metrics.guard.catch_up()
        self._checkpoints.maybe_save("end")
        session.stepper.timing.share()
        if self._state.agreed_signal is None:
            self._hooks.on_all_ranks("on_train_end")
            self._state.stage = None
            self._hooks.on_all_ranks("on_fit_end")
            if logged := session.metric_logger.compute(self._metrics.loop_buffer):
                self._hooks.report("epoch", logged)
            session.stepper.sync_signals()
        if self._state.agreed_signal is not None:
            session.leave_on_signal()
        session.show_summary()

    def _check_validation(self) -> None:
        """A few batches before training, so that a fault in validation shows at once. They leave no trace."""
        count, limits = self._settings.num_sanity_val_steps, [loader.limit for loader in self._val_loaders]
        for loader in self._val_loaders:
            loader.limit = min(count, loader.limit or count)
        self._state.sanity_checking = True
        self._hooks.on_all_ranks("on_sanity_check_start")
        evaluate(self._session, self._task, self._hooks, "validation")
        self._hooks.on_all_ranks("on_sanity_check_end")
        self._state.sanity_checking = False
        self._state.metrics.clear()
        for loader, limit in zip(self._val_loaders, limits, strict=True):
            loader.limit = limit

    def _leave_if_preempted(self) -> None:
        self._session.stepper.sync_signals()
        if self._state.agreed_signal is not None:
            raise _Preempted

    def _is_time_to_validate(self) -> bool:
        interval, into_epoch = self._settings.val_check_interval, self._data.steps_into_epoch
        if not isinstance(interval, float):
            count = into_epoch if self._settings.val_interval_within_epoch else self._state.global_step
            return interval is not None and count % interval == 0
        assert self._data.steps_per_epoch is not None
        return into_epoch % max(1, int(interval * self._data.steps_per_epoch)) == 0

    def _is_validation_pending(self) -> bool:
        return bool(self._val_loaders) and self._position.validated_at is None

    def _is_out_of_steps(self) -> bool:
        limit = self._settings.max_steps
        return self._state.is_stopping or (limit is not None and self._state.global_step >= limit)

    def _is_done(self) -> bool:
        limit = self._settings.max_epochs
        return self._is_out_of_steps() or (limit is not None and self._state.epoch >= limit)
