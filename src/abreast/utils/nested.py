"""Walking batches: tensors inside tuples, lists, mappings and dataclasses, to any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def children(node: Any) -> list[Any] | None:
    """A container's items, or `None` for a leaf."""
    if (kind := type(node)) is Tensor:
        return None
    if kind is dict:
        return list(node.values())
    if isinstance(node, Tensor | PackedSequence):
        return None
    if isinstance(node, list | tuple):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def rebuilt(node: Any, items: list[Any]) -> Any:
    """A container like `node` that holds `items`, given in the order of `children`."""
    if isinstance(node, list | tuple):
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, Mapping):
        twin = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, item in zip(node, items, strict=True):
            twin[key] = item
        return twin
    record = copy.copy(node)
    for field, item in zip(dataclasses.fields(node), items, strict=True):
        object.__setattr__(record, field.name, item)
    return record


def leaves(node: Any) -> Iterator[Any]:
    items = children(node)
    if items is None:
        yield node
    else:
        for item in items:
            yield from leaves(item)


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    items = children(node)
    if items is None:
        return function(node)
    mapped = [map_leaves(function, item) for item in items]
    unchanged = all(new is old for new, old in zip(mapped, items, strict=True))
    return node if unchanged else rebuilt(node, mapped)


def moved(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The batch on `device`, its floating-point tensors cast to `dtype`."""
    if dtype is None and type(batch) in (dict, list, tuple):
        # The usual batch on the CPU, found with less work than a walk takes.
        items = batch.values() if type(batch) is dict else batch
        if all([type(item) is Tensor and item.device == device for item in items]):
            return batch
    # A copy to the host that does not block could be read before it has arrived.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | PackedSequence):
            values = leaf if isinstance(leaf, Tensor) else leaf.data
            target = dtype if dtype is not None and values.is_floating_point() else values.dtype
            if values.device == device and values.dtype == target:
                return leaf
            movable: Any = leaf
            return movable.to(device, target, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def on_host(output: Any) -> Any:
    """A step's output as a user keeps it: on the CPU, with no graph."""
    detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, output)
    return moved(detached, torch.device("cpu"))


def cloned(batch: Any) -> Any:
    """A copy whose tensors, and the containers around them, a step may change in place."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)
