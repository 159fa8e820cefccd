"""Tensors that only stand for others, as torchao's quantised weights do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def has_inner_tensors(tensor: Tensor) -> bool:
    """A DTensor does not count, since engines know its layout."""
    return hasattr(type(tensor), "__tensor_flatten__") and type(tensor).__name__ != "DTensor"


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """The plain tensors that hold its values, by a suffix for its name. A plain one holds its own."""
    if not has_inner_tensors(tensor):
        return {"": tensor}
    parts = ((name, inner_tensors(getattr(tensor, name))) for name in tensor.__tensor_flatten__()[0])
    return {f":{name}{suffix}": part for name, inner in parts for suffix, part in inner.items()}


def map_inner_tensors(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """One like it, made of `function` of each plain tensor."""
    if not has_inner_tensors(tensor):
        return function(tensor)
    names, metadata = tensor.__tensor_flatten__()
    parts = {name: map_inner_tensors(function, getattr(tensor, name)) for name in names}
    rebuilt: Tensor = type(tensor).__tensor_unflatten__(parts, metadata, tensor.shape, tensor.stride())
    return rebuilt
