"""Random numbers for a sharded weight, drawn as one process draws them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from abreast._compat.dispatch import InnermostMode, is_mutating, reads_scalar
from abreast._compat.dtensor import local
from abreast.errors import TrainingError, warn
from abreast.utils.nested import leaves, map_leaves

_OPTIONS = {"alpha", "value"}
_PARTIAL_READ = (
    "A norm, sum or maximum of a sharded weight or gradient is read as a number, which would cover only this rank's "
    "shard. Call .full_tensor() on it first, on all ranks. The whole gradient's norm comes from a Session's "
    "optimizer_step, or from the GradientNormMonitor callback."
)


class FullSizeNoise(InnermostMode):
    """For code that all ranks run from one random state. Each draws for the full tensor, and keeps its own part."""

    def __init__(self, device: torch.device, *, refuses_partial_reads: bool = False) -> None:
        super().__init__()
        self._device, self._refuses_partial_reads = device, refuses_partial_reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tags = getattr(func, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            sharded = [leaf for leaf in leaves([args, kwargs]) if _is_sharded(leaf)]
            if sharded and "scaled_dot_product" not in func.__name__:
                return self._draw(func, args, kwargs, sharded[0])
        elif DTensor in types and torch.Tag.pointwise in tags and (_is_sharded(args[0]) or not is_mutating(func)):
            like = next(arg for arg in leaves([args, kwargs]) if isinstance(arg, DTensor))
            if not kwargs.keys() - _OPTIONS and all(_goes_with(arg, like) for arg in args):
                return _on_shards(func, args, kwargs, like)
        elif DTensor in types and reads_scalar(func) and any(each.is_partial() for each in args[0].placements):
            # Summing it here would hang whenever only one rank reads it.
            if self._refuses_partial_reads:
                raise TrainingError(_PARTIAL_READ)
            warn(_PARTIAL_READ)
        return func(*args, **kwargs)

    def _draw(self, func: Any, args: Any, kwargs: Any, like: Any) -> Any:
        # These operators read nothing of their first argument but its shape, so it need not be gathered.
        is_blank = is_mutating(func) or func.__name__.partition(".")[0].endswith("_like")

        def full(leaf: Any) -> Any:
            if not _is_sharded(leaf):
                return leaf
            if leaf.is_meta or (is_blank and leaf is args[0]):
                return torch.zeros(leaf.shape, dtype=leaf.dtype, device=self._device)
            return leaf.to(self._device).full_tensor()

        def own_part(drawn: Any) -> Any:
            if not isinstance(drawn, Tensor) or drawn.shape != like.shape:
                return drawn
            if like.is_meta:
                return drawn.to("meta")
            placements = [Replicate() if each.is_partial() else each for each in like.placements]
            return distribute_tensor(drawn, like.device_mesh, placements, src_data_rank=None).to(like.device)

        result = map_leaves(own_part, func(*map_leaves(full, args), **map_leaves(full, kwargs)))
        if not is_mutating(func):
            return result
        local(args[0]).copy_(local(result))
        return args[0]


def _goes_with(value: Any, like: DTensor) -> bool:
    if isinstance(value, DTensor):
        is_alike = (value.shape, value.placements, value.device_mesh) == (like.shape, like.placements, like.device_mesh)
        return is_alike and not any(placement.is_partial() for placement in value.placements)
    return not isinstance(value, Tensor) or value.shape == like.shape or not value.ndim


def _on_shards(func: Any, args: Any, kwargs: Any, like: DTensor) -> Any:
    """As `p.grad + torch.randn(p.shape)`, whose second term is full and the same on every rank."""

    def own_part(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and value.ndim:
            value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        return local(value) if isinstance(value, Tensor) else value

    def as_dtensor(part: Any) -> Any:
        return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    result = func(*map(own_part, args), **kwargs)
    return args[0] if is_mutating(func) else map_leaves(as_dtensor, result)


def _is_sharded(value: object) -> bool:
    """A shard, or a weight of another pipeline stage."""
    return isinstance(value, DTensor) or (isinstance(value, Tensor) and value.is_meta)
