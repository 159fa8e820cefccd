"""The training loop. It keeps Lightning's counters, so that hooks and checkpoints show what they always have."""

import math
from collections.abc import Generator
from contextlib import closing, nullcontext
from typing import Any

import torch

from abreast._compat.lightning import LoaderInternals
from abreast.data.batch import GlobalBatch
from abreast.data.loaders import batch_size_of
from abreast.errors import TrainingError, inform
from abreast.integrations.lightning.call import Call
from abreast.integrations.lightning.checkpoints import Checkpoints, Phase
from abreast.integrations.lightning.data import as_one_loader
from abreast.integrations.lightning.evaluation import Evaluation
from abreast.integrations.lightning.optimization import Optimization
from abreast.integrations.lightning.resuming import effects_undone
from abreast.integrations.lightning.steps import TrainingStep, Update


class _Signalled(Exception):
    """Leaves a validation, which a resumed run does again."""


class FitLoop:
    def __init__(self, call: Call, evaluation: Evaluation, checkpoints: Checkpoints) -> None:
        self._call, self._evaluation, self._checkpoints = call, evaluation, checkpoints
        self._trainer, self._internals, self._run, self._session = call.trainer, call.internals, call.run, call.session
        self._loop, self._epoch_loop = call.trainer.fit_loop, call.trainer.fit_loop.epoch_loop
        self.step = TrainingStep(call)
        self.optimization = Optimization(call, self.step)
        self._script_accumulation = call.trainer.accumulate_grad_batches
        # K, and `accumulate_grad_batches` when it was chosen. A callback that changes the one scales the other.
        self._update_size: tuple[int, int] | None = None
        self._combined: Any = None
        # Whether the next global batch has been read already.
        self._is_ahead = False
        self._phase = Phase.BETWEEN_EPOCHS
        self._lists_to_restore: dict[Any, Any] = {}

    def run(self) -> None:
        call, loop = self._call, self._loop
        saved = self._checkpoints.start_resuming()
        # Also where the run had ended, and the script only reads them.
        self._internals.callback_metrics.update({} if saved is None else saved["metrics"]["latest"])
        loop.setup_data()
        if loop.skip:
            return
        self._start_training(saved)
        torch.set_grad_enabled(True)
        with call.together("on_train_start"):
            loop.on_run_start()
        while self._phase is not Phase.BETWEEN_EPOCHS or not loop.done:
            self._train_epoch()
        self._leave_if_signalled(ask=True)
        with call.together("on_train_end"):
            loop.on_run_end()

    def update_size(self) -> int:
        """K. The training data must have been set up."""
        trainer = self._trainer
        if self._update_size is None:
            batch_size = batch_size_of(self._internals.training_loader.flattened[0])
            size = self._run.update_size_for(batch_size, self._script_accumulation)
            is_scheduled = any(
                isinstance(each, self._call.pl.callbacks.GradientAccumulationScheduler) for each in trainer.callbacks
            )
            if not is_scheduled and not self.step.is_manual:
                # Scripts multiply it by the number of devices, to know the size of an update.
                trainer.accumulate_grad_batches = math.ceil(size / self._session.comm.topology.data_size)
            self._update_size = size, trainer.accumulate_grad_batches
        size, accumulation = self._update_size
        return max(1, size * trainer.accumulate_grad_batches // accumulation)

    def close(self) -> None:
        self._trainer.accumulate_grad_batches = self._script_accumulation

    def state_dict(self) -> dict[str, Any] | None:
        """What an exact resume needs beyond Lightning's checkpoint. None in the middle of an update."""
        if self._session.train_state is None or self._phase is Phase.IN_UPDATE:
            return None
        loader = self._session.data.loader
        with loader.without_latest_batch() if self._is_ahead else nullcontext():
            state = self._run.state_dict()
        own = {"phase": self._phase.value, "loop": self._loop.state_dict(), "metrics": self._call.metrics.state_dict()}
        return (
            state
            | own
            | {"scheduled_accumulation": self._trainer.accumulate_grad_batches, "lists": self.step.lists.state_dict()}
        )

    def note_validated(self) -> None:
        """Before `on_validation_end`, in which checkpoints are saved."""
        if self._phase is Phase.REPORTED:
            self._phase = Phase.VALIDATED

    def _start_training(self, saved: dict[str, Any] | None) -> None:
        call, session, trainer = self._call, self._session, self._trainer
        call.refuse_iterator_step("training_step")
        self._combined, self._phase = None, Phase.BETWEEN_EPOCHS
        self._open_data()
        if saved is not None and saved["batches_done"] and self._update_size == (self.update_size(), 1):
            # A scheduler of the accumulation had set this epoch's.
            session.data.update_size = self.update_size() * saved["scheduled_accumulation"]
        self.optimization.use_optimizers()
        self._checkpoints.load_optimizers()
        if saved is not None and self._run.restore_position():
            self._phase = Phase(saved["phase"])
            call.metrics.load_state_dict(saved["metrics"])
            self._lists_to_restore = saved["lists"]
            inform(f"abreast: resuming at step {trainer.global_step} from {trainer.ckpt_path}")
        else:
            self._find_place_by_counts()
        for each in self._loop, self._epoch_loop, self._epoch_loop.val_loop:
            each.on_iteration_done()
        if self._phase is Phase.EPOCH_HOOKS_DONE:
            self._close_epoch()

    def _find_place_by_counts(self) -> None:
        """In a new run, a second fit, or a checkpoint that Lightning's own loop wrote."""
        epochs, batches = self._loop.epoch_progress, self._epoch_loop.batch_progress
        # After a failure in this process, the epoch starts again.
        is_open = epochs.current.started > epochs.current.processed and self._loop.restarting and self._loop.is_resuming
        if is_open and batches.is_last_batch:
            epochs.increment_processed()
        if epochs.current.processed > epochs.current.completed:
            epochs.increment_completed()
        updates = 0
        if is_open and not batches.is_last_batch:
            steps = self._epoch_loop.automatic_optimization.optim_progress.optimizer.step
            updates = batches.current.processed if self.step.is_manual else steps.current.completed
        if is_open and batches.total.processed > batches.total.completed:
            # It was saved in `on_train_batch_end`, before Lightning had counted the update.
            self._internals.batches_that_stepped += 1
        if not updates:
            epochs.reset_on_restart()
        self._session.state.global_step = self._trainer.global_step
        self._run.skip_to(self._trainer.current_epoch, updates)
        self._set_batch_count(self._batches_shown(self._run.batches_done))
        self._phase = Phase.BETWEEN_UPDATES if updates else Phase.BETWEEN_EPOCHS

    def _open_data(self) -> None:
        combined, limit = self._internals.training_loader, self._loop.max_batches
        if combined is self._combined:
            return
        if LoaderInternals(combined).mode == "sequential":
            raise ValueError("fit does not support CombinedLoader(mode='sequential'). Choose another mode.")
        if math.isinf(limit) and not math.isinf(max(combined.limits)):
            limit = max(combined.limits)
        loader = as_one_loader(combined, is_split=self._trainer.strategy.is_data_split)
        self._run.open_data(loader, self.update_size(), None if math.isinf(limit) else int(limit))
        self._combined = combined

    def _train_epoch(self) -> None:
        self._start_epoch()
        if self._phase is not Phase.BETWEEN_UPDATES:
            self._finish_update()
        is_complete = True
        with self._trainer.profiler.profile("run_training_epoch"), closing(self._updates()) as updates:
            while not self._epoch_loop.done and (update := next(updates, None)) is not None:
                if not self._train_update(update):
                    break
                self._finish_update()
                self._run.notify()
                self._leave_if_signalled()
            else:
                is_complete = not self._epoch_loop.done or self._internals.has_had_last_batch()
            if not is_complete:
                self._checkpoints.freeze()
            elif not self.step.has_ended_epoch:
                # A run that is resumed after the last batch must still take its sampler through the epoch.
                next(updates, None)
        self._end_epoch()

    def _start_epoch(self) -> None:
        call, session, loop, epoch_loop = self._call, self._session, self._loop, self._epoch_loop
        is_resumed = self._phase is not Phase.BETWEEN_EPOCHS
        self._checkpoints.thaw()
        loop.setup_data()
        self._open_data()
        session.state.epoch = self._trainer.current_epoch
        session.data.announce_epoch()
        if len(self._combined.flattened) > 1 or self._combined.iterables is not self._combined.flattened[0]:
            for loader in self._combined.flattened:
                call.package.set_sampler_epoch(loader, session.state.epoch)
        if is_resumed:
            # What the hooks set up is needed again, and what they do to the saved state has been done.
            with call.together("on_train_epoch_start"), effects_undone(call):
                call.hooks("on_train_epoch_start")
            self.step.lists.load_state_dict(self._lists_to_restore)
            self._internals.is_first_batch, self._lists_to_restore = False, {}
        else:
            loop.epoch_progress.increment_ready()
            with call.together("on_train_epoch_start"):
                call.hooks("on_train_epoch_start")
            loop.epoch_progress.increment_started()
            for progress in epoch_loop.batch_progress, epoch_loop.scheduler_progress:
                progress.reset_on_run()
            epoch_loop.automatic_optimization.optim_progress.reset_on_run()
            epoch_loop.val_loop.batch_progress.total.reset()
            # The Tuner may have run this loop in a hook.
            self._open_data()
            self._phase = Phase.BETWEEN_UPDATES
        session.data.update_size = self.update_size()
        session.metric_logger.objects.find()

    def _updates(self) -> Generator[Update, None, None]:
        trainer, run, length = self._trainer, self._run, self._loop.max_batches
        limits = [None if limit == -1 else limit for limit in (trainer.max_steps, trainer.max_epochs)]
        with closing(run.rest_of_epoch(max_steps=limits[0], max_epochs=limits[1])) as batches:
            batch: GlobalBatch | None = next(batches, None)
            while batch is not None:
                # Only by reading on can it be told whether a batch is the last of data that has no length.
                following = next(batches, None) if math.isinf(length) else None
                self._is_ahead = following is not None
                is_last = not self._is_ahead if math.isinf(length) else self._session.data.is_at_end_of_epoch
                size = run.count_micro_batches(batch)
                run.batches_done += size
                yield Update(batch, size, self._batches_shown(run.batches_done), is_last)
                batch, self._is_ahead = following if math.isinf(length) else next(batches, None), False
        if not self._session.position.in_epoch:
            trainer.should_stop = True

    def _train_update(self, update: Update) -> bool:
        """False if a hook has ended the epoch."""
        call, step, epoch_loop = self._call, self.step, self._epoch_loop
        self._phase = Phase.IN_UPDATE
        self.optimization.use_optimizers()
        with self._trainer.profiler.profile("run_training_batch"):
            self.optimization.run_passes(update)
            step.is_accumulating = False
            self._set_batch_count(update.end, is_running=True)
            has_ended = self._has_any_rank_ended_epoch()
            epoch_loop.batch_progress.is_last_batch = update.is_last or has_ended
            if not step.is_manual and not has_ended:
                self.optimization.step_through_module()
        epoch_loop.batch_progress.increment_processed()
        if self._trainer.lr_scheduler_configs:
            epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if self._internals.has_had_last_batch():
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if has_ended:
            self._exchange_update()
            return False
        self._phase = Phase.STEPPED
        with self._run.on_all_ranks("on_train_batch_end"):
            step.end_update()
        self._exchange_update()
        call.session.metric_logger.objects.join_passes()
        call.metrics.average_step_values()
        step.once_an_update()
        return True

    def _has_any_rank_ended_epoch(self) -> bool:
        if self._run.is_alone or not self._call.hooks.is_defined("on_train_batch_start"):
            return self.step.has_ended_epoch
        return bool(self._session.comm.reduce_values([self.step.has_ended_epoch])[0])

    def _exchange_update(self) -> None:
        if self._run.is_alone:
            return
        call, steps = self._call, self._epoch_loop.manual_optimization.optim_step_progress
        rates = [
            float(group["lr"]) for each in self._trainer.optimizers for group in each.param_groups if "lr" in group
        ]
        own = rates, steps.state_dict() if self.step.is_manual else None, self._checkpoints.take_requests()
        reports, extras = call.exchange(own)
        for place, records in call.metrics.batches_in_order(reports).items():
            call.metrics.replay(place, records)
        if any(theirs != rates for theirs, _, _ in extras):
            raise TrainingError(
                f"The ranks have different learning rates at step {self._trainer.global_step}, so a batch hook sets "
                "them by its batch or batch_idx, which differ between ranks. Set them by trainer.global_step."
            )
        if self.step.is_manual:
            # A rank that returned early has taken the others' optimizer steps without counting them.
            steps.load_state_dict(max((each[1] for each in extras), key=lambda each: each["total"]["completed"]))
        for request in dict.fromkeys(request for each in extras for request in each[2]):
            self._checkpoints.save(request)

    def _finish_update(self) -> None:
        """All that follows the batch hooks. A resumed run goes on at the phase in which it was saved."""
        logs, epoch_loop = self._internals.logs, self._epoch_loop
        if self._phase is Phase.STEPPED:
            logs.on_batch_end()
            epoch_loop.batch_progress.increment_completed()
            logs.update_train_step_metrics()
            self._phase = Phase.REPORTED
        if self._phase is Phase.REPORTED and self._is_time_to_validate():
            self._validate()
        if self._trainer.lr_scheduler_configs:
            epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        self._internals.batches_that_stepped += 1
        self._internals.save_loggers_if_stopping()
        self._phase = Phase.BETWEEN_UPDATES

    def _is_time_to_validate(self) -> bool:
        trainer, internals, progress = self._trainer, self._internals, self._epoch_loop.batch_progress
        if not internals.validates_this_epoch():
            return False
        if internals.validation_time_interval is not None:
            return bool(self._session.comm.broadcast_object(internals.validates_now(None)))
        if internals.validates_now(None):
            return True
        if self._epoch_loop.done:
            return False
        # Where Lightning would validate in the middle of the next update, it sees the weights as they are now.
        done, size = progress.current.ready, self._batches_shown(self._session.data.update_size)
        offset = progress.total.ready - done if trainer.check_val_every_n_epoch is None else 0
        after, before = 0 if done <= size else done, min(done + size, trainer.num_training_batches)
        interval = trainer.val_check_batch
        return not math.isinf(interval) and (offset + after) // interval < (offset + before - 1) // interval

    def _validate(self) -> None:
        trainer, internals = self._trainer, self._internals
        trainer.validating, is_first_batch = True, internals.is_first_batch
        self._call.hooks.of_module("on_validation_model_zero_grad")
        self._evaluation.check = None if self._is_out_of_steps() else self._raise_if_signalled
        try:
            self._epoch_loop.val_loop.run()
        except _Signalled:
            internals.logs.reset_results()
        finally:
            self._evaluation.check = None
        trainer.training, internals.is_first_batch = True, is_first_batch
        if self._phase is Phase.REPORTED:
            self._leave_if_signalled()

    def _end_epoch(self) -> None:
        call, trainer, logs, kinds = self._call, self._trainer, self._internals.logs, self._call.pl.callbacks
        self._run.end_epoch()
        self._session.engine.settle()
        self._is_ahead, self._phase = False, Phase.EPOCH_HOOKS_DONE
        logs.epoch_end_reached()
        self._loop.epoch_progress.increment_processed()
        monitors = [each for each in trainer.callbacks if isinstance(each, kinds.EarlyStopping | kinds.Checkpoint)]
        call.metrics.compute_on_all_ranks()
        with call.with_whole(self.step.lists), call.together("on_train_epoch_end"):
            call.hooks("on_train_epoch_end", callbacks=[each for each in trainer.callbacks if each not in monitors])
        call.metrics.compute_on_all_ranks()
        with call.together("on_train_epoch_end monitors"):
            call.hooks.of_callbacks("on_train_epoch_end", callbacks=monitors)
        logs.on_epoch_end()
        self._close_epoch()
        if not self._is_out_of_steps():
            self._leave_if_signalled(ask=True)

    def _close_epoch(self) -> None:
        internals = self._internals
        if internals.has_had_last_batch():
            self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        # The epoch's values are logged at the step of its last update.
        internals.batches_that_stepped -= 1
        internals.logs.update_train_epoch_metrics()
        internals.batches_that_stepped += 1
        self._loop.epoch_progress.increment_completed()
        self._phase = Phase.BETWEEN_EPOCHS

    def _batches_shown(self, count: int) -> int:
        """Where the script splits the data itself, Lightning counts one rank's batches."""
        return math.ceil(count / self._session.comm.topology.data_size) if self._session.data.loader.split else count

    def _set_batch_count(self, count: int, *, is_running: bool = False) -> None:
        """Count the batches that other ranks have run. The last one may still be running."""
        progress = self._epoch_loop.batch_progress
        earlier = progress.total.ready - progress.current.ready
        for counts, total in (progress.current, count), (progress.total, earlier + count):
            counts.ready = counts.started = total
            counts.processed = counts.completed = total - is_running

    def _is_out_of_steps(self) -> bool:
        return bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    def _raise_if_signalled(self) -> None:
        if self._run.is_signalled(ask=True):
            raise _Signalled

    def _leave_if_signalled(self, *, ask: bool = False) -> None:
        # The hooks that follow the last step would not be run by a resumed run, so they are run first.
        if self._run.is_signalled(ask=ask) and (ask or not self._is_out_of_steps()):
            self._run.leave(self._checkpoints.save_for_leaving())
