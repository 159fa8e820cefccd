"""The gradients of a hand-written loop, from `forward_backward` to `optimizer_step`."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from abreast.data.batch import GlobalBatch
from abreast.engine.base import Status, StepResult
from abreast.errors import TrainingError, warn
from abreast.session.core import SessionCore
from abreast.session.own_guards import UnoptimizedParameters, refuse_direct_step
from abreast.session.steps import Step
from abreast.utils.optimizers import parameters_of, wrap_step
from abreast.utils.patching import Patches


class OwnUpdates:
    """Gradients add up until an optimizer steps. The next backward pass then starts from none, for all optimizers."""

    def __init__(self, session: SessionCore) -> None:
        self._session = session
        # The backward passes whose gradients are in place, and the optimizers that have stepped on them.
        self._passes: list[StepResult] = []
        self._stepped: list[Optimizer] = []
        self._logged_before = 0
        # On the current batch: how many backward passes there have been, and whether a step has been counted.
        self.passes_over_batch = 0
        self._is_counted = False
        self._has_had_a_loss = self._has_warned = False
        self._guards, self._unoptimized = Patches(), UnoptimizedParameters()

    @property
    def are_pending(self) -> bool:
        """Whether there are gradients that no optimizer has stepped on."""
        return bool(self._passes) and not self._stepped

    def start_batch(self) -> None:
        self.passes_over_batch, self._is_counted = 0, False
        self._guards.close()
        # The loop may be accumulating, or may have stepped an optimizer by itself.
        for optimizer in self._session.optimization.optimizers if self.are_pending else ():
            wrap_step(optimizer, self._guards, refuse_direct_step)

    def forward_backward(self, batch: GlobalBatch, step: Step) -> StepResult:
        session, accumulate = self._session, self.are_pending
        buffer = session.training_metrics.step_buffer
        if not accumulate:
            self._drop_gradients_of_unstepped()
            self._passes, self._stepped, self._logged_before = [], [], len(buffer.entries)
        with session.metric_logger.logging_to(buffer, has_steps=True):
            result = session.stepper.forward_backward(batch, step, repeat=self.passes_over_batch, accumulate=accumulate)
        self._unoptimized.drop_gradients(session.engine.module, session.optimization.optimizers)
        self._passes.append(result)
        self.passes_over_batch += 1
        self._has_had_a_loss = self._has_had_a_loss or result.status is not Status.EMPTY
        if not self._has_had_a_loss and not self._has_warned:
            self._has_warned = True
            warn("The first batch gave no loss. The function must return the loss, and leave backward to the Session.")
        return result

    def optimizer_step(self, optimizers: Sequence[Optimizer], max_norm: float | None) -> Tensor | float | None:
        """Returns the gradient's norm, or None if every micro-batch was skipped."""
        session, state = self._session, self._session.state
        self._require_gradients(optimizers)
        self._guards.close()
        losses = [result.loss for result in self._passes if result.loss is not None]
        loss, norm = sum(losses[1:], losses[0]) if losses else None, None
        if loss is not None:
            result = session.stepper.optimizer_step(optimizers, loss, max_norm)
            result.local_losses = [each for passed in self._passes for each in passed.local_losses]
            step = state.global_step - (self._is_counted and len(session.optimization.optimizers) > 1)
            session.training_metrics.guard.record(result, step, state.epoch, self._logged_before)
            norm = session.engine.gradient_norm
        self._stepped += optimizers
        if not self._is_counted or len(session.optimization.optimizers) == 1:
            self._is_counted = True
            session.stepper.count_step(loss)
        return norm

    def metrics_reduced(self) -> None:
        """The buffer of what steps have logged is empty again."""
        self._logged_before = 0

    def close(self) -> None:
        self._guards.close()
        self._unoptimized.close()

    def _drop_gradients_of_unstepped(self) -> None:
        """As a discriminator's, after the generator's step. Before the first pass, those of all optimizers."""
        for optimizer in self._session.optimization.optimizers:
            if optimizer not in self._stepped:
                for parameter in parameters_of(optimizer):
                    parameter.grad = None

    def _require_gradients(self, optimizers: Sequence[Optimizer]) -> None:
        for place, optimizer in enumerate(optimizers):
            name = type(optimizer).__name__
            if not self._passes or optimizer in self._stepped or optimizer in optimizers[:place]:
                raise TrainingError(
                    f"optimizer_step has no gradients for this {name}: there has been no backward pass since it last "
                    "stepped. Call run.forward_backward(batch, function) first."
                )
            if self._stepped and not set(parameters_of(*self._stepped)).isdisjoint(parameters_of(optimizer)):
                raise TrainingError(
                    f"This {name} shares parameters with an optimizer whose step has cleared their gradients. Step "
                    "both in one call: run.optimizer_step(first, second)."
                )
