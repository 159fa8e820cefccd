"""The tables inside an `nn.Module`, and the base classes that torch does not export."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BatchNorm", "buffer_table", "child_table", "non_persistent_buffers", "parameter_table", "unwrap_compiled"]


def parameter_table(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    """The layer's own dict. Writing to it replaces a parameter with no check and no hook."""
    return layer._parameters


def buffer_table(layer: nn.Module) -> dict[str, Tensor | None]:
    return layer._buffers


def child_table(layer: nn.Module) -> dict[str, nn.Module | None]:
    return layer._modules


def non_persistent_buffers(layer: nn.Module) -> set[str]:
    return layer._non_persistent_buffers_set


def unwrap_compiled(model: Any) -> tuple[Any, Callable[..., Any] | None]:
    """What `torch.compile` was given, and the decorator that it applies. Anything else comes back with None."""
    inner = model._modules.get("_orig_mod") if isinstance(model, nn.Module) else None
    return (model, None) if inner is None else (inner, vars(model)["dynamo_ctx"])
