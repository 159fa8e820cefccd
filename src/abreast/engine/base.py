"""The interface between the training loop, which decides what happens, and a strategy's engine, which decides how."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.checkpoint.shards import OptimizerState
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.errors import ConfigurationError
from abreast.utils.optimizers import Optimization


class Status(Enum):
    STEPPED = "stepped"
    # Every micro-batch was skipped.
    EMPTY = "empty"
    NON_FINITE = "non-finite"
    # The loss scale was too large; the data is not to blame.
    OVERFLOW = "overflow"


@dataclass(slots=True)
class StepResult:
    """What became of an update. All but `local_losses` is the same on every rank."""

    status: Status
    # The sum of the ranks' `Steps.votes()`.
    votes: list[float]
    # The weighted mean. A tensor is left on its device until someone wants to read it.
    loss: Tensor | float | None = None
    local_losses: list[tuple[MicroBatch, Tensor]] = field(default_factory=list)
    # From an engine that does not wait for its device: true there if the update was non-finite after all.
    dropped: Tensor | None = None
    # Likewise, if its loss scale was too large.
    overflowed: Tensor | None = None
    # What `loss` is a mean over: the sum of the weights of the micro-batches that were not skipped.
    weight: float = 0.0


class Steps(Protocol):
    """The loop's side of a pass over a micro-batch."""

    def run(self, micro: MicroBatch) -> Tensor | None:
        """Seed, call the hooks and the user's step. In training, gives the loss, or `None` for a skip."""


class TrainingSteps(Steps, Protocol):
    # Whether `before_optimizer_step` may read the gradients.
    reads_gradients: bool

    def votes(self) -> list[float]:
        """Numbers to sum over the ranks along with the gradients. Asked for after the last pass."""

    def end_round(self) -> None:
        """An exact engine calls this on every rank after each round of passes."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called with the update's full, unclipped gradient in place."""


class EngineState(OptimizerState):
    """Gives and takes an engine's state in terms that every other engine shares. Works after `close` too."""

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """The module's `state_dict`, with parameters and buffers as `LocalShards`. Tied weights share an object."""

    def weights_loaded(self) -> None:
        """The shards that `weights` gave have been written to. A collective."""

    @abstractmethod
    def names(self) -> dict[Tensor, str]:
        """The user's name for each tensor that an optimizer may hold."""

    def state_of(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerState]:
        """The context in which an optimizer is saved or loaded. It may hold other tensors in there."""
        return nullcontext(self)

    @abstractmethod
    def numbers(self) -> dict[str, Any]:
        """The loss scale and the like."""

    @abstractmethod
    def load_numbers(self, numbers: Mapping[str, Any]) -> None:
        """Restore what `numbers` returned."""


class Engine(ABC):
    """Runs a module on a strategy's devices for the length of one Trainer call or Session.

    A strategy's `build_engine` makes it. The loop calls `start_training` or `start_evaluating` once, then `train` or
    `evaluate` for each global batch, and `close` at the end. All ranks make these calls in the same order, even a rank
    that has no micro-batch in a global batch. A plug-in subclasses this to run the model in another way.

    Examples:
        >>> class Inspect(abreast.callbacks.Callback):
        ...     def on_train_end(self, trainer, module):
        ...         engine = trainer.require_session().engine
        ...         print(engine.device, list(engine.full_state_dict()))
        >>> trainer = abreast.Trainer(accelerator="cpu", max_steps=1, callbacks=[Inspect()], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        cpu ['layer.weight', 'layer.bias']
    """

    module: nn.Module
    # The outermost object that runs the forward pass: `module` itself unless the engine wraps it.
    wrapped: nn.Module
    state: EngineState
    # Where batches go.
    device: torch.device
    # Whether it computes the same bits on any layout, as `Settings.exact` asks.
    is_exact = False
    # Whether a step may be ended in its middle and run again, as `across_batch` needs.
    can_end_passes_early = True
    # Whether the user has spread the model over devices.
    is_model_parallel = False
    # The 2-norm of the latest update's full gradient, before clipping.
    gradient_norm: Tensor | float | None = None
    # The mean over all ranks in the latest automatic update, from before its optimizer steps.
    loss: Tensor | float | None = None
    # If True, check the gradient for NaN on the host before `optimizer.step()`. This costs one device sync per step.
    # Set it before training if you wrap that method, and must not see the call for an update that is dropped.
    judges_before_stepping = False
    # Set by the Session around code that only the ranks with a micro-batch run.
    in_step = False
    # Set by the Session: which of its calls this rank is making. `rejoin` may compare it with the other ranks'.
    call_id = 0
    # Whether reading one shard's norm or sum as a number in `hook_context` is an error, and not a warning.
    refuses_partial_reads = False

    @abstractmethod
    def prepare_batch(self, batch: Any) -> Any:
        """Return the batch on the engine's device and in its precision.

        Args:
            batch: One batch of the user's loader. It may be any nesting of tensors.
        """

    @abstractmethod
    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        """Call the user's step with the weights gathered and in the engine's precision, and return its output.

        Args:
            step: The user's function of `(batch, index)`.
            batch: What `prepare_batch` returned.
            index: The micro-batch's index in the epoch.
        """

    @abstractmethod
    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        """Take over the optimizers. Raise `ConfigurationError` here for anything that the engine cannot train.

        It is called again if a script replaces its optimizers in the middle of a run.

        Args:
            optimization: The user's optimizers and schedulers, built from the parameters as the engine has placed them.
            micro_batches_per_update: The number of micro-batches in a full global batch, over all ranks.
        """

    def start_evaluating(self) -> None:  # noqa: B027 (optional)
        """Called in place of `start_training` by a call that does not train."""

    @abstractmethod
    def train(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        """Run one update: the forward and backward passes, the gradient reduction, clipping and the optimizer step.

        Args:
            update: This rank's micro-batches of the global batch, with their weights.
            steps: Runs the user's step on a micro-batch, and the hooks before the optimizer step.
        """

    def forward_backward(self, update: GlobalBatch, steps: TrainingSteps, *, accumulate: bool) -> StepResult:
        """The first half of `train`: leave the gradient of the global batch's weighted mean loss in `.grad`.

        Args:
            update: This rank's micro-batches of the global batch, with their weights.
            steps: Runs the user's step on a micro-batch.
            accumulate: Add to the gradient of an earlier call. If False, an existing gradient is an error.
        """
        raise self._no_own_loops()

    def optimizer_step(
        self, optimizers: Sequence[Optimizer], steps: TrainingSteps, loss: Tensor | float, max_norm: float | None
    ) -> StepResult:
        """The second half of `train`: clip, step unless the gradient is not finite, and clear the gradients.

        Args:
            optimizers: Some or all of the optimizers that `start_training` was given.
            steps: Runs the hooks before the optimizer step.
            loss: The loss from `forward_backward`. If it is finite, an overflow is blamed on the loss scale.
            max_norm: The 2-norm to clip the gradient of these optimizers' parameters to, or None.
        """
        raise self._no_own_loops()

    def forward(self, update: GlobalBatch, steps: Steps) -> None:
        """Run the forward passes of training, with no backward pass and no reduction.

        Args:
            update: This rank's micro-batches of the global batch.
            steps: Runs the user's step on a micro-batch.
        """
        for micro in update.slots:
            self.evaluate(GlobalBatch([micro]), steps)

    def restore_statistics(self) -> None:  # noqa: B027 (optional)
        """Put BatchNorm's running statistics back to what they were before the latest update's passes."""

    def _no_own_loops(self) -> ConfigurationError:
        return ConfigurationError(
            f"{type(self).__name__} runs only whole updates, so it cannot serve a loop of your own. Use the Trainer, "
            "or give it forward_backward and optimizer_step."
        )

    def optimizer_construction(self) -> AbstractContextManager[Any]:
        """The context in which the user's code builds optimizers from the module's parameters."""
        return nullcontext()

    @abstractmethod
    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward from inside `training_step`, and add the gradient of all ranks' weighted mean loss to `.grad`.

        Args:
            loss: This rank's mean loss.
            **options: Passed on to `Tensor.backward`.
        """

    @abstractmethod
    def evaluate(self, update: GlobalBatch, steps: Steps) -> None:
        """Run one round of validation, test or prediction.

        Args:
            update: This rank's micro-batch of the round, if it has one.
            steps: Runs the user's step on a micro-batch.
        """

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return the rows of all data-parallel ranks, concatenated in rank order. Gradients flow back to each rank.

        Args:
            rows: This rank's tensor. Only its first dimension may differ between ranks.
        """
        raise ConfigurationError(f"{type(self).__name__} has no all_gather.")

    def hook_context(self) -> AbstractContextManager[Any]:
        """The context in which the loop calls a hook that all ranks run."""
        return nullcontext()

    @abstractmethod
    def rejoin(self) -> None:
        """Wait for the other ranks after a hook, joining any collectives that they need to run the model in it."""

    @abstractmethod
    def settle(self) -> None:
        """Make all ranks' weights and buffers equal. Called when training pauses or ends."""

    @abstractmethod
    def full_state_dict(self) -> dict[str, Any]:
        """Return the unsharded `state_dict` on the CPU on rank 0, and `{}` elsewhere. Works after `close` too."""

    @abstractmethod
    def close(self) -> None:
        """Undo what was done to the module. No collectives: this also runs after an error."""
