"""Validation, test and prediction: Lightning's own code for each batch, on the rank that has the batch."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from abreast._compat.lightning import EvaluationInternals, PredictionInternals
from abreast.data.sharded_loader import ShardedLoader
from abreast.integrations.lightning.call import Call
from abreast.integrations.lightning.data import as_one_loader, declared
from abreast.integrations.lists import GrowingLists
from abreast.session import Step
from abreast.session.state import Stage

# The output of a batch whose prediction Lightning has not kept. It is compared by value, since it travels.
_NOTHING_KEPT = "<no prediction was kept>"


class _BatchStep(Step):
    """`function` moves the batch, calls the hooks and chooses the precision, as Lightning does."""

    def __init__(
        self, call: Call, loop: Any, lists: GrowingLists, loader: int, function: Callable[[Any, int], Any]
    ) -> None:
        super().__init__(self._run, lambda batch: 1)
        self._call, self._loop, self._lists, self._loader, self._function = call, loop, lists, loader, function
        self._first = loop.batch_progress.current.ready

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        return batch

    def returns_weight(self, output: Any) -> bool:
        return False

    def _run(self, batch: Any, index: int) -> Any:
        call, progress, limits = self._call, self._loop.batch_progress, self._loop.max_batches
        if (skipped := self._first + index - progress.current.ready) > 0:
            progress.increment_by(skipped)
        progress.is_last_batch = self._loader == len(limits) - 1 and index == limits[-1] - 1
        place = call.metrics.place = self._loader, index
        if not call.run.is_alone:
            self._lists.start_batch()
        try:
            with torch.autocast(call.session.comm.device.type, enabled=False):
                return self._function(batch, index)
        finally:
            call.metrics.place = None
            if not call.run.is_alone:
                self._lists.end_batch(place, counts=not call.session.metric_logger.is_suspended)


class Evaluation:
    """The loops of a call that do not train."""

    def __init__(self, call: Call) -> None:
        self._call, self._session = call, call.session
        # For each purpose, the combined loader whose parts the Session has opened.
        self._opened: dict[str, Any] = {}
        # All ranks call it now and then during a validation in a fit.
        self.check: Callable[[], None] | None = None

    def evaluate(self, loop: Any) -> list[dict[str, Any]]:
        call, own = self._call, EvaluationInternals(loop)
        stage: Stage = "test" if call.trainer.testing else "validation"
        loop.setup_data()
        if loop.skip:
            return []
        call.refuse_iterator_step(f"{stage}_step")
        loop.restarting = False
        loop.reset()
        is_split = call.trainer.strategy.is_data_split
        parts = own.loader.flattened if own.is_sequential else [as_one_loader(own.loader, is_split=False)]
        loaders = self._open(stage, own.loader, [declared(part, is_split=is_split) for part in parts])
        state, lists = self._session.train_state, call.growing_lists(stage)
        self._session.engine.settle()
        with nullcontext() if state is None else state.modes_kept():
            with call.together(f"on_{stage}_start"):
                loop.on_run_start()
            self._session.metric_logger.objects.find()
            for index, loader in enumerate(loaders):
                if self._limit(loader, loop.max_batches[index] if own.is_sequential else math.inf):
                    self._evaluate_loader(stage, loop, loader, index, lists)
            loop.on_iteration_done()
            with call.with_whole(lists):
                results: list[dict[str, Any]] = loop.on_run_end()
        return results

    def predict(self, loop: Any) -> Any:
        call, own, trainer = self._call, PredictionInternals(loop), self._call.trainer
        loop.setup_data()
        if loop.skip:
            return None
        call.refuse_iterator_step("predict_step")
        loop.reset()
        parts = [declared(part, is_split=trainer.strategy.is_data_split) for part in own.loader.flattened]
        lists = call.growing_lists("predict")
        with call.together("on_predict_start"):
            loop.on_run_start()
        for index, loader in enumerate(self._open("prediction", own.loader, parts)):
            if self._limit(loader, loop.max_batches[index]):
                self._predict_loader(loop, loader, index, lists)
        with call.with_whole(lists) as joined, call.together("on_predict_end"):
            # Rank 0 has all predictions, so a writer runs there alone, unless it has collected some for the script.
            writers = [each for each in trainer.callbacks if isinstance(each, call.pl.callbacks.BasePredictionWriter)]
            spare = [] if trainer.is_global_zero else [each for each in writers if each not in joined]
            callbacks, trainer.callbacks = trainer.callbacks, [each for each in trainer.callbacks if each not in spare]
            try:
                predictions = loop.on_run_end()
            finally:
                trainer.callbacks = callbacks
        return predictions

    def _evaluate_loader(self, stage: Stage, loop: Any, loader: ShardedLoader, index: int, lists: GrowingLists) -> None:
        call, own, logs = self._call, EvaluationInternals(loop), self._call.internals.logs
        step = _BatchStep(call, loop, lists, index, lambda batch, place: own.step(batch, place, index, None))
        seen, is_sanity_check = own.batches_seen[index], call.trainer.sanity_checking
        call.run.evaluator.evaluate(stage, loader, step, self.check)
        if not call.run.is_alone:
            reports, counts = call.exchange(own.batches_seen[index] - seen)
            logs.on_batch_start(None, index if own.is_sequential and loop.num_dataloaders > 1 else None)
            for place, records in call.metrics.batches_in_order(reports).items():
                call.metrics.replay(place, records)
                logs.on_batch_end()
                if not is_sanity_check:
                    logs.update_eval_step_metrics(seen + place[1])
            own.batches_seen[index], own.has_run = seen + sum(counts), not is_sanity_check
            self._fill_progress_bar(stage, sum(counts), index)
        own.end_loader()

    def _predict_loader(self, loop: Any, loader: ShardedLoader, index: int, lists: GrowingLists) -> None:
        own, indices = PredictionInternals(loop), loop.epoch_batch_indices
        kept = own.predictions[index]

        def predict_batch(batch: Any, place: int) -> Any:
            own.step(batch, place, index, None)
            return kept.pop() if kept else _NOTHING_KEPT

        outputs = self._call.run.evaluator.predict(loader, _BatchStep(self._call, loop, lists, index, predict_batch))
        kept += [output for output in outputs if not (isinstance(output, str) and output == _NOTHING_KEPT)]
        read: list[Any] = indices[index] if self._session.comm.topology.reports else []
        shares = self._session.comm.all_gather_object(read)
        if self._session.comm.topology.data_size > 1:
            self._fill_progress_bar("predict", len(outputs), index)
            shares = [share for share in shares if share]
            indices[index] = [share[n] for n in range(len(outputs)) for share in shares if n < len(share)]

    def _fill_progress_bar(self, stage: str, batches: int, loader: int) -> None:
        """It has seen only rank 0's batches."""
        if batches and (bar := self._call.trainer.progress_bar_callback) and self._call.trainer.is_global_zero:
            self._call.hooks.of_callbacks(f"on_{stage}_batch_end", None, None, batches - 1, loader, callbacks=[bar])

    def _open(self, purpose: str, combined: Any, parts: list[Iterable[Any]]) -> list[ShardedLoader]:
        if self._opened.get(purpose) is not combined:
            for earlier in self._session.loaders.get(purpose, ()):
                earlier.close()
            self._opened[purpose] = combined
            self._session.open_loaders(parts, purpose)
        return self._session.loaders[purpose]

    def _limit(self, loader: ShardedLoader, batches: float) -> bool:
        """False if the loader is to give no batch. Lightning has counted those of one process."""
        if loader.split:
            (batches,) = self._session.comm.reduce_values([batches * self._session.comm.topology.data_size], "max")
        loader.limit = None if math.isinf(batches) else int(batches)
        return batches > 0
