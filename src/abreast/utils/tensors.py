"""Quantised weights, whose values lie in other tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from abreast.utils.attributes import Attributes


def has_inner_tensors(tensor: Tensor) -> bool:
    """Whether it is a wrapper subclass, as torchao's weights are. DTensors do not count: engines know their layout."""
    return hasattr(type(tensor), "__tensor_flatten__") and type(tensor).__name__ != "DTensor"


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """The plain tensors that hold its values, by a suffix for its name. A plain one holds its own."""
    if not has_inner_tensors(tensor):
        return {"": tensor}
    parts = ((name, inner_tensors(getattr(tensor, name))) for name in tensor.__tensor_flatten__()[0])
    return {f":{name}{suffix}": part for name, inner in parts for suffix, part in inner.items()}


def attached_tensors(parameter: Tensor) -> list[Tensor]:
    """The tensors that a subclass of Parameter keeps in its attributes, as bitsandbytes does its scales."""
    if type(parameter) in (Tensor, nn.Parameter) or not issubclass(type(parameter), nn.Parameter):
        return []
    return [field.value for field in Attributes(parameter).fields().values() if type(field.value) is Tensor]


def map_inner_tensors(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """A tensor of the same class, with `function` applied to each of its plain inner tensors."""
    if not has_inner_tensors(tensor):
        return function(tensor)
    names, metadata = tensor.__tensor_flatten__()
    parts = {name: map_inner_tensors(function, getattr(tensor, name)) for name in names}
    rebuilt: Tensor = type(tensor).__tensor_unflatten__(parts, metadata, tensor.shape, tensor.stride())
    return rebuilt
