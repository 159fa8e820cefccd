"""The passes of an update whose step calls `across_batch`.

1. A first pass over each micro-batch ends at the call, and the ranks join the rows.
2. The update's own passes start from the same seeds. The call returns all rows, with a graph for the micro-batch's own.
3. If the rows' gradients are then incomplete, one more pass up to the call adds the rest. See `gradients.py`.

Nothing says beforehand that a step makes the call. The first call ends its pass, so the update comes out empty, and is
then run again in this way. A step that makes several calls gets a first pass for each.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._compat.autograd import is_in_backward, is_in_function_forward
from abreast._compat.dtensor import is_distributed
from abreast.config import Settings
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine, Status, StepResult
from abreast.engine.padding import BufferSnapshot, ModuleSnapshot, running_statistics
from abreast.errors import ConfigurationError, TrainingError, inexact
from abreast.metrics.logger import MetricLogger
from abreast.session.across_batch.gradients import LossSeed, RowGradients
from abreast.session.across_batch.rows import JoinedRows
from abreast.session.steps import EndOfPass, TrainingRunner
from abreast.utils.nested import cloned
from abreast.utils.optimizers import parameters_of
from abreast.utils.spans import span

Rows = tuple[Tensor, ...]
# Quantised weights are often buffers, and a copy of those might not fit.
_LARGEST_COPIED_BUFFER = 1 << 16


@dataclass
class _Pass:
    """One run of the step on a micro-batch."""

    micro: MicroBatch
    # For an extra pass: the number of the call that ends it, and what makes its loss from that call's rows.
    last_call: int | None = None
    at_last_call: Callable[[MicroBatch, Rows], Tensor | None] | None = None
    calls: int = 0
    # For the update's own passes: whether it is this rank's last, and what takes back its writes after the last call.
    is_last_here: bool = False
    snapshot: BufferSnapshot | ModuleSnapshot | None = None
    seed: LossSeed = field(default_factory=LossSeed)


@dataclass
class _Steps:
    """`TrainingSteps` for the passes here."""

    run: Callable[[MicroBatch], Tensor | None]
    end_round: Callable[[], None]
    votes: Callable[[], list[float]] = list
    reads_gradients: bool = False

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        raise AssertionError("These passes step no optimizer.")


@span("purpose", "across_batch")
class AcrossBatch:
    """Runs the engine's passes for a `Stepper`. It adds nothing to them until a step calls `join`."""

    def __init__(
        self, engine: Engine, comm: Communicator, settings: Settings, runner: TrainingRunner, metrics: MetricLogger
    ) -> None:
        self._engine, self._comm, self._settings, self._runner, self._metrics = engine, comm, settings, runner, metrics
        # By `runner.repeat`, since a hand-written loop may run several functions on a batch: how many calls the step
        # made last time, and the steps that have run before and have never made one.
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._never_called: set[tuple[int, ...]] = set()
        self._calls: list[RowGradients] = []
        self._pass: _Pass | None = None
        # Made this late because it imports the compiler.
        self._uncompiled: Callable[[Rows], list[Tensor]] | None = None

    def join(self, rows: Rows) -> list[Tensor]:
        """The user's call."""
        self._uncompiled = self._uncompiled or torch.compiler.disable(self._join)
        return self._uncompiled(rows)

    def train(self, batch: GlobalBatch) -> StepResult:
        """`Engine.train`."""
        if self._runner.repeat in self._never_called or self._runner.step.is_manual:
            result = self._engine.train(batch, self._runner)
            if not self._has_met_a_call(batch, result):
                return result
        return self._run(batch, partial(self._train, batch))

    def forward_backward(self, batch: GlobalBatch, *, accumulate: bool) -> StepResult:
        """`Engine.forward_backward`."""
        if self._runner.repeat in self._never_called:
            result = self._engine.forward_backward(batch, self._runner, accumulate=accumulate)
            if not self._has_met_a_call(batch, result):
                return result
        return self._run(batch, partial(self._forward_backward, batch, accumulate=accumulate))

    def close(self) -> None:
        self._uncompiled = None

    def _run(self, batch: GlobalBatch, passes: Callable[[], StepResult]) -> StepResult:
        runner, key = self._runner, self._runner.repeat
        may_be_plain = key not in self._counts
        while True:
            self._first_passes(batch)
            restore, runner.keeps_batch = self._snapshot(), True
            result = passes()
            self._calls, runner.keeps_batch = [], False
            if not self._has_met_a_call(batch, result, restore):
                break
            may_be_plain = False
        if may_be_plain:
            self._never_called.add(key)
        return result

    def _has_met_a_call(
        self, batch: GlobalBatch, result: StepResult, restore: Callable[[], None] | None = None
    ) -> bool:
        """Whether a call that had no first pass has ended a pass on any rank. If so, undo what the passes did."""
        runner = self._runner
        if math.inf not in result.votes:
            return False
        if result.status is not Status.EMPTY:
            raise _uneven_calls()
        runner.take_back_passes()
        runner.start(batch, runner.step)
        (restore or self._engine.restore_statistics)()
        self._counts[runner.repeat] += 1
        self._never_called.discard(runner.repeat)
        return True

    def _snapshot(self) -> Callable[[], None]:
        """In case a call ends a pass. Every run takes one in its first update, so it leaves out large buffers."""
        model = ModuleSnapshot(self._engine.module, with_generators=True, most_bytes=_LARGEST_COPIED_BUFFER)
        objects = self._metrics.objects
        saved = objects.save(objects.counts())

        def restore() -> None:
            model.restore()
            objects.restore(saved)

        return restore

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        model = ModuleSnapshot(self._engine.module, with_generators=True)
        with self._metrics.suspended():
            yield
        model.restore()

    def _first_passes(self, batch: GlobalBatch) -> None:
        own: list[tuple[MicroBatch, Any]] = []

        def keep(micro: MicroBatch, rows: Rows) -> None:
            own.append((micro, [each.detach().clone().requires_grad_(each.requires_grad) for each in rows]))

        for number in range(self._counts[self._runner.repeat]):
            own.clear()
            with self._without_trace():
                self._engine.forward(batch, _Steps(partial(self._extra_pass, number, keep), self._end_round))
            rows = JoinedRows(own, self._comm, self._engine.device)
            if not rows.count:
                self._counts[self._runner.repeat] = number
                return
            self._calls.append(RowGradients(rows, self._comm, self._settings))

    def _train(self, batch: GlobalBatch) -> StepResult:
        optimizers = self._runner.optimizers
        if not self._calls:
            return self._engine.train(batch, self._runner)
        for parameter in parameters_of(*optimizers):
            parameter.grad = None
        result = self._forward_backward(batch, accumulate=False)
        if result.loss is None or math.inf in result.votes:
            return result
        stepped = self._engine.optimizer_step(optimizers, self._runner, result.loss, self._settings.gradient_clip_val)
        return replace(result, status=stepped.status, dropped=stepped.dropped, overflowed=stepped.overflowed)

    def _forward_backward(self, batch: GlobalBatch, *, accumulate: bool) -> StepResult:
        if not self._calls:
            return self._engine.forward_backward(batch, self._runner, accumulate=accumulate)
        before = ModuleSnapshot(self._engine.module, with_generators=True)
        result = self._backward_passes(batch, partial(self._own_pass, batch), self._runner.votes, accumulate=accumulate)
        while self._calls and result.loss is not None:
            # Last call first, since its rows may depend on what the earlier calls returned.
            if (call := self._calls.pop()).needs_correction():
                with self._without_trace():
                    before.restore()
                    self._correct(batch, call, result.weight)
                self._engine.loss = result.loss
            call.require_same_rows()
        return result

    def _backward_passes(
        self, batch: GlobalBatch, run: Callable[[MicroBatch], Tensor | None], votes: Any, *, accumulate: bool
    ) -> StepResult:
        for call in self._calls:
            call.start_passes()
        result = self._engine.forward_backward(batch, _Steps(run, self._end_round, votes), accumulate=accumulate)
        for call in self._calls:
            call.end_passes()
        return result

    def _correct(self, batch: GlobalBatch, call: RowGradients, total_weight: float) -> None:
        # Equal weights, since rows may need a gradient though their own micro-batch was skipped or has weight 0.
        slots = [micro and replace(micro, weight=total_weight / call.rows.count) for micro in batch.slots]
        run = partial(self._extra_pass, len(self._calls), partial(call.correction_loss, total_weight=total_weight))
        self._backward_passes(replace(batch, slots=slots), run, list, accumulate=True)

    def _end_round(self) -> None:
        for call in self._calls:
            call.end_round()

    def _own_pass(self, update: GlobalBatch, micro: MicroBatch) -> Tensor | None:
        self._pass = this = _Pass(micro, is_last_here=micro is update.micro_batches[-1])
        # The step may change its batch, which a correction needs as it was.
        batch, micro.batch = micro.batch, cloned(micro.batch)
        loss, self._pass = self._runner.run(micro), None
        micro.batch = batch
        if this.snapshot is not None:
            this.snapshot.restore()
        if loss is not None:
            if this.calls < len(self._calls):
                raise _uneven_calls()
            this.seed.watch(loss)
        return loss

    def _extra_pass(self, last_call: int, at_last_call: Any, micro: MicroBatch) -> Tensor | None:
        self._pass = this = _Pass(micro, last_call, at_last_call)
        loss, self._pass = self._runner.run_again(micro), None
        if loss is not None:
            this.seed.watch(loss)
        return loss

    def _join(self, rows: Rows) -> list[Tensor]:
        runner, this = self._runner, self._pass
        if is_in_backward() or is_in_function_forward():
            raise ConfigurationError(
                "across_batch is called in a block that activation checkpointing runs again. Return the rows from "
                "the block, and make the call in the step."
            )
        if not runner.is_in_function:
            return list(rows)
        if runner.step.is_manual:
            return self._join_side_by_side(rows)
        if not self._engine.can_end_passes_early:
            raise ConfigurationError(
                "A pipeline starts a micro-batch's backward pass before it has run all the others, so it cannot do "
                "across_batch. Use strategy='fsdp'."
            )
        if this is not None and this.at_last_call is not None and this.calls == this.last_call:
            raise EndOfPass(this.at_last_call(this.micro, rows))
        if this is None or this.calls == len(self._calls):
            raise EndOfPass(None)
        this.calls += 1
        if this.last_call is None and this.calls == len(self._calls):
            this.snapshot = self._snapshot_unless_last(this)
        return self._calls[this.calls - 1].joined(this.micro, rows, this.seed, delivers=this.last_call is None)

    def _snapshot_unless_last(self, this: _Pass) -> BufferSnapshot | ModuleSnapshot | None:
        """The rest of the step stands for one pass over the global batch, so its writes to buffers count once."""
        if not this.is_last_here:
            return ModuleSnapshot(self._engine.module)
        # Data ranks add up their changes to running statistics, so only one of them may keep those.
        if self._comm.topology.data_size > 1 and not self._calls[-1].rows.is_last(this.micro):
            return BufferSnapshot(running_statistics(self._engine.module))
        return None

    def _join_side_by_side(self, rows: Rows) -> list[Tensor]:
        """Under manual optimization an update is one round, so the ranks' rows are all that there are."""
        if self._settings.exact:
            reason = "the ranks would sum the rows' gradients in an order of their own"
            raise inexact("across_batch under manual optimization", reason, "Write the loop with abreast.Session")
        return [self._engine.all_gather(each) for each in rows]


def _uneven_calls() -> TrainingError:
    return TrainingError(
        "Some micro-batches of an update call across_batch, and another gives a loss with fewer calls. One pass over "
        "the global batch cannot do both. Make the same calls in each, with no rows if need be."
    )


def call_across_batch(join: Callable[[Rows], list[Tensor]] | None, rows: tuple[Any, ...]) -> Any:
    """Check the user's arguments, and return one tensor for one. With no `join` there is no update to join over."""
    if not rows or not all(isinstance(each, Tensor) and not is_distributed(each) for each in rows):
        got = ", ".join(type(each).__name__ for each in rows) or "nothing"
        raise ConfigurationError(f"across_batch takes one or more plain tensors, and was given {got}.")
    rows = tuple(each if each.ndim else each[None] for each in rows)
    joined = rows if join is None else tuple(join(rows))
    return joined[0] if len(joined) == 1 else joined
