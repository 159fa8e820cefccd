"""One pass of a user's step over one micro-batch."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.errors import ConfigurationError
from abreast.session.run import Run
from abreast.session.state import Stage
from abreast.trainer.module import Module, overrides
from abreast.utils.heartbeat import heartbeat
from abreast.utils.nested import on_host
from abreast.utils.randomness import Seeds, seed_torch
from abreast.utils.samples import count_samples

STEP_NAMES: dict[Stage, str] = {
    "train": "training_step",
    "validation": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


def bound_step(module: Module, stage: Stage, loader_index: int = 0) -> Callable[[Any, int], Any]:
    """The user's step as a function of `(batch, batch_idx)`, whichever of the arguments it takes."""
    name = STEP_NAMES[stage]
    step: Callable[..., Any] = getattr(module, name)
    if not overrides(module, name) and (stage != "predict" or not overrides(module, "forward")):
        raise ConfigurationError(
            f"{type(module).__name__} has {stage} data but no {name}(self, batch, batch_idx). Define it."
        )
    if stage != "train" and _accepts(step, 3):
        return lambda batch, index: step(batch, index, loader_index)
    if _accepts(step, 2):
        return step
    if _accepts(step, 1):
        return lambda batch, index: step(batch)
    advice = " To step several optimizers in turn, set automatic_optimization = False." if stage == "train" else ""
    raise ConfigurationError(f"{name}{inspect.signature(step)} must take (batch, batch_idx).{advice}")


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def returns_weight(output: Any) -> bool:
    return type(output) is not Tensor and isinstance(output, Mapping) and "weight" in output and "loss" in output


def _as_weight(weight: Any, source: str, micro: MicroBatch) -> float:
    try:
        number = float(weight.detach() if isinstance(weight, Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigurationError(
            f"{source} {weight!r} for batch {micro.index}. It must be one finite number, 0 or more: how many samples "
            "or tokens the loss is a mean over."
        )
    return number


class _Steps:
    def __init__(self, run: Run, stage: Stage, seeds: Seeds, loader_index: int = 0) -> None:
        self._run = run
        self._seeds = seeds
        self._step = run.module._around(stage, bound_step(run.module, stage, loader_index))
        self._loader_index = loader_index
        self._start_hook, self._end_hook = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        self._hook_extras = () if stage == "train" else (loader_index,)
        self._reads_weight = stage != "predict" and run.module._reads_returned_weight
        self._own_weight = overrides(run.module, "batch_weight")
        self._unfinished: tuple[Any, Any, MicroBatch] | None = None
        self.epoch = 0

    def weigh(self, update: GlobalBatch) -> None:
        for micro in update.micro_batches:
            if not self._own_weight:
                micro.weight = count_samples(micro.batch, micro.samples)
                continue
            micro.weight = _as_weight(self._run.module.batch_weight(micro.batch), "batch_weight gave", micro)

    def finish(self) -> None:
        """Call the end hook of the latest micro-batch, if it is still due."""
        if self._unfinished is not None:
            (output, batch, micro), self._unfinished = self._unfinished, None
            self._run.book.weight = micro.weight
            self._run.hooks(self._end_hook, output, batch, micro.index, *self._hook_extras)

    def _call(self, micro: MicroBatch) -> Any:
        run = self._run
        heartbeat.beats += 1
        self._seeds.apply("step", self.epoch, micro.index, micro.shard_id, device=run.engine.device)
        batch = run.module._deliver(micro.batch, run.engine.prepare_batch, self._loader_index, micro.index)
        if micro.is_padding:
            with run.book.suspended():
                return run.engine.call_step(self._step, batch, micro.index)
        run.book.weight = micro.weight
        entries = run.book.buffer.entries if run.book.buffer else []
        logged_before = len(entries)
        run.hooks(self._start_hook, batch, micro.index, *self._hook_extras)
        output = run.engine.call_step(self._step, batch, micro.index)
        if self._reads_weight and returns_weight(output):
            self._take_weight(output["weight"], micro, entries, logged_before)
        self._unfinished = output, batch, micro
        return output

    def _take_weight(self, weight: Any, micro: MicroBatch, entries: list[Any], first: int) -> None:
        """It takes the place of `batch_weight`, also for what the step has logged with no `batch_size`."""
        default, micro.weight = micro.weight, _as_weight(weight, "The step returned the weight", micro)
        entries[first:] = [(name, value, micro.weight if w is default else w) for name, value, w in entries[first:]]


class TrainingSteps(_Steps):
    def __init__(self, run: Run, seeds: Seeds) -> None:
        super().__init__(run, "train", seeds)
        self._automatic = run.module.automatic_optimization
        self.reads_gradients = run.hooks.has("on_before_optimizer_step")

    def run(self, micro: MicroBatch) -> Tensor | None:
        # Before the count, so that what the previous micro-batch's hook logs is not taken for this one's.
        self.finish()
        entries = self._run.book.buffer.entries if self._run.book.buffer else []
        logged_before = len(entries)
        output = self._call(micro)
        if output is None and self._automatic:
            # A batch is often skipped because of the NaN that it has just logged.
            entries[logged_before:] = [entry for entry in entries[logged_before:] if math.isfinite(entry[1])]
        loss = output.get("loss", output) if isinstance(output, Mapping) else output
        if loss is None or (isinstance(loss, Tensor) and loss.numel() == 1):
            return loss
        if not self._automatic:
            return None
        if isinstance(loss, Mapping):
            got = f"a dict with the keys {list(loss)}"
        else:
            got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigurationError(
            f"training_step returned {got}. Return the mean loss as a one-element tensor, {{'loss': loss}}, "
            "or None to skip the batch."
        )

    def _take_weight(self, weight: Any, micro: MicroBatch, entries: list[Any], first: int) -> None:
        if not self._automatic:
            raise ConfigurationError(
                "training_step returns a 'weight', but under manual optimization the backward pass has run by then. "
                "Define batch_weight(self, batch), and leave the key out."
            )
        super()._take_weight(weight, micro, entries, first)

    def votes(self) -> list[float]:
        progress = self._run.progress
        wishes = progress.should_stop, "termination" in progress.signals, "interrupt" in progress.signals
        return [*map(float, wishes), *self._run.keeper.votes()]

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        run = self._run
        if not self._automatic:
            # In the middle of the user's step, whose random draws must go on undisturbed.
            run.hooks("on_before_optimizer_step", optimizer)
            return
        run.call_hooks("on_before_optimizer_step", optimizer)
        # An optimizer that adds noise must add the same on every rank.
        place = run.progress.global_step, run.optimization.optimizers.index(optimizer)
        seed_torch(self._seeds.value("optimizer", *place), run.engine.device)


class EvaluationSteps(_Steps):
    def run(self, micro: MicroBatch) -> None:
        self._call(micro)
        self.finish()


class PredictionSteps(_Steps):
    def __init__(self, run: Run, seeds: Seeds, loader_index: int, *, keeps: bool) -> None:
        super().__init__(run, "predict", seeds, loader_index)
        self._keeps = keeps
        # Each micro-batch's index, lane and size, and its output.
        self.outputs: list[tuple[int, int, int, Any]] = []

    def run(self, micro: MicroBatch) -> None:
        output = self._call(micro)
        self.finish()
        if self._keeps and not micro.is_padding:
            self.outputs.append((micro.index, micro.shard_id, micro.samples or 0, on_host(output)))
