"""All that the Trainer's loops know of what they train, and how an `abreast.Module` provides it."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from abreast.engine.spec import ModelSpec
from abreast.errors import ConfigurationError
from abreast.session.state import RunState, Stage
from abreast.trainer.dispatch import listeners_of
from abreast.trainer.hooks import ModuleHooks
from abreast.trainer.module import Module, overrides
from abreast.utils.optimizers import Schedule

STEP_NAMES: dict[Stage, str] = {
    "train": "training_step",
    "validation": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class Task(Protocol):
    """Adapts a library's model class to the loops. A subclass of Trainer chooses it, in `task_for`."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def spec(self) -> ModelSpec:
        """How the model is built and optimized."""

    @property
    def batch_weight(self) -> Callable[[Any], Any] | None:
        """Says what a batch's loss is a mean over. None counts the samples."""

    @property
    def reads_returned_weight(self) -> bool:
        """Whether the key "weight" in a step's output takes the place of `batch_weight`."""

    def step(self, stage: Stage, loader_index: int = 0) -> Callable[[Any, int], Any]:
        """The stage's step as a function of a batch and its index. Raises if the model has none."""

    def transfer(self, batch: Any, index: int, loader_index: int, to_device: Callable[[Any], Any]) -> Any:
        """The batch as the step is to get it."""

    def step_scheduler(self, schedule: Schedule, metric: float | None, state: RunState) -> None: ...

    def listeners(self) -> dict[str, Callable[..., Any]]:
        """The model's own hooks, by name. They run after the callbacks'."""

    def model_arguments(self) -> dict[str, Any]:
        """What checkpoints are to hold for building the model again."""


class ModuleTask:
    """The Task of an `abreast.Module`. `compiler` is that of `torch.compile(module)`, if the Trainer was given that."""

    reads_returned_weight = True

    def __init__(self, module: Module, compiler: Callable[..., Any] | None = None) -> None:
        self.module = module
        builds = overrides(module, "configure_model") or overrides(module, "configure_sharded_model")
        self._build, self._compiler = module.configure_model if builds else None, compiler

    @property
    def spec(self) -> ModelSpec:
        module = self.module
        return ModelSpec(
            build=self._build,
            configure_optimizers=self.configure_optimizers if overrides(module, "configure_optimizers") else None,
            manual_optimization=not module.automatic_optimization,
            find_unused_parameters=module.find_unused_parameters,
            gathers_across_ranks=module.gathers_across_ranks,
            compiler=self._compiler,
        )

    @property
    def batch_weight(self) -> Callable[[Any], Any] | None:
        return self.module.batch_weight if overrides(self.module, "batch_weight") else None

    def configure_optimizers(self) -> Any:
        return self.module.configure_optimizers()

    def step(self, stage: Stage, loader_index: int = 0) -> Callable[[Any, int], Any]:
        return bound_step(self.module, stage, loader_index)

    def transfer(self, batch: Any, index: int, loader_index: int, to_device: Callable[[Any], Any]) -> Any:
        return to_device(batch)

    def step_scheduler(self, schedule: Schedule, metric: float | None, state: RunState) -> None:
        schedule.step(metric, steps=state.global_step, epochs=state.epoch + 1)

    def listeners(self) -> dict[str, Callable[..., Any]]:
        return listeners_of(self.module, ModuleHooks)

    def model_arguments(self) -> dict[str, Any]:
        return {}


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
