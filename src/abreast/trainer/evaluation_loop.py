"""Validation, test and prediction."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal

import torch

from abreast.data.sharded_loader import ShardedLoader
from abreast.data.slices import join_slices
from abreast.errors import warn
from abreast.session.run import Run
from abreast.session.state import Stage
from abreast.session.steps import EvaluationSteps, PredictionSteps
from abreast.utils.modes import evaluating

# How many logged values may wait before they are added up, which keeps memory flat.
_BUFFERED_VALUES = 4096
_ROUNDS_BETWEEN_CHECKS = 16


def evaluate(
    run: Run, stage: Literal["validation", "test"], feeds: list[ShardedLoader], check: Callable[[], None] | None = None
) -> list[dict[str, float]]:
    """Each loader's metrics. What the hooks log is in every loader's dict. All ranks call `check` now and then."""
    book, objects = run.book, run.book.objects
    results = []
    in_hooks, outer_stage = book.new_buffer(), run.progress.stage
    with run.logging_to(in_hooks), _stage(run, stage):
        counts = objects.counts()
        for index, feed in enumerate(feeds):
            buffer = book.new_buffer()
            with run.logging_to(buffer):
                _run_pass(run, stage, feed, EvaluationSteps(run, stage, feed.seeds, index), check)
            results.append(book.compute(buffer))
            if feed is not feeds[-1]:
                objects.reset(buffer.metric_paths().values())
        fed = objects.updated_since(counts)
        metrics = _under_distinct_names(results)
        book.latest.update(metrics)
        run.call_hooks(f"on_{stage}_epoch_end")
        from_hooks = book.compute(in_hooks)
        objects.reset(fed)
        if not run.progress.sanity_checking:
            run.report(stage, metrics | from_hooks)
    run.call_hooks(f"on_{stage}_end")
    run.progress.stage = outer_stage
    return [result | from_hooks for result in results]


def predict(run: Run, feeds: list[ShardedLoader], *, keeps: bool) -> list[list[Any]]:
    """Each loader's outputs, in its order."""
    results = []
    with run.logging_to(None):
        with _stage(run, "predict"):
            for index, feed in enumerate(feeds):
                steps = PredictionSteps(run, feed.seeds, index, keeps=keeps)
                _run_pass(run, "predict", feed, steps)
                results.append(_gather(run, steps))
            run.call_hooks("on_predict_epoch_end")
        run.call_hooks("on_predict_end")
    run.progress.stage = None
    return results


@contextmanager
def _stage(run: Run, stage: Stage) -> Iterator[None]:
    run.progress.stage = stage
    run.training_modes = {name: layer.training for name, layer in run.module.named_modules()}
    with ExitStack() as stack, evaluating(run.module), torch.no_grad():
        stack.callback(setattr, run, "training_modes", None)
        run.call_hooks(f"on_{stage}_start")
        run.call_hooks(f"on_{stage}_epoch_start")
        run.book.objects.find()
        yield


def _run_pass(
    run: Run,
    stage: Stage,
    feed: ShardedLoader,
    steps: EvaluationSteps | PredictionSteps,
    check: Callable[[], None] | None = None,
) -> None:
    size = run.comm.topology.data_size
    buffer = run.book.buffer
    # Always epoch 0: two evaluations of the same weights then give the same figures.
    with closing(feed.updates(0, size)) as updates:
        first = list(itertools.islice(updates, 1))
        if not first:
            warn(
                f"The {feed.name} loader gave no batches, so it has no results. A generator can be read only once: "
                "use a DataLoader, or another object that starts again in __iter__."
            )
        total = feed.count_updates(size)
        for watcher in run.watchers:
            watcher.pass_started(stage, total)
        run.book.objects.in_step = run.engine.in_step = True
        for count, update in enumerate(itertools.chain(first, updates), start=1):
            if check is not None and count % _ROUNDS_BETWEEN_CHECKS == 0:
                check()
            if buffer is not None:
                steps.weigh(update)
                if len(buffer.entries) > _BUFFERED_VALUES:
                    buffer.accumulate()
            run.engine.evaluate(update, steps)
            for watcher in run.watchers:
                watcher.advanced(None)
        run.book.objects.in_step = run.engine.in_step = False
    for watcher in run.watchers:
        watcher.pass_ended()


def _under_distinct_names(results: list[dict[str, float]]) -> dict[str, float]:
    """All loaders' metrics in one dict. A name that several of them log gets the loader's index."""
    uses = Counter(name for result in results for name in result)
    return {
        name if uses[name] == 1 else f"{name}/dataloader_idx_{index}": value
        for index, result in enumerate(results)
        for name, value in result.items()
    }


def _gather(run: Run, steps: PredictionSteps) -> list[Any]:
    topology = run.comm.topology
    shares = run.comm.all_gather_object(steps.outputs if topology.reports else [])
    outputs = sorted(itertools.chain(*shares), key=lambda output: output[:2])
    if topology.slice_count == 1:
        return [output for *_, output in outputs]
    batches = (list(slices) for _, slices in itertools.groupby(outputs, key=lambda output: output[0]))
    return [join_slices([s[3] for s in slices], [s[2] for s in slices]) for slices in batches]
