"""An update's gradients: how they are made, summed over the ranks, measured and scaled."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compat.dtensor import local
from abreast._compat.tensors import foreach_mul_, foreach_norm

# A tensor where it depends on something that only the device knows yet.
Factor = float | Tensor


class Gradients:
    """The gradients of a single process. Subclasses sum them over the ranks."""

    # Whether every rank ends with the same gradients, and not with its own part of them.
    replicated = True
    # Set when a gradient arrives, by subclasses that must know of a backward pass which they did not start.
    touched = False

    has_norm_on_device = True
    # Whether they are summed in the order of the micro-batches, as an exact run needs.
    is_ordered = False
    # Whether `finish` calls the negotiator's `end_update`, to save a message.
    ends_negotiation = False
    # The norm of what `finish` has left, if its message has carried that too. Whoever changes them resets it.
    summed_norm: float | None = None

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters

    def clear(self) -> None:
        """Begin a new sum."""
        for parameter in self.parameters:
            parameter.grad = None

    def backward(self, loss: Tensor, *, final: bool, **options: Any) -> None:
        """`final` says that no other pass follows, so sending may begin."""
        if loss.requires_grad:
            loss.backward(**options)

    def end_round(self) -> None:
        """In an exact run, every rank calls this after each round of passes, even if it was idle in it."""

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        """Leave the sum over all ranks in `.grad`, and give that of `loss` and `numbers` too.

        A parameter that no rank used ends with no gradient.
        """
        return 0.0 if loss is None else loss, numbers

    def unused(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The trainable parameters that have no gradient on any rank."""
        return [parameter for parameter in parameters if parameter.requires_grad and parameter.grad is None]

    def prepare_step(self) -> None:
        """The weights are about to change."""

    def norm(self, parameters: Sequence[Tensor]) -> float:
        """The full gradient's 2-norm, the same on every rank."""
        return squared_norm(values_of(parameters)) ** 0.5  # type: ignore[no-any-return]

    def norm_on_device(self, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
        """`norm`, for gradients that are all on `device`, with no wait for it."""
        return squared_norm_on(device, values_of(parameters)).sqrt()

    def close(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def values_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """The gradients that there are, as dense tensors that can be changed in place."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        values.append(gradient if type(gradient) is Tensor else local(gradient))
    return values


def _norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """A vector for each device and type."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor.detach() if tensor.requires_grad else tensor)
    return [
        torch.stack(foreach_norm(group, 2, dtype=torch.float32 if dtype.itemsize < 4 else None))
        for (_, dtype), group in groups.items()
    ]


def squared_norm(tensors: list[Tensor]) -> float:
    """Reads each device once."""
    if tensors and all([tensor.is_cpu and tensor.dtype is torch.float32 for tensor in tensors]):
        return sum([(value := norm.item()) * value for norm in foreach_norm(tensors)])
    return sum([norm * norm for norms in _norms_of(tensors) for norm in norms.tolist()])


def squared_norm_on(device: torch.device, tensors: list[Tensor]) -> Tensor:
    start = torch.zeros((), dtype=torch.float64, device=device)
    return sum((norms.double().square().sum() for norms in _norms_of(tensors)), start)


def scale_gradients(parameters: Sequence[Tensor], factor: Factor) -> None:
    if (isinstance(factor, Tensor) or factor != 1) and (values := values_of(parameters)):
        with torch.no_grad():
            # CUDA's one kernel for all of them takes no tensor of another type.
            foreach_mul_(values, factor.float() if isinstance(factor, Tensor) else factor)


@torch.no_grad()
def add_gradients(earlier: Mapping[Tensor, Tensor]) -> None:
    """Add each parameter's earlier gradient to the one that it has now."""
    for parameter, gradient in earlier.items():
        new = parameter.grad
        parameter.grad = gradient if new is None else gradient + new if new.is_sparse else new.add_(gradient)
