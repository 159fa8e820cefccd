"""The training loop."""

import itertools
from collections.abc import Callable
from contextlib import closing

from abreast.core.errors import ConfigurationError, inform, warn
from abreast.core.progress import Status, Update
from abreast.data.feed import Feed
from abreast.loop.evaluate import evaluate
from abreast.loop.modes import enter_training
from abreast.loop.non_finite import NonFiniteGuard
from abreast.loop.run import Run
from abreast.loop.schedules import Schedules
from abreast.loop.steps import TrainingSteps
from abreast.metrics.ledger import Tally

# Hooks that run after an update's votes have been counted, and so need a vote of their own.
_LATE_HOOKS = ("on_before_optimizer_step", "on_train_batch_end", "on_update_end")


class FitLoop:
    def __init__(
        self, run: Run, feed: Feed, val_feeds: list[Feed], update_size: int, plan: Callable[[int | None], str]
    ) -> None:
        """`plan` describes the run, given the updates in an epoch."""
        self._run = run
        self._feed = feed
        self._val_feeds = val_feeds
        self._update_size = update_size
        self._plan = plan
        self._steps = TrainingSteps(run, feed.seeds)
        self._schedules = Schedules(run)
        self._guard = NonFiniteGuard(run)
        self._in_steps = run.book.new_ledger()
        self._in_hooks = run.book.new_ledger()
        self._epoch_tallies: dict[str, Tally] = {}
        self._metric_counts: dict[str, int] = {}
        self._has_late_hooks = any(map(run.hooks.has, _LATE_HOOKS))
        self._reported_at = 0
        self._validated_at: int | None = None
        # What the ranks have agreed on.
        self._stopping = False
        self.terminated = False

    @property
    def dropped_updates(self) -> int:
        return self._guard.dropped

    def fit(self) -> None:
        run = self._run
        with run.logging_to(self._in_hooks):
            enter_training(run.module)
            run.module._trained = True
            run.call_hooks("on_fit_start")
            run.call_hooks("on_train_start")
            self._agree()
            while not self._out_of_steps() and run.progress.epoch != run.settings.max_epochs:
                self._train_epoch()
            if self.terminated:
                return
            run.call_hooks("on_train_end")
            run.call_hooks("on_fit_end")
            if logged := run.book.conclude(self._in_hooks):
                run.report("epoch", logged)

    def _train_epoch(self) -> None:
        run, progress = self._run, self._run.progress
        self._feed.announce_epoch(progress.epoch)
        self._steps.epoch = progress.epoch
        run.call_hooks("on_train_epoch_start")
        run.book.objects.find()
        self._metric_counts = run.book.objects.counts()
        self._agree()
        if self._stopping:
            return
        with closing(self._feed.updates(progress.epoch, self._update_size)) as updates:
            first = next(updates, None)
            if first is None:
                self._end_on_empty_epoch()
                return
            total = self._feed.count_updates(self._update_size)
            if progress.global_step == 0:
                inform(self._plan(total))
            for watcher in run.watchers:
                watcher.pass_started("train", total)
            complete = True
            for count, update in enumerate(itertools.chain([first], updates), start=1):
                self._train_update(update)
                self._pause_if_due()
                if self._out_of_steps():
                    complete = count == total
                    break
        self._report_steps()
        if not self.terminated:
            self._end_epoch(complete=complete)

    def _train_update(self, update: Update) -> None:
        run, ledger = self._run, self._in_steps
        self._steps.weigh(update)
        with run.logging_to(ledger, has_steps=True):
            logged_before = len(ledger.entries)
            run.book.objects.in_step = True
            outcome = run.engine.train(update, self._steps)
            self._guard.record(outcome)
            if outcome.status is Status.NON_FINITE:
                # One bad batch must not turn the epoch's means to NaN either.
                del ledger.entries[logged_before:]
            run.progress.global_step += 1
            self._schedules.step("step", run.progress.global_step)
            if run.hooks.has("on_train_batch_end"):
                self._steps.finish()
                run.engine.rejoin()
            run.book.objects.in_step = False
            run.call_hooks("on_update_end")
        self._count(outcome.votes)
        if self._has_late_hooks:
            self._agree()
        for watcher in run.watchers:
            watcher.advanced(outcome.loss)

    def _pause_if_due(self) -> None:
        settings, step = self._run.settings, self._run.progress.global_step
        validate = settings.val_check_interval is not None and step % settings.val_check_interval == 0
        plateau = self._schedules.wants_metrics("step", step)
        if self.terminated or not (validate or plateau or step % settings.log_every_n_steps == 0):
            return
        self._report_steps()
        if validate:
            self._run.engine.settle()
            self._validate()
        self._schedules.step_on_plateau("step", step, validation_pending=self._validation_pending)
        self._agree()

    def _end_epoch(self, *, complete: bool) -> None:
        run, progress, book = self._run, self._run.progress, self._run.book
        run.engine.settle()
        epochs = progress.epoch + 1
        metrics = {name: tally.value for name, tally in self._epoch_tallies.items()} | book.conclude(self._in_steps)
        self._epoch_tallies = {}
        book.latest.update(metrics)
        by_epoch = run.settings.val_check_interval is None and epochs % (run.settings.check_val_every_n_epoch or 1) == 0
        # The last figures that a run shows are those of the weights that it ends with.
        if by_epoch or self._out_of_steps() or epochs == run.settings.max_epochs:
            self._validate()
        fed = book.objects.updated_since(self._metric_counts)
        run.call_hooks("on_train_epoch_end")
        metrics |= book.conclude(self._in_hooks)
        book.objects.reset(fed)
        run.report("epoch", metrics)
        if complete:
            self._schedules.step("epoch", epochs)
            self._schedules.step_on_plateau("epoch", epochs, validation_pending=self._validation_pending)
            progress.epoch = epochs
        self._agree()

    def _end_on_empty_epoch(self) -> None:
        epoch = self._run.progress.epoch
        if epoch == 0:
            raise ConfigurationError(
                "The training loader gave no batches. Check that the dataset is not empty and, with "
                "drop_last=True, that it holds at least one whole batch."
            )
        warn(
            f"Training ends early: the loader gave no batches in epoch {epoch}. A generator can be read only "
            "once; for more epochs, use a DataLoader or another object that starts again in __iter__."
        )
        self._stopping = True

    def _report_steps(self) -> None:
        run, ledger = self._run, self._in_steps
        if self._reported_at == run.progress.global_step:
            return
        self._reported_at = run.progress.global_step
        metrics = {}
        for name, tally in run.book.settle(ledger).items():
            if ledger.options[name].on_step is not False:
                metrics[name] = tally.value
            if ledger.options[name].on_epoch is not False:
                self._epoch_tallies.setdefault(name, Tally(tally.reduce_fx)).merge(tally.total, tally.weight)
        run.report("steps", metrics)

    def _validate(self) -> None:
        run, objects = self._run, self._run.book.objects
        if not self._val_feeds or self._validated_at == run.progress.global_step:
            return
        self._validated_at = run.progress.global_step
        # Training and validation may share a torchmetrics object, and must not share its samples.
        training_state = objects.save(objects.updated_since(self._metric_counts))
        objects.reset(training_state)
        evaluate(run, "validation", self._val_feeds)
        objects.restore(training_state)
        self._metric_counts = {path: n for path, n in objects.counts().items() if path not in training_state}

    @property
    def _validation_pending(self) -> bool:
        return bool(self._val_feeds) and self._validated_at is None

    def _out_of_steps(self) -> bool:
        return self._stopping or self._run.progress.global_step == self._run.settings.max_steps

    def _agree(self) -> None:
        self._count(self._run.comm.reduce_values(self._steps.votes()))

    def _count(self, votes: list[float]) -> None:
        should_stop, terminated = votes
        self.terminated = self.terminated or terminated > 0
        if should_stop > 0 or self.terminated:
            self._stopping = self._run.progress.should_stop = True
