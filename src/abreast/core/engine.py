"""The seam between the loop, which says what happens, and a strategy's engine, which says how."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.core.errors import ConfigurationError
from abreast.core.held import Held
from abreast.core.optimizers import Optimization
from abreast.core.progress import MicroBatch, Outcome, Update

if TYPE_CHECKING:
    from abreast.core.module import Module


class Steps(Protocol):
    """The loop's side of a pass over a micro-batch."""

    def run(self, micro: MicroBatch) -> Tensor | None:
        """Seed, call the hooks and the user's step. In training, gives the loss, or `None` for a skip."""


class TrainingSteps(Steps, Protocol):
    # Whether `before_optimizer_step` may look at them.
    reads_gradients: bool

    def votes(self) -> list[float]:
        """Numbers to sum over the ranks along with the gradients. Asked for after the last pass."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called with the whole update's unclipped gradient in place."""


class OptimizerState(ABC):
    """Where an optimizer's state lies, by the parameters that the optimizer holds."""

    @abstractmethod
    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> Held:
        """With `parameter`, the tensor is optimizer state that is laid out like it."""

    @abstractmethod
    def blank(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """Room for optimizer state that is laid out like the parameter."""

    @abstractmethod
    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        """These are about to be given optimizer state. Returns those whose state belongs on this rank."""

    def holds_state_of(self, parameter: Tensor) -> bool:
        return not parameter.is_meta

    def original(self, parameter: Tensor) -> Tensor:
        """The tensor that `EngineState.names` knows it by."""
        return parameter


class EngineState(OptimizerState):
    """Gives and takes an engine's state in terms that every other engine shares. Works after `close` too."""

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """The module's `state_dict`, with its parameters and buffers as `Held`. A tied one is the same object."""

    def weights_loaded(self) -> None:
        """The boxes that `weights` gave have been written to. A collective."""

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
    def load_numbers(self, numbers: Mapping[str, Any]) -> None: ...


class Engine(ABC):
    """Runs a module on a strategy's devices for the length of one Trainer call."""

    module: "Module"
    # The outermost object that runs the forward pass: `module` itself unless the engine wraps it.
    wrapped: nn.Module
    state: EngineState
    # Where batches go.
    device: torch.device
    # Whether the user has spread the model over devices.
    is_model_parallel = False
    # Of the latest update's whole gradient, before clipping.
    gradient_norm: Tensor | float | None = None
    # The mean over all ranks in the latest automatic update, from before its optimizer steps.
    loss: Tensor | float | None = None
    # Set before training by one who wraps an optimizer's step, and must not see that of an update which is dropped.
    judges_before_stepping = False

    @abstractmethod
    def prepare_batch(self, batch: Any) -> Any:
        """The batch on the engine's device and in its precision."""

    @abstractmethod
    def call_step(self, step: Callable[[Any, int], Any], batch: Any, index: int) -> Any:
        """Call a user's step, with the weights at hand and in the engine's precision."""

    @abstractmethod
    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        """Take over the optimizers. Refuse here what the engine cannot do."""

    def start_evaluating(self) -> None:  # noqa: B027 (optional)
        """Called in place of `start_training` by a call that does not train."""

    @abstractmethod
    def train(self, update: Update, steps: TrainingSteps) -> Outcome:
        """Run a whole update: its passes, the reduction, clipping and the optimizer step."""

    @abstractmethod
    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        """Backward from inside `training_step`, leaving the gradient of all ranks in place."""

    @abstractmethod
    def evaluate(self, update: Update, steps: Steps) -> None:
        """Run one round of validation, test or prediction."""

    def all_gather(self, rows: Tensor) -> Tensor:
        """The rows of all ranks that run other micro-batches than this one, in rank order and with gradients."""
        raise ConfigurationError(f"{type(self).__name__} has no all_gather.")

    def hook_context(self) -> AbstractContextManager[Any]:
        """The context of a hook that all ranks run."""
        return nullcontext()

    @abstractmethod
    def rejoin(self) -> None:
        """Called on every rank after hooks, in which some of them may have run the model."""

    @abstractmethod
    def settle(self) -> None:
        """Make the ranks hold one model, buffers included. Called when training pauses or ends."""

    @abstractmethod
    def full_state_dict(self) -> dict[str, Any]:
        """On rank 0 the module's whole state on the CPU, elsewhere nothing. Works after `close` too."""

    @abstractmethod
    def close(self) -> None:
        """Undo what was done to the module. No collectives: this also runs after an error."""
