"""The tables inside an `nn.Module`, and the base classes that torch does not export."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm, conv, dropout, loss

BatchNorm = batchnorm._BatchNorm
# BatchNorm and InstanceNorm, which may keep running statistics.
NormBase = batchnorm._NormBase
Convolution = conv._ConvNd
Dropout = dropout._DropoutNd
Loss = loss._Loss


def parameter_table(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    """The layer's own dict. Writing to it replaces a parameter with no check and no hook."""
    return layer._parameters


def buffer_table(layer: nn.Module) -> dict[str, Tensor | None]:
    return layer._buffers


def child_table(layer: nn.Module) -> dict[str, nn.Module | None]:
    return layer._modules


def non_persistent_buffers(layer: nn.Module) -> set[str]:
    return layer._non_persistent_buffers_set


def set_parameter_table(layer: nn.Module, table: dict[str, nn.Parameter | None]) -> None:
    layer._parameters = table


def set_child_table(layer: nn.Module, table: dict[str, nn.Module | None]) -> None:
    layer._modules = table


def move_hooks_outermost(layer: nn.Module, is_moved: Callable[[Any], bool]) -> None:
    """Have these forward pre-hooks run before all others, and these forward hooks after all others."""
    before: Any = layer._forward_pre_hooks
    after: Any = layer._forward_hooks
    for key in [key for key in reversed(before) if is_moved(before[key])]:
        before.move_to_end(key, last=False)
    for key in [key for key in after if is_moved(after[key])]:
        after.move_to_end(key)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to` does, with any function. Layers extend it, as torchmetrics objects do for their states."""
    module._apply(convert)


def initializer_of(layer: nn.Module) -> Callable[[], None] | None:
    """Its `reset_parameters`, which the attention and transformer layers have under a private name."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def unwrap_compiled(model: Any) -> tuple[Any, Callable[..., Any] | None]:
    """What `torch.compile` was given, and the decorator that it applies. Anything else comes back with None."""
    inner = model._modules.get("_orig_mod") if isinstance(model, nn.Module) else None
    return (model, None) if inner is None else (inner, vars(model)["dynamo_ctx"])
