"""The training loop."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from abreast.data.batch import GlobalBatch
from abreast.data.sharded_loader import ShardedLoader
from abreast.engine.spec import mark_trained
from abreast.errors import ConfigurationError, inform, warn
from abreast.launch.launcher import Signal
from abreast.metrics.buffer import Accumulator
from abreast.session.non_finite import NonFiniteGuard
from abreast.session.run import Run
from abreast.session.steps import TrainingSteps
from abreast.session.timing import Timing
from abreast.trainer.evaluation_loop import evaluate
from abreast.trainer.schedules import Schedules

# Hooks that run after an update's votes have been counted, and so need a vote of their own.
_LATE_HOOKS = ("on_before_optimizer_step", "on_train_batch_end", "on_update_end")
# How far the work between two updates has got, so that a resumed run does the rest of it and no more.
_MARKS = ("reported_at", "validated_at", "paused_at", "in_epoch", "epoch_closed")


class _Preempted(Exception):
    """Leaves a validation, which a resumed run does again."""


class FitLoop:
    def __init__(
        self,
        run: Run,
        feed: ShardedLoader,
        val_feeds: list[ShardedLoader],
        update_size: int,
        plan: Callable[[int | None], str],
    ) -> None:
        """`plan` describes the run, given the updates in an epoch."""
        self._run = run
        self._feed = feed
        self._val_feeds = val_feeds
        self._update_size = update_size
        self._plan: Callable[[int | None], str] | None = plan
        self._steps = TrainingSteps(run, feed.seeds)
        self._schedules = Schedules(run)
        self._timing = Timing(run)
        self._in_steps = run.book.new_buffer()
        self._guard = NonFiniteGuard(run, self._in_steps)
        self._in_hooks = run.book.new_buffer()
        self._epoch_tallies: dict[str, Accumulator] = {}
        self._metric_counts: dict[str, int] = {}
        # While a validation runs: the state of the torchmetrics objects that training has fed.
        self._training_metrics: dict[str, Any] | None = None
        self._has_late_hooks = any(map(run.hooks.has, _LATE_HOOKS))
        self._reported_at = 0
        self._validated_at: int | None = None
        self._paused_at = 0
        # Whether the current epoch's start hook has run, and its end hook.
        self._in_epoch = self._epoch_closed = False
        # What the ranks have agreed on.
        self._stopping = False
        self.signal: Signal | None = None

    @property
    def dropped_updates(self) -> int:
        return self._guard.dropped

    @property
    def is_in_epoch(self) -> bool:
        return self._in_epoch

    def fit(self) -> None:
        run = self._run
        with run.logging_to(self._in_hooks):
            mark_trained(run.module)
            run.call_hooks("on_fit_start")
            self._check_validation()
            run.progress.stage = "train"
            run.call_hooks("on_train_start")
            self._agree()
            if not self._in_epoch or self._is_done():
                run.keeper.finish_resuming()
            with suppress(_Preempted):
                while not self._is_done():
                    self._train_epoch()
            self._guard.catch_up()
            run.keeper.reached("end")
            self._timing.share()
            if self.signal is None:
                run.call_hooks("on_train_end")
                run.progress.stage = None
                run.call_hooks("on_fit_end")
                if logged := run.book.compute(self._in_hooks):
                    run.report("epoch", logged)
                self._agree()

    def close(self) -> None:
        """`state_dict` goes on working. The steps refer to the Module, and hold the last batch's graph."""
        del self._steps

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What all ranks share, and what this one has logged and not yet sent. A collective."""
        self._guard.catch_up()
        book = self._run.book
        shared = {
            **{name: getattr(self, f"_{name}") for name in _MARKS},
            "tallies": {name: dataclasses.astuple(accumulator) for name, accumulator in self._epoch_tallies.items()},
            "dropped": (self._guard.in_a_row, self._guard.dropped),
            "times_noted": dict(book.times_noted),
            "times_seen": list(self._schedules.times_seen),
        }
        own = {"steps": self._in_steps.state_dict(), "hooks": self._in_hooks.state_dict()}
        return shared, own | (self._training_metrics or self._metric_objects())

    def load_state_dict(self, shared: dict[str, Any], own: list[dict[str, Any]]) -> None:
        """`own` holds the parts of those ranks whose place this one takes."""
        book = self._run.book
        for name in _MARKS:
            setattr(self, f"_{name}", shared[name])
        self._epoch_tallies = {name: Accumulator(*fields) for name, fields in shared["tallies"].items()}
        self._guard.in_a_row, self._guard.dropped = shared["dropped"]
        book.times_noted = Counter(shared["times_noted"])
        book.names.update(book.latest)
        self._schedules.times_seen = shared["times_seen"]
        self._in_steps.load_state_dicts([part["steps"] for part in own])
        self._in_hooks.load_state_dicts([part["hooks"] for part in own])
        book.objects.find()
        book.objects.load_states([part["objects"] for part in own])
        fed = {path for part in own for path in part["fed"]}
        self._metric_counts = {path: count for path, count in book.objects.counts().items() if path not in fed}

    def _metric_objects(self) -> dict[str, Any]:
        objects = self._run.book.objects
        return {
            "objects": objects.save(path for path, count in objects.counts().items() if count),
            "fed": objects.updated_since(self._metric_counts) if self._in_epoch else [],
        }

    def _train_epoch(self) -> None:
        run, progress, feed = self._run, self._run.progress, self._feed
        feed.announce_epoch(progress.epoch)
        self._steps.epoch = progress.epoch
        run.call_hooks("on_train_epoch_start")
        run.book.objects.find()
        if self._in_epoch:
            run.keeper.finish_resuming()
            self._pause_if_due()
        else:
            self._metric_counts = run.book.objects.counts()
        self._agree()
        if self._stopping:
            return
        self._in_epoch = True
        with closing(feed.updates(progress.epoch, self._update_size)) as updates:
            first = list(itertools.islice(updates, 1))
            if not feed.updates_done:
                self._end_on_empty_epoch()
                return
            total = feed.count_updates(self._update_size)
            if self._plan is not None:
                inform(self._plan(total))
                self._plan = None
            for watcher in run.watchers:
                watcher.pass_started("train", total)
            complete = True
            for update in self._timing.loading(itertools.chain(first, updates)):
                self._train_update(update)
                self._timing.end_step()
                self._pause_if_due()
                run.keeper.reached("step", more_follows=feed.updates_done == total or self._out_of_steps())
                if self._out_of_steps():
                    complete = feed.updates_done == total
                    break
            if self.signal is None:
                self._end_epoch(complete=complete)

    def _train_update(self, update: GlobalBatch) -> None:
        run, buffer = self._run, self._in_steps
        self._steps.weigh(update)
        with run.logging_to(buffer, has_steps=True):
            logged_before = len(buffer.entries)
            run.book.objects.in_step = run.engine.in_step = True
            update.step = run.progress.global_step
            outcome = run.engine.train(update, self._steps)
            self._guard.record(outcome, logged_before)
            run.progress.global_step += 1
            run.progress.loss = outcome.loss
            self._schedules.step("step", run.progress.global_step)
            if run.hooks.has("on_train_batch_end"):
                self._steps.finish()
                run.engine.rejoin()
            run.book.objects.in_step = run.engine.in_step = False
            run.call_hooks("on_update_end")
        self._count(outcome.votes)
        if self._has_late_hooks:
            self._agree()
        for watcher in run.watchers:
            watcher.advanced(outcome.loss)

    def _pause_if_due(self) -> None:
        settings, step = self._run.settings, self._run.progress.global_step
        validate = self._is_time_to_validate()
        wanted = validate or self._schedules.wants_metrics("step", step) or self._run.keeper.wants_metrics()
        if self.signal is not None or self._paused_at == step or not (wanted or step % settings.log_every_n_steps == 0):
            return
        self._report_steps()
        if validate:
            self._run.engine.settle()
            self._validate()
        self._schedules.step_on_plateau("step", step, validation_pending=self._validation_pending)
        self._paused_at = step
        self._agree()

    def _is_time_to_validate(self) -> bool:
        run, in_epoch = self._run, self._feed.updates_done
        interval = run.settings.val_check_interval
        if not isinstance(interval, float):
            count = in_epoch if run.settings.val_interval_within_epoch else run.progress.global_step
            return interval is not None and count % interval == 0
        assert run.steps_per_epoch is not None
        return in_epoch % max(1, int(interval * run.steps_per_epoch)) == 0

    def _check_validation(self) -> None:
        """A few batches before training, so that a fault in validation shows at once. They leave no trace."""
        run, count = self._run, self._run.settings.num_sanity_val_steps
        if not count or not self._val_feeds or run.progress.global_step:
            return
        limits = [feed.limit for feed in self._val_feeds]
        for feed in self._val_feeds:
            feed.limit = min(count, feed.limit or count)
        run.progress.sanity_checking = True
        run.call_hooks("on_sanity_check_start")
        evaluate(run, "validation", self._val_feeds)
        run.call_hooks("on_sanity_check_end")
        run.progress.sanity_checking = False
        run.book.latest.clear()
        for feed, limit in zip(self._val_feeds, limits, strict=True):
            feed.limit = limit

    def _end_epoch(self, *, complete: bool) -> None:
        run, progress, book = self._run, self._run.progress, self._run.book
        if not complete:
            run.keeper.freeze()
        self._report_steps()
        run.engine.settle()
        epochs = progress.epoch + 1
        metrics = {name: accumulator.value for name, accumulator in self._epoch_tallies.items()} | book.compute(
            self._in_steps
        )
        book.latest.update(metrics)
        by_epoch = run.settings.val_check_interval is None and epochs % (run.settings.check_val_every_n_epoch or 1) == 0
        # The last figures that a run shows are those of the weights that it ends with.
        if by_epoch or self._out_of_steps() or epochs == run.settings.max_epochs:
            self._validate()
        fed = book.objects.updated_since(self._metric_counts)
        if not self._epoch_closed:
            self._epoch_closed = True
            run.call_hooks("on_train_epoch_end")
        metrics |= book.compute(self._in_hooks)
        run.report("epoch", metrics)
        book.objects.reset(fed)
        self._epoch_tallies = {}
        if complete:
            self._schedules.step("epoch", epochs)
            self._schedules.step_on_plateau("epoch", epochs, validation_pending=self._validation_pending)
            progress.epoch = epochs
            self._in_epoch = self._epoch_closed = False
            self._feed.end_epoch()
        self._agree()
        if complete:
            run.keeper.reached("epoch")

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
        self._stopping, self._in_epoch = True, False

    def _report_steps(self) -> None:
        run, buffer = self._run, self._in_steps
        if self._reported_at == run.progress.global_step:
            return
        self._reported_at = run.progress.global_step
        self._guard.catch_up()
        metrics = {}
        for name, accumulator in run.book.settle(buffer).items():
            if buffer.options[name].on_step is not False:
                metrics[name] = accumulator.value
            if buffer.options[name].on_epoch is not False:
                self._epoch_tallies.setdefault(name, Accumulator(accumulator.reduce_fx)).merge(
                    accumulator.total, accumulator.weight
                )
        run.call_hooks("on_step_report", metrics)
        run.report("steps", metrics)
        self._timing.share_now_and_then()

    def _validate(self) -> None:
        run, objects = self._run, self._run.book.objects
        if not self._val_feeds or self._validated_at == run.progress.global_step:
            return
        before, self._validated_at = self._validated_at, run.progress.global_step
        # Training and validation may share a torchmetrics object, and must not share its samples.
        self._training_metrics = self._metric_objects()
        untouched, fed = self._training_metrics["objects"], self._training_metrics["fed"]
        objects.reset(fed)
        try:
            evaluate(run, "validation", self._val_feeds, self._leave_if_preempted)
        except _Preempted:
            self._validated_at = before
            objects.reset(objects.counts())
            objects.restore(untouched)
            objects.in_step = False
            run.call_hooks("on_validation_abort")
            raise
        finally:
            self._training_metrics = None
        objects.restore({path: state for path, state in untouched.items() if path in fed})
        self._metric_counts = {path: n for path, n in objects.counts().items() if path not in fed}

    def _leave_if_preempted(self) -> None:
        self._agree()
        if self.signal is not None:
            raise _Preempted

    @property
    def _validation_pending(self) -> bool:
        return bool(self._val_feeds) and self._validated_at is None

    def _out_of_steps(self) -> bool:
        limit = self._run.settings.max_steps
        return self._stopping or (limit is not None and self._run.progress.global_step >= limit)

    def _is_done(self) -> bool:
        limit = self._run.settings.max_epochs
        return self._out_of_steps() or (limit is not None and self._run.progress.epoch >= limit)

    def _agree(self) -> None:
        self._count(self._run.comm.reduce_values(self._steps.votes()))

    def _count(self, votes: list[float]) -> None:
        should_stop, terminated, interrupted, *keepers = votes
        self._run.keeper.count(keepers)
        self.signal = self.signal or ("termination" if terminated else "interrupt" if interrupted else None)
        if should_stop > 0 or self.signal is not None:
            self._stopping = self._run.progress.should_stop = True
