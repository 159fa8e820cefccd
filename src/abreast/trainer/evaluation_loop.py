"""Validation, test and prediction, with their hooks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from abreast.session import SessionCore
from abreast.session.evaluation import Evaluator
from abreast.session.state import Stage
from abreast.trainer.hooks import Hooks
from abreast.trainer.steps import TaskStep
from abreast.trainer.task import Task


def evaluate(
    session: SessionCore,
    task: Task,
    hooks: Hooks,
    stage: Literal["validation", "test"],
    check: Callable[[], None] | None = None,
) -> list[dict[str, float]]:
    """Each loader's metrics. What the hooks log is in every loader's dict. All ranks call `check` now and then."""
    logger, loaders, outer_stage = session.metric_logger, session.loaders[stage], session.state.stage
    results, of_hooks = [], logger.new_buffer()
    with logger.logging_to(of_hooks), _evaluating(session, hooks, stage) as evaluator:
        counts = logger.objects.counts()
        for index, loader in enumerate(loaders):
            result, objects = evaluator.evaluate(stage, loader, TaskStep(task, hooks, stage, index), check)
            results.append(result)
            if loader is not loaders[-1]:
                logger.objects.reset(objects)
        fed = logger.objects.updated_since(counts)
        metrics = _under_distinct_names(results)
        logger.latest.update(metrics)
        hooks.on_all_ranks(f"on_{stage}_epoch_end")
        from_hooks = logger.compute(of_hooks)
        logger.objects.reset(fed)
        if not session.state.sanity_checking:
            hooks.report(stage, metrics | from_hooks)
    hooks.on_all_ranks(f"on_{stage}_end")
    session.state.stage = outer_stage
    return [result | from_hooks for result in results]


def predict(session: SessionCore, task: Task, hooks: Hooks, *, keeps_outputs: bool) -> list[list[Any]]:
    """Each loader's outputs, in its order."""
    with _evaluating(session, hooks, "predict") as evaluator:
        outputs = [
            evaluator.predict(loader, TaskStep(task, hooks, "predict", index), keeps_outputs=keeps_outputs)
            for index, loader in enumerate(session.loaders["prediction"])
        ]
        hooks.on_all_ranks("on_predict_epoch_end")
    hooks.on_all_ranks("on_predict_end")
    session.state.stage = None
    return outputs


@contextmanager
def _evaluating(session: SessionCore, hooks: Hooks, stage: Stage) -> Iterator[Evaluator]:
    with session.evaluating(stage) as evaluator:
        hooks.on_all_ranks(f"on_{stage}_start")
        hooks.on_all_ranks(f"on_{stage}_epoch_start")
        session.metric_logger.objects.find()
        yield evaluator


def _under_distinct_names(results: list[dict[str, float]]) -> dict[str, float]:
    """All loaders' metrics in one dict. A name that several of them log gets the loader's index."""
    uses = Counter(name for result in results for name in result)
    return {
        name if uses[name] == 1 else f"{name}/dataloader_idx_{index}": value
        for index, result in enumerate(results)
        for name, value in result.items()
    }
