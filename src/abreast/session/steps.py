"""Running a step function on one micro-batch. Engines call back into this, since they own the order of passes."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.engine.base import Engine
from abreast.errors import ConfigurationError
from abreast.metrics.logger import MetricLogger
from abreast.session.state import RunState
from abreast.utils.heartbeat import heartbeat
from abreast.utils.nested import cloned, on_host
from abreast.utils.randomness import Seeds, seed_torch
from abreast.utils.samples import count_samples
from abreast.utils.spans import span


class EndOfPass(BaseException):
    """Leaves a step function early, past any `except Exception` in it. Its argument is the pass's loss, or None."""


class Step:
    """A function of one micro-batch. A subclass adds work around it, as the Trainer does its hooks.

    Args:
        function: Takes the batch and its index. In training it returns the mean loss, a dict with that under
            "loss", or None to skip the batch.
        weight: Takes the batch, before it moves to the device, and says what the loss is a mean over.

    Examples:
        >>> class Announced(abreast.session.Step):
        ...     def on_start(self, batch, index):
        ...         print("micro-batch", index)
        >>> model = nn.Linear(8, 1)
        >>> step = Announced(lambda batch, index: mse_loss(model(batch[0]), batch[1]))
        >>> step.on_start(dataset[:4], 0)  # A Session makes these calls for each micro-batch.
        micro-batch 0
        >>> step.function(dataset[:4], 0).shape
        torch.Size([])
    """

    # How messages refer to `function` and `weight`.
    name, weight_name = "The step function", "weight"
    # Whether `function` calls backward and steps the optimizers itself.
    is_manual = False
    # Whether `on_gradients` may read the gradients, and whether `on_end` may run the model.
    reads_gradients = has_end_hook = False

    def __init__(self, function: Callable[[Any, int], Any], weight: Callable[[Any], Any] | None = None) -> None:
        self.function, self.weight = function, weight

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        return to_device(batch)

    def returns_weight(self, output: Any) -> bool:
        """Whether `output["weight"]` takes the place of `weight`."""
        return type(output) is not Tensor and isinstance(output, Mapping) and "weight" in output and "loss" in output

    def on_start(self, batch: Any, index: int) -> None:
        """Before `function`, on the rank that has the micro-batch."""

    def on_end(self, output: Any, batch: Any, index: int) -> None:
        """Called after `function` and backward. For a rank's last micro-batch of an update, after `on_stepped`."""

    def on_gradients(self, optimizer: Optimizer) -> None:
        """On every rank, with the update's unclipped gradient in place."""

    def on_stepped(self) -> None:
        """On every rank, once the update has been counted."""


class StepRunner:
    """Seeds the generators for a micro-batch, moves it to the device, and calls the step."""

    def __init__(self, engine: Engine, metrics: MetricLogger, seeds: Seeds) -> None:
        self._engine, self._metrics, self._seeds = engine, metrics, seeds
        self._unfinished: tuple[Any, Any, MicroBatch] | None = None
        self.step = Step(lambda batch, index: None)
        # Together with a micro-batch's index, these decide its noise. `repeat` is empty in the first pass over it.
        self.epoch = 0
        self.repeat: tuple[int, ...] = ()

    def start(self, batch: GlobalBatch, step: Step) -> None:
        """Weigh the micro-batches that `step` is about to run on."""
        self.step = step
        for micro in batch.micro_batches:
            if step.weight is None:
                micro.weight = count_samples(micro.batch, micro.samples)
            else:
                micro.weight = _as_weight(step.weight(micro.batch), f"{step.weight_name} gave", micro)

    def mark_in_step(self, in_step: bool) -> None:
        """Whether the code that follows runs only on the ranks that have a micro-batch."""
        self._engine.in_step = self._metrics.objects.in_step = in_step

    def end_passes(self) -> None:
        """All ranks call this after a global batch's last step and batch hook."""
        self._metrics.objects.join_passes()
        self.mark_in_step(False)

    def finish(self) -> None:
        """Call `on_end` for the latest micro-batch, if that is still due."""
        if self._unfinished is not None:
            (output, batch, micro), self._unfinished = self._unfinished, None
            self._metrics.weight = micro.weight
            self.step.on_end(output, batch, micro.index)

    def close(self) -> None:
        """The step refers to the model, and the latest output to its graph."""
        self.step, self._unfinished = Step(lambda batch, index: None), None

    @span("step")
    def _call(self, micro: MicroBatch) -> Any:
        engine, metrics, step = self._engine, self._metrics, self.step
        heartbeat.beats += 1
        metrics.objects.next_pass()
        batch = self._prepare(micro, micro.batch)
        if micro.is_padding:
            with metrics.suspended():
                return engine.call_step(self._function, batch, micro.index)
        metrics.weight = micro.weight
        entries = metrics.buffer.entries if metrics.buffer else []
        logged_before = len(entries)
        self._start(micro, batch)
        if micro.runs_again:
            micro.started = cloned(batch)
            with metrics.suspended():
                return engine.call_step(self._function, batch, micro.index)
        output = engine.call_step(self._function, batch, micro.index)
        if step.returns_weight(output):
            # Also for what the step has logged with no weight of its own.
            default, micro.weight = micro.weight, _as_weight(output["weight"], "The step returned the weight", micro)
            logged = entries[logged_before:]
            entries[logged_before:] = [(name, value, micro.weight if w is default else w) for name, value, w in logged]
        self._unfinished = output, batch, micro
        return output

    def _prepare(self, micro: MicroBatch, batch: Any) -> Any:
        engine = self._engine
        self._seeds.apply("step", self.epoch, micro.index, micro.shard_id, *self.repeat, device=engine.device)
        # Even if the result is not needed, since a transfer hook may draw random numbers.
        batch = self.step.transfer(batch, micro.index, engine.prepare_batch)
        return batch if micro.started is None else cloned(micro.started)

    def _start(self, micro: MicroBatch, batch: Any) -> None:
        if micro.started is None:
            self.step.on_start(batch, micro.index)

    def _function(self, batch: Any, index: int) -> Any:
        return self.step.function(batch, index)


class TrainingRunner(StepRunner):
    """What an engine knows as `TrainingSteps`."""

    def __init__(
        self, engine: Engine, metrics: MetricLogger, seeds: Seeds, state: RunState, optimizers: list[Optimizer]
    ) -> None:
        super().__init__(engine, metrics, seeds)
        self._state, self.optimizers = state, optimizers
        self.reads_gradients = False
        # Gives this rank's numbers that are to be summed along with the gradients.
        self.signals: Callable[[], list[float]] = list
        self.is_in_function = False
        # Whether `EndOfPass` has ended one of this update's passes. This rank then runs no more of them.
        self.was_ended = False
        # Whether to copy each batch, in case its pass is ended after it has changed the batch.
        self.keeps_batch = False
        self._has_ended = False
        self._kept: Any = None
        # Places in the buffer of logged values: where this update's begin, and those of the latest start hook.
        self._logged_before = 0
        self._logged_by_hook = 0, 0

    def start(self, batch: GlobalBatch, step: Step) -> None:
        super().start(batch, step)
        self._logged_before = len(self._entries)

    def run(self, micro: MicroBatch) -> Tensor | None:
        if self.was_ended:
            return None
        # Before the count, so that what the previous micro-batch's hook logs is not taken for this one's.
        self.finish()
        entries = self._entries
        logged_before = len(entries)
        output = self._call(micro)
        kept, self._kept = self._kept, None
        if self._has_ended:
            micro.started = self._unfinished[1] if kept is None and self._unfinished else kept
            self.was_ended, self._has_ended, self._unfinished = True, False, None
            return None
        if output is None and not self.step.is_manual:
            # A batch is often skipped because of the NaN that it has just logged.
            entries[logged_before:] = [entry for entry in entries[logged_before:] if math.isfinite(entry[1])]
        loss = output.get("loss", output) if type(output) is not Tensor and isinstance(output, Mapping) else output
        if loss is None or (isinstance(loss, Tensor) and loss.numel() == 1):
            return loss
        if self.step.is_manual:
            return None
        if isinstance(loss, Mapping):
            got = f"a dict with the keys {list(loss)}"
        else:
            got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ConfigurationError(
            f"{self.step.name} returned {got}. Return the mean loss as a one-element tensor, {{'loss': loss}}, "
            "or None to skip the batch."
        )

    def run_again(self, micro: MicroBatch) -> Tensor | None:
        """A pass with no batch hooks, on a copy of the batch. Returns the loss that `EndOfPass` carries, if any."""
        heartbeat.beats += 1
        output = self._engine.call_step(self._function, self._prepare(micro, cloned(micro.batch)), micro.index)
        has_ended, self._has_ended = self._has_ended, False
        return output if has_ended else None

    def take_back_passes(self) -> None:
        """Forget what this update's passes have logged. The start hook of an ended pass is not called again."""
        of_hook = self._entries[slice(*self._logged_by_hook)] if self.was_ended else []
        self._entries[self._logged_before :] = of_hook
        self._metrics.objects.join_passes()
        self.was_ended, self._unfinished = False, None

    def votes(self) -> list[float]:
        """Infinite if a pass was ended, which tells all ranks so. The update is then run again, and votes again."""
        signals = self.signals()
        return [math.inf] * len(signals) if self.was_ended else signals

    def end_round(self) -> None:
        pass

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.step.on_gradients(optimizer)
        # A manual step is still running, and its random draws must go on undisturbed.
        if not self.step.is_manual:
            # An optimizer that adds noise must add the same on every rank.
            place = self._state.global_step, self.optimizers.index(optimizer)
            seed_torch(self._seeds.value("optimizer", *place), self._engine.device)

    def close(self) -> None:
        super().close()
        self.signals = list

    @property
    def _entries(self) -> list[Any]:
        return self._metrics.buffer.entries if self._metrics.buffer else []

    def _start(self, micro: MicroBatch, batch: Any) -> None:
        before = len(self._entries)
        super()._start(micro, batch)
        self._logged_by_hook = before, len(self._entries)
        if self.keeps_batch:
            # Most steps never need the copy, so a container that cannot be rebuilt must not fail them.
            with suppress(Exception):
                self._kept = cloned(batch)

    def _function(self, batch: Any, index: int) -> Any:
        # Caught in here, so that the engine's wrappers see a forward pass that has returned.
        self.is_in_function = True
        try:
            return self.step.function(batch, index)
        except EndOfPass as end:
            self._has_ended = True
            return end.args[0]
        finally:
            self.is_in_function = False


class EvaluationRunner(StepRunner):
    def __init__(self, engine: Engine, metrics: MetricLogger, seeds: Seeds, *, keeps_outputs: bool = False) -> None:
        super().__init__(engine, metrics, seeds)
        self._keeps_outputs = keeps_outputs
        # Each micro-batch's index, shard and size, and its output.
        self.outputs: list[tuple[int, int, int, Any]] = []

    def run(self, micro: MicroBatch) -> None:
        output = self._call(micro)
        self.finish()
        if self._keeps_outputs and not (micro.is_padding or micro.runs_again):
            self.outputs.append((micro.index, micro.shard_id, micro.samples or 0, on_host(output)))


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
