"""Putting a strategy through the cases."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from abreast.errors import AbreastWarning, require_choice
from abreast.session import Session
from abreast.strategies import Strategy
from abreast.testing.cases import BATCH_SIZE, CASES, Case
from abreast.testing.ranks import run_ranks
from abreast.testing.reference import Result, plain_run
from abreast.testing.tasks import Regression
from abreast.trainer.trainer import Trainer

_EPOCHS = 2
_LOOPS = ("trainer", "session")
_QUIET: dict[str, Any] = {"seed": 0, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def check_conformance(
    strategy: str | Strategy,
    case: str | Iterable[str],
    ranks: int,
    *,
    tolerance: float = 1e-5,
    through: str | Iterable[str] = "trainer",
    **trainer_options: Any,
) -> None:
    """Assert that weights, metrics and predictions on fresh processes are those of a plain loop.

    Args:
        strategy: A name, or a Strategy object.
        case: A name in `CASES`, or several, which then run one after another on the same processes.
        ranks: How many processes to start.
        tolerance: The largest absolute difference that passes.
        through: "trainer", "session" for a hand-written `Session` loop, or both.
        trainer_options: Further arguments for the Trainer or the Session.
    """
    names, loops = ([given] if isinstance(given, str) else list(given) for given in (case, through))
    for loop in loops:
        require_choice("through", loop, _LOOPS)
    runs, options = list(itertools.product(names, loops)), {"accelerator": "cpu", **trainer_options}
    limits: dict[str, Any] = {"timeout": 80 + 10 * len(runs), "on_gpus": options["accelerator"] == "cuda"}
    by_rank = run_ranks(_run_cases, ranks, strategy, runs, options, **limits)
    failures = []
    for run, results in zip(runs, zip(*by_rank, strict=True), strict=True):
        try:
            _compare(_label(*run), results, tolerance)
        except AssertionError as error:
            failures.append(str(error))
    if failures:
        raise AssertionError("\n\n".join(failures))


def _label(case: str, loop: str) -> str:
    return case if loop == "trainer" else f"{case}, through a Session"


def _compare(case: str, results: Sequence[tuple[Result, Result | None]], tolerance: float) -> None:
    found, expected = results[0]
    assert expected is not None

    def require_close(what: str, actual: Any, wanted: Any, limit: float) -> None:
        torch.testing.assert_close(
            actual, wanted, rtol=0, atol=limit, check_dtype=False, msg=lambda text: f"{case}: {what}: {text}"
        )

    require_close("global_step", found.steps, expected.steps, 0)
    require_close("weights", dict(found.weights), dict(expected.weights), tolerance)
    require_close("metrics", found.metrics, expected.metrics, tolerance)
    require_close("predictions", found.predictions, expected.predictions, tolerance)
    for rank, (other, _) in enumerate(results[1:], start=1):
        require_close(f"what rank {rank} sees", vars(other), {**vars(found), "weights": {}}, 0)


def _run_cases(strategy: str | Strategy, runs: list[tuple[str, str]], options: dict[str, Any]) -> list[Any]:
    results = []
    for name, loop in runs:
        try:
            results.append(_run_case(strategy, name, loop, options))
        except Exception as error:
            raise AssertionError(f"{_label(name, loop)}: {error}") from error
    return results


def _run_case(strategy: str | Strategy, name: str, loop: str, options: dict[str, Any]) -> tuple[Result, Result | None]:
    case = CASES[name]
    warnings.simplefilter("ignore", AbreastWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if case.seeded:
        torch.manual_seed(0)
    else:
        # An earlier case has seeded all ranks alike.
        torch.seed()
    task = case.task()
    twin = copy.deepcopy(task)
    trainer = _trainer(case, strategy=strategy, **options)
    place = trainer.data_rank, trainer.data_world_size
    train, validation = case.train(*place), case.validation(*place)
    if loop == "trainer":
        found = _run_trainer(trainer, task, train, validation)
    else:
        found = _run_session(task, train, validation, strategy=strategy, **case.options, **options)
    if not trainer.is_global_zero:
        return found, None
    if case.alone is not None:
        alone = _trainer(case, strategy="single", accelerator=options["accelerator"])
        return found, _run_trainer(alone, twin, case.alone(), case.validation(0, 1))
    places = [(rank, trainer.data_world_size) for rank in range(trainer.data_world_size)] if case.split else [(0, 1)]
    trains, validations = [case.train(*p) for p in places], [case.validation(*p) for p in places]
    update_size = case.options.get("micro_batches_per_step") or case.options["global_batch_size"] // BATCH_SIZE
    return found, plain_run(twin, trains, validations, _EPOCHS, update_size, case.options.get("gradient_clip_val"))


def _trainer(case: Case, **options: Any) -> Trainer:
    return Trainer(max_epochs=_EPOCHS, **_QUIET, **case.options, **options)


def _run_trainer(trainer: Trainer, task: Regression, train: Iterable[Any], validation: Iterable[Any]) -> Result:
    trainer.fit(task, train, validation)
    metrics = dict(trainer.callback_metrics)
    weights = trainer.full_state_dict()
    (again,) = trainer.validate(task, validation)
    assert again == {name: metrics[name] for name in again}, f"validate gives {again}, but fit gave {metrics}"
    return Result(dict(weights), trainer.global_step, metrics, trainer.predict(task, validation))


def _run_session(
    task: Regression,
    train: Iterable[Any],
    validation: Iterable[Any],
    gradient_clip_val: float | None = None,
    **options: Any,
) -> Result:
    """The task serves as a plain `nn.Module` here."""

    def train_on(batch: Any) -> Any:
        run.log("loss", loss := task.loss(batch, run.batch_index))
        return loss

    def validate_on(batch: Any) -> dict[str, Any]:
        loss = task.criterion(task(batch[0]), batch)
        run.log("rows", len(batch[2]), reduce_fx="sum")
        run.log("last_row", batch[2].max(), reduce_fx="max")
        return {"val_loss": loss}

    with Session(**_QUIET, **options) as run:
        configured = run.setup_model(task).configure_optimizers()
        optimizer, scheduler = run.setup_optimizer(configured["optimizer"]), configured["lr_scheduler"]["scheduler"]
        run.track(scheduler=scheduler)
        for batch in run.setup_loader(train, weight=task.batch_weight).until(epoch=_EPOCHS):
            run.forward_backward(batch, train_on)
            run.optimizer_step(optimizer, max_norm=gradient_clip_val)
            scheduler.step()
        run.evaluate(validation, validate_on, weight=task.batch_weight)
        predictions = run.predict(validation, lambda batch: task(batch[0]))
        return Result(dict(run.full_state_dict()), run.step, dict(run.metrics), predictions)
