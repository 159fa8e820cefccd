"""Running a job on the CPU, to see whether it is the same run on other hardware and after a resume."""

import copy
import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from abreast.distributed.local import LocalCommunicator
from abreast.errors import AbreastError, ScheduleWarning, require_count
from abreast.session.output.terminal import warnings_shown_once
from abreast.strategies import Strategy, registry
from abreast.tools.check import causes
from abreast.tools.check.batch_order import BatchOrderProbe
from abreast.tools.check.probes import LossLinearityProbe, OptimizerProbe
from abreast.tools.check.runs import TOLERANCE, Difference, Fit, OnCopies, Runs
from abreast.tools.check.verdicts import Verdict, Verdicts
from abreast.tools.variant import without_notices
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.randomness import CPU

_STEPS_IN_A_SHORT_EPOCH = 2


def check(
    trainer: Trainer,
    model: Module,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    *,
    devices: int = 2,
    strategy: str | Strategy | None = None,
    steps: int = 6,
) -> Verdicts:
    """Check on the CPU that a job gives the same weights on one process, on several, and after a resume.

    The runs are in fresh processes, on copies, and in fp32. An exact job runs in its own precision instead, and must
    give the same bits in its weights, optimizer state and validation metrics. The verdicts are printed.

    Args:
        trainer: Gives the settings and the callbacks.
        model: The Module, as for `fit`.
        train_dataloaders: A loader or a DataModule.
        val_dataloaders: The validation loaders, a few of whose batches are compared too.
        devices: The number of CPU processes to compare with one.
        strategy: The strategy of those processes. By default, the Trainer's.
        steps: The number of updates in each run.

    Returns:
        A list with one verdict for each comparison. Its attribute `passed` is False if any comparison differs.
    """
    return run_comparisons(trainer, (model, train_dataloaders, val_dataloaders), devices, strategy, steps)


def run_comparisons(
    trainer: Trainer,
    fit: Fit,
    devices: int,
    strategy: str | Strategy | None,
    steps: int,
    built_again: tuple[Trainer, Fit] | None = None,
) -> Verdicts:
    """`built_again` is the job as a second run of its script makes it, as another rank would."""
    require_count("devices", devices, 2)
    require_count("steps", steps, 3)
    chosen = copy.copy(trainer.strategy if strategy is None else registry.resolve(strategy, "cpu"))
    if chosen.name in ("single", "xla", "xla_fsdp"):
        chosen = registry.resolve("fsdp" if chosen.name == "xla_fsdp" else "ddp")
    with (
        tempfile.TemporaryDirectory(prefix="abreast-check-") as folder,
        closing(OnCopies()) as launcher,
        without_notices(),
    ):
        runs = Runs(trainer, fit, Path(folder), chosen, launcher)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            comparisons = _Comparisons(runs, devices, steps, middle=(steps - 1) // 2)
            verdicts = Verdicts(comparisons.verdicts())
        with warnings.catch_warnings():
            # These warnings would repeat the ones above, or be about settings that are not the job's.
            warnings.simplefilter("ignore")
            if verdicts.passed and (short := comparisons.with_short_epochs()) is not None:
                pairs = zip(verdicts, short, strict=True)
                verdicts = Verdicts(new if new.same is False else old for old, new in pairs)
            halves, place, settings = runs.alone("alone", LossLinearityProbe, BatchOrderProbe, OptimizerProbe)
            verdicts += [_halves(halves), *_batches(place), *_optimizers(runs, settings, built_again)]
    for each in {str(each.message): each for each in warned}.values():
        if issubclass(each.category, ScheduleWarning):
            verdicts.append(Verdict("a schedule against its interval", False, "see below", cause=str(each.message)))
        else:
            with warnings_shown_once(LocalCommunicator(CPU), shown=True):
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    print(verdicts)
    return verdicts


@dataclasses.dataclass
class _Comparisons:
    """Compares one process with several, and a run that is resumed at step `middle` with an unbroken run."""

    runs: Runs
    devices: int
    steps: int
    middle: int
    # Added to the name of each comparison.
    condition: str = ""
    _update_size: int | None = None

    def verdicts(self) -> Iterator[Verdict]:
        try:
            unbroken, devices, seen = "several", self.devices, self._watched("several", self.devices)
        except Exception as error:
            # If one process fails too, the error is the job's own, and is raised.
            unbroken, devices, seen = "one", 1, self._watched("one", 1)
            yield _failure(self._layouts(self.runs.strategy.name), error)
        else:
            yield self._against_one(seen)
        saved = self.runs.checkpoints(unbroken)
        if (middle := min(self.middle, max(saved) - 1)) not in saved:
            yield Verdict("resumed against unbroken", None, "the job has only one step")
            return
        comparison = f"resumed at step {middle} against unbroken{self.condition}"
        try:
            resumed = self.runs.watched("resumed", devices, self.steps, middle, str(saved[middle].folder))
        except Exception as error:
            yield _failure(comparison, error)
        else:
            found = self.runs.difference(unbroken, "resumed", 0)
            yield _verdict(
                comparison,
                found,
                seen,
                resumed,
                lambda: causes.after_resuming(seen, resumed, self._repeats),
                exact=self.runs.is_exact,
            )

    def with_short_epochs(self) -> list[Verdict] | None:
        """Repeat the comparisons with short epochs, if the runs so far did not cross an epoch boundary early on."""
        own, saved = self.runs.trainer.run_config.settings, self.runs.checkpoints("several")
        if own.max_epochs == 1 or self._update_size is None or saved[min(self.middle, max(saved))].manifest["epoch"]:
            return None
        limits = {"limit_train_batches": _STEPS_IN_A_SHORT_EPOCH * self._update_size, "val_check_interval": None}
        runs = dataclasses.replace(self.runs, folder=self.runs.folder / "short", settings=limits)
        steps, middle = 3 * _STEPS_IN_A_SHORT_EPOCH, _STEPS_IN_A_SHORT_EPOCH + 1
        try:
            return list(_Comparisons(runs, self.devices, steps, middle, ", with short epochs").verdicts())
        except Exception:
            # The job cannot run with short epochs, for example because its warm-up is then longer than the run.
            return None

    def _against_one(self, several: Any) -> Verdict:
        settings = next(iter(self.runs.checkpoints("several").values())).manifest["settings"]
        self._update_size, strategy = settings["update_size"], settings["strategy"]
        one = self._watched("one", 1)
        found = self.runs.difference("one", "several", 0 if self.runs.is_exact else TOLERANCE)
        explain = functools.partial(causes.between_layouts, one, strategy=strategy, repeats=self._repeats)
        return _verdict(self._layouts(strategy), found, one, several, explain, exact=self.runs.is_exact)

    def _layouts(self, strategy: str) -> str:
        return f"1 process against {self.devices} under {strategy}{self.condition}"

    def _watched(self, name: str, devices: int) -> Any:
        # One process takes the same micro-batches for each update as the ranks did.
        same: dict[str, Any] = {"micro_batches_per_step": self._update_size, "accumulate_grad_batches": None}
        return self.runs.watched(name, devices, self.steps, self.middle, **same if self._update_size else {})

    def _repeats(self) -> bool:
        if not (self.runs.folder / "again").exists():
            self._watched("again", 1)
        return self.runs.difference("one", "again", 0)[1] is None


def _failure(comparison: str, error: Exception) -> Verdict:
    if isinstance(error, AbreastError):
        return Verdict(comparison, False, "it is refused", cause=str(error))
    return Verdict(comparison, False, "it fails", cause=f"{type(error).__name__}: {error}")


def _verdict(
    comparison: str, found: Difference, one: Any, other: Any, cause: Callable[[], str], *, exact: bool
) -> Verdict:
    gap, place = found
    if place is not None:
        detail = f"first after step {place[0]}, in {place[1]}, by {gap:.1e}"
        return Verdict(comparison, False, detail, *place, cause())
    first, second = one["metrics"], other["metrics"]
    for name in first.keys() & second.keys():
        if "val" in name and abs(first[name] - second[name]) > (0 if exact else 1e-3 * max(1, abs(first[name]))):
            digits = 17 if exact else 6
            detail = f"the weights agree, but {name} is {first[name]:.{digits}g} and {second[name]:.{digits}g}"
            advice = "a metric made from values that a hook has collected on one rank. Log them in the step."
            return Verdict(comparison, False, detail, None, name, advice)
    return Verdict(comparison, True, f"the weights are within {gap:.1e}" if gap else "bit for bit")


def _halves(found: dict[str, Any]) -> Verdict:
    comparison = "a batch against its two halves"
    if found["kind"] == "unknown":
        return Verdict(comparison, None, found["why"])
    if found["kind"] == "same":
        return Verdict(comparison, True, f"the gradients are within {found['gap']:.1e}")
    detail = f"first in step {found['step']}, in the gradient of {found['name']}, by {found['gap']:.1e}"
    return Verdict(comparison, False, detail, found["step"], found["name"], causes.OF_THE_LOSS[found["kind"]])


def _batches(place: list[int] | None) -> Iterator[Verdict]:
    if place is not None:
        detail = "first in epoch {}, batch {}".format(*place)
        yield Verdict("the batches against a for loop's", False, detail, cause=causes.OF_THE_BATCHES)


def _optimizers(runs: Runs, first: dict[str, str], built_again: tuple[Trainer, Fit] | None) -> Iterator[Verdict]:
    if built_again is not None:
        again = dataclasses.replace(runs, trainer=built_again[0], fit=built_again[1])
        (second,) = again.alone("built-again", OptimizerProbe)
        if name := next((name for name in first | second if first.get(name) != second.get(name)), None):
            detail = f"{name} is {first.get(name)}, and then {second.get(name)}"
            yield Verdict("the script against itself", False, detail, None, name, causes.OF_THE_SCRIPT)
