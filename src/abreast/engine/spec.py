"""What a strategy must know of a model beyond its layers. The model itself is any `nn.Module`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

TRAINED = "_abreast_trained"


@dataclass(frozen=True)
class ModelSpec:
    """How a model is built and trained.

    Args:
        build: Adds layers to the model. A sharding strategy runs it so that no rank ever holds all of them.
        configure_optimizers: Gives the optimizers, in any form that `Module.configure_optimizers` may return.
        manual_optimization: The step function calls backward and steps the optimizers itself.
        find_unused_parameters: False makes a parameter that no rank used in an update an error.
        gathers_across_ranks: Whether the step function calls `all_gather`. None finds out at the first call.
        compiler: What `torch.compile(model)` applies to a function, if the user has compiled the model.
        total_steps: How many updates the run will take, where that is known.
    """

    build: Callable[[], None] | None = None
    configure_optimizers: Callable[[], Any] | None = None
    manual_optimization: bool = False
    find_unused_parameters: bool | None = None
    gathers_across_ranks: bool | None = None
    compiler: Callable[..., Any] | None = None
    total_steps: int | None = None


# Beside the model and not in it, so that a copy or a pickle of the model is not tied to the run.
_specs: weakref.WeakKeyDictionary[nn.Module, ModelSpec] = weakref.WeakKeyDictionary()


@contextmanager
def specified(module: nn.Module, spec: ModelSpec) -> Iterator[None]:
    """Make `spec_of(module)` give `spec` inside the block."""
    outer, _specs[module] = _specs.get(module), spec
    try:
        yield
    finally:
        if outer is None:
            del _specs[module]
        else:
            _specs[module] = outer


def spec_of(module: nn.Module) -> ModelSpec:
    return _specs.get(module) or ModelSpec()


def builds_layers(module: nn.Module) -> bool:
    """Whether weights may come into being when the model is set up."""
    return spec_of(module).build is not None or any(parameter.is_meta for parameter in module.parameters())


def mark_trained(module: nn.Module) -> None:
    """From now on, building the model again must leave its weights alone."""
    vars(module)[TRAINED] = True


def is_trained(module: nn.Module) -> bool:
    return TRAINED in vars(module)
