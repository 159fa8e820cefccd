"""Flat buffers that gradients are sent in."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast._compat.tensors import foreach_copy_, storage_use_count
from abreast.distributed.communicator import Communicator

# The first bucket is small, so that sending starts early in the backward pass.
_FIRST_BUCKET_BYTES = 1 << 20


@dataclass(frozen=True)
class Bucketing:
    cap_mb: float = 25.0
    hook: Callable[[Any, Any], Any] | None = None
    hook_state: Any = None


def plan_buckets(parameters: dict[int, Tensor], cap_bytes: float) -> list[list[int]]:
    """Group the parameters' keys, last parameter first, since that is roughly the order of backward."""
    plan: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for key, parameter in reversed(parameters.items()):
        kind = parameter.device, parameter.dtype
        keys, size = filling.pop(kind, ([], 0))
        keys.append(key)
        size += parameter.numel() * parameter.element_size()
        if size >= (cap_bytes if plan else min(cap_bytes, _FIRST_BUCKET_BYTES)):
            plan.append(keys)
        else:
            filling[kind] = keys, size
    return plan + [keys for keys, _ in filling.values()]


class Bucket:
    """One buffer, with a view for each of its parameters' gradients and `spare` elements at the end."""

    # Each view starts at a multiple of this many elements.
    alignment = 1
    # What is sent for a parameter that has no gradient.
    no_gradient: complex | float = 0.0

    def __init__(self, index: int, parameters: dict[int, Tensor], spare: int = 0) -> None:
        # The bucket's place in the plan, under which a communication hook keeps its state.
        self.index = index
        self.parameters = parameters
        self._spare_size = spare
        self._allocate()
        # The parameters whose gradients have yet to arrive in the final pass.
        self.awaited: set[int] = set()
        self.sealed = False

    @classmethod
    def room_for(cls, parameter: Tensor) -> int:
        return parameter.numel() + -parameter.numel() % cls.alignment

    def leave_to_other_holders(self) -> None:
        """Allocate a new buffer if other code still refers to a gradient in this one, as an optimizer may."""
        if self._references() > self._own_references:
            self._allocate()

    def _allocate(self) -> None:
        size = sum(self.room_for(parameter) for parameter in self.parameters.values())
        first = next(iter(self.parameters.values()))
        self.buffer = torch.zeros(size + self._spare_size, dtype=first.dtype, device=first.device)
        self.spare = self.buffer[size:]
        self.views: dict[int, Tensor] = {}
        offset = 0
        for key, parameter in self.parameters.items():
            # Laid out like the parameter, as autograd and fused optimizers expect.
            strides = torch.empty_like(parameter, device="meta").stride()
            self.views[key] = self.buffer.as_strided(parameter.shape, strides, offset)
            offset += self.room_for(parameter)
        self._storage = self.buffer.untyped_storage()
        self._own_references = self._references()

    def _references(self) -> int:
        """Count the references to the views, and the tensors that share their memory."""
        return sum(map(sys.getrefcount, self.views.values())) + storage_use_count(self._storage)

    def take(self, key: int) -> None:
        """Move a parameter's dense gradient into its view before `seal`, which frees the gradient's own memory."""
        parameter, view = self.parameters[key], self.views[key]
        gradient = parameter.grad
        if gradient is not view and gradient is not None and not gradient.is_sparse:
            view.copy_(gradient.detach())
            parameter.grad = view

    def seal(self, used: list[float]) -> None:
        """Make the buffer ready to send, and note in `used` which parameters have a gradient in it."""
        self.sealed = True
        views, gradients = [], []
        for key, parameter in self.parameters.items():
            gradient, view = parameter.grad, self.views[key]
            if gradient is None or gradient.is_sparse:
                used[key] = 0.0
                view.fill_(self.no_gradient)
                continue
            if gradient is not view:
                views.append(view)
                gradients.append(gradient)
            used[key] = used[key] or 1.0
            # A gradient that arrives after all must not be added to a buffer that is on its way.
            parameter.grad = None
        if views:
            with torch.set_grad_enabled(False):
                foreach_copy_(views, gradients)


class _HookBucket:
    """What torch's communication hooks expect of a `GradBucket`, which cannot be made from Python."""

    def __init__(self, bucket: Bucket, last: bool) -> None:
        self._bucket, self._last = bucket, last
        self._buffer = bucket.buffer

    def index(self) -> int:
        return self._bucket.index

    def is_last(self) -> bool:
        return self._last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return list(self._bucket.parameters.values())

    def gradients(self) -> list[Tensor]:
        parameters = self.parameters()
        pieces = self._buffer.split([parameter.numel() for parameter in parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, parameters, strict=True)]


def start_sending(buckets: list[Bucket], index: int, comm: Communicator, how: Bucketing) -> Callable[[], None]:
    """Begin to sum a sealed bucket over the ranks, and return the function that waits for it."""
    bucket = buckets[index]
    if how.hook is None:
        return comm.start_sum(bucket.buffer)
    # Hooks average, and expect gradients of their usual size. Ours are already shares of the mean.
    bucket.buffer.mul_(comm.topology.world_size)
    future = how.hook(how.hook_state, _HookBucket(bucket, index == len(buckets) - 1))
    if bucket.buffer.is_cpu:
        # gloo runs a hook's follow-up collectives on its own threads, in no fixed order between buckets.
        future.wait()

    def wait() -> None:
        result = future.wait()
        bucket.buffer.copy_(result if isinstance(result, Tensor) else result[0])

    return wait
