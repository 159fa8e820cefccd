"""Operators on weights, run such that a value's result does not depend on the shard that it is in.

The CPU's pointwise kernels run a vector loop, and then a scalar loop for the elements that are left. The two round
differently, and which elements are left depends on where a shard ends. So tensors are padded until none are left.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, Optimizer

from abreast._compat.dispatch import GRAIN_SIZE, InnermostMode, is_multi_tensor_pointwise, written_tensors
from abreast._compat.dtensor import is_distributed, local
from abreast.utils.nested import leaves, map_leaves
from abreast.utils.optimizers import parameters_of

# The most elements in one turn of a vector loop: two registers of 512 bits, in a type of 16 bits.
_VECTOR = 64


def _padding(count: int) -> int:
    """How many elements to add, so that each thread's range is a number of full vectors."""
    threads = torch.get_num_threads()
    if threads == 1 or count <= GRAIN_SIZE:
        return -count % _VECTOR
    return -count % (GRAIN_SIZE if count <= GRAIN_SIZE * threads else _VECTOR * threads)


class ExactKernels(InnermostMode):
    """For code that all ranks run. It pads pointwise operators, and reduces a sharded tensor only in full."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_sharded = any(kind.__name__ == "DTensor" for kind in types)
        is_multi_tensor = is_multi_tensor_pointwise(func)
        if not is_multi_tensor and torch.Tag.pointwise not in getattr(func, "tags", ()):
            return _reduce_in_full(func, args, kwargs) if is_sharded else func(*args, **kwargs)
        if is_sharded and "fused" in func.__name__:
            # DTensor does not know every fused optimizer.
            args, kwargs = map_leaves(lambda x: local(x) if isinstance(x, Tensor) else x, (args, kwargs))
        elif is_sharded:
            # DTensor then calls the operator on the shards, which comes back here.
            return NotImplemented
        elif any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return func(*args, **kwargs)
        return _call_padded(func, args, kwargs, is_multi_tensor=is_multi_tensor)


def needs_exact_kernels(optimizer: Optimizer) -> bool:
    """False where `ExactKernels`, which slows each operator, would change nothing in its step."""
    return type(optimizer) not in (Adam, AdamW, SGD) or any(
        is_lazy(parameter)
        or _padding(local(parameter).numel())
        or (type(optimizer) is SGD and is_distributed(parameter))
        for parameter in parameters_of(optimizer)
    )


def step_exactly(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An optimizer's step under `ExactKernels`."""
    kernels = ExactKernels()
    args, kwargs = map_leaves(lambda x: partial(_outside, kernels, x) if callable(x) else x, (args, kwargs))
    with kernels:
        return step(*args, **kwargs)


def _outside(kernels: ExactKernels, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A closure runs the model, which must compute the same whether or not this rank's shards need padding."""
    kernels.__exit__(None, None, None)
    try:
        return closure(*args, **kwargs)
    finally:
        kernels.__enter__()


def _call_padded(func: Any, args: Any, kwargs: Any, *, is_multi_tensor: bool) -> Any:
    arguments = [*args, *kwargs.values()]
    # The tensors that the operator walks side by side: a row for each place in its lists, or one row.
    rows = zip(*(a for a in arguments if isinstance(a, list | tuple) and a), strict=False) if is_multi_tensor else None
    operands = [[x for x in row if isinstance(x, Tensor) and x.ndim] for row in rows or [arguments]]
    padded = {
        id(x): functional.pad(x.reshape(-1), (0, _padding(x.numel())), value=1)
        for row in filter(_needs_padding, operands)
        for x in row
    }
    if not padded:
        return func(*args, **kwargs)
    padded_args, padded_kwargs = map_leaves(lambda x: padded.get(id(x), x), (args, kwargs))
    result = func(*padded_args, **padded_kwargs)
    written = written_tensors(func, args, kwargs)
    for tensor in written:
        if id(tensor) in padded:
            tensor.copy_(_unpadded(padded[id(tensor)], tensor))
    if written:
        return None if result is None else written[0] if isinstance(result, Tensor) else tuple(written)
    if is_multi_tensor:
        pairs = zip(result, operands, strict=True)
        return [_unpadded(each, row[0]).clone() if _needs_padding(row) else each for each, row in pairs]
    return map_leaves(
        lambda each: _unpadded(each, operands[0][0]).clone() if isinstance(each, Tensor) else each, result
    )


def _needs_padding(row: Sequence[Tensor]) -> bool:
    return (
        any(x.is_floating_point() for x in row)
        and _padding(row[0].numel()) > 0
        and all(x.layout == torch.strided and not x.is_nested and x.shape == row[0].shape for x in row)
        and all(x.is_contiguous() for x in row)
    )


def _unpadded(flat: Tensor, like: Tensor) -> Tensor:
    return flat[: like.numel()].view(like.shape)


def _reduce_in_full(func: Any, args: Any, kwargs: Any) -> Any:
    """A norm or a sum of shards would be added up rank by rank, so gather the operands of such an operator."""
    from torch.distributed.tensor import DTensor, Replicate

    def replicated(value: Any) -> Any:
        return (
            value.redistribute(placements=[Replicate()] * value.device_mesh.ndim)
            if isinstance(value, DTensor)
            else value
        )

    result = func(*args, **kwargs)
    if not any(isinstance(x, DTensor) and any(each.is_partial() for each in x.placements) for x in leaves(result)):
        return result
    args, kwargs = map_leaves(replicated, (args, kwargs))
    return func(*args, **kwargs)
