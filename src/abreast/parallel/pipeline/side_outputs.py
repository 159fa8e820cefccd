"""What a layer hands to the step other than by returning it, as a mixture of experts does its balancing loss.

Tensors that a layer leaves in its attributes, or that transformers collects from it, travel down the pipeline with the
activations, and their gradients come back. A tensor that it puts anywhere else cannot be followed, and gets a warning.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast._compat.huggingface import collected_outputs
from abreast.errors import LocalWarning, warn
from abreast.utils.nested import leaves, map_leaves

_TORCHS = frozenset(vars(nn.Module()))


class SideOutput(NamedTuple):
    # The inner layer's path in the Module, and its attribute. None, and an output's name, for transformers' lists.
    layer: str | None
    attribute: str
    # "set", or for a list or dict that was there before, "extend" or "update".
    method: str
    value: Any

    def put_on(self, module: nn.Module, value: Any) -> None:
        attributes = collected_outputs() if self.layer is None else vars(module.get_submodule(self.layer))
        if self.method == "set":
            attributes[self.attribute] = value
        else:
            getattr(attributes[self.attribute], self.method)(value)


class AttributeWatch:
    """Made before a layer runs."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        self._before = [
            (path, inner, _attributes(inner, copied=True)) for path, inner in layer.named_modules(prefix=name)
        ]
        self._collected = {output: (values, len(values)) for output, values in collected_outputs().items()}

    def side_outputs(self) -> list[SideOutput]:
        found, seen = [], set()
        for path, inner, before in self._before:
            for attribute, (value, _) in _attributes(inner, copied=False).items():
                old, content = before.get(attribute, (None, None))
                method, new = "set", value
                if value is old:
                    # Several layers may hold the same list.
                    if content is None or id(value) in seen:
                        continue
                    seen.add(id(value))
                    method, new = _additions(value, content)
                if any(isinstance(leaf, Tensor) for leaf in leaves(new)):
                    found.append(SideOutput(path, attribute, method, map_leaves(_sendable, new)))
        for output, (values, count) in self._collected.items():
            if added := values[count:]:
                found.append(SideOutput(None, output, "extend", map_leaves(_sendable, added)))
        return found


def _attributes(layer: nn.Module, *, copied: bool) -> dict[str, tuple[Any, Any]]:
    attributes = vars(layer)
    values = ((name, attributes[name]) for name in attributes if name not in _TORCHS)
    return {name: (v, v.copy() if copied and type(v) in (list, dict) else None) for name, v in values}


def _additions(now: Any, before: Any) -> tuple[str, Any]:
    if isinstance(now, dict):
        return "update", {key: value for key, value in now.items() if before.get(key) is not value}
    is_appended = len(now) >= len(before) and all(new is old for new, old in zip(now, before, strict=False))
    return ("extend", now[len(before) :]) if is_appended else ("set", list(now))


def _sendable(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor | int | float | str) else None


class _Results(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.with_history: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.grad_fn is not None and result.numel() == 1:
            self.with_history.append(weakref.ref(result))
        return result


def run_watching_for_lost_losses(name: str, run: Callable[[], tuple[Any, list[SideOutput]]]) -> Any:
    """Warn of a scalar with a gradient that outlives the layer's forward, and is in none of what `run` returns."""
    # So that autograd itself keeps none of them alive.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved), _Results() as results:
        returned = run()
    known = {id(leaf) for leaf in leaves(returned)}

    def any_is_kept() -> bool:
        return any((tensor := each()) is not None and id(tensor) not in known for each in results.with_history)

    if any_is_kept():
        gc.collect()
    if any_is_kept():
        warn(
            f"{name} computes a loss and keeps it outside the layer, such as in a global list. Later pipeline stages "
            "cannot see it, so if the step adds it to its loss, this is not the run of one process. Keep it in an "
            "attribute of the layer, or use 'fsdp'.",
            LocalWarning,
        )
    return returned
