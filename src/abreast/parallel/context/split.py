"""A sequence that is split over ranks, and the exchanges between its parts.

Each exchange's backward pass is its exact adjoint. Every rank computes the same loss, so the mean of the ranks'
gradients is the gradient of one process, whichever layers ran on parts and whichever on the full sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast._compat.tensors import DisableTorchFunctionSubclass
from abreast.distributed.communicator import Communicator
from abreast.utils.nested import leaves, map_leaves
from abreast.utils.spans import span

_METADATA = {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__"}
_METADATA |= {"shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_nested"}
# With no other tensor among their arguments, these keep a sequence split. Models scale and cap their logits with them.
_ELEMENTWISE = {"float", "tanh", "mul", "div", "__mul__", "__rmul__", "__truediv__"}


def even_parts(length: int, count: int) -> list[int]:
    return [length // count + (place < length % count) for place in range(count)]


@dataclass(frozen=True)
class Split:
    """`comm` joins the ranks that share the sequence."""

    comm: Communicator
    length: int

    @property
    def sizes(self) -> list[int]:
        return even_parts(self.length, self.comm.topology.world_size)

    @property
    def own_size(self) -> int:
        return self.sizes[self.comm.topology.rank]

    def own_part(self, full: Tensor, dim: int) -> Tensor:
        """A copy, since a view would keep the full tensor alive until backward."""
        return full.narrow(dim, sum(self.sizes[: self.comm.topology.rank]), self.own_size).clone()

    def gather(self, part: Tensor, dim: int) -> Tensor:
        shapes = [_resized(part.shape, dim, size) for size in self.sizes]
        return torch.cat(_exchange([part] * len(shapes), shapes, self.comm), dim)

    def to_heads(self, part: Tensor) -> Tensor:
        """From all heads of this rank's tokens to this rank's heads of all tokens. The last axes are (H, S, D)."""
        sent = part.tensor_split(len(self.sizes), -3)
        shapes = [_resized(sent[self.comm.topology.rank].shape, -2, size) for size in self.sizes]
        return torch.cat(_exchange(sent, shapes, self.comm), -2)

    def from_heads(self, own_heads: Tensor, heads: int) -> Tensor:
        sent = own_heads.split(self.sizes, -2)
        shapes = [_resized(sent[self.comm.topology.rank].shape, -3, n) for n in even_parts(heads, len(sent))]
        # With the tokens outermost, as attention's own kernels have it, so that joining the heads copies nothing.
        return torch.cat([part.transpose(-3, -2) for part in _exchange(sent, shapes, self.comm)], -2).transpose(-3, -2)


class SplitTensor(Tensor):
    """Stands for a full tensor of which this rank has a part. Any use of its values gathers it, once.

    The next block takes the part instead. So nothing needs to know which block is the last, or what runs between them.
    """

    part: Tensor
    split_as: tuple[Split, int]
    gathered: Tensor | None

    @staticmethod
    def of(part: Tensor, split: Split, dim: int) -> "SplitTensor":
        tensor = _placeholder(part, split, dim).as_subclass(SplitTensor)
        assert isinstance(tensor, SplitTensor)
        tensor.part, tensor.split_as, tensor.gathered = part, (split, dim % part.ndim), None
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        is_alone = not any(isinstance(leaf, Tensor) for leaf in leaves([args[1:], kwargs]))
        if name in _ELEMENTWISE and is_alone and args[0].gathered is None:
            return SplitTensor.of(func(args[0].part, *args[1:], **kwargs), *args[0].split_as)
        args, kwargs = map_leaves(in_full, (args, kwargs))
        return func(*args, **kwargs)


def in_full(value: Any) -> Any:
    if not isinstance(value, SplitTensor):
        return value
    if value.gathered is None:
        split, dim = value.split_as
        # The first use may be a look at it with no gradient, and a later one a loss.
        with torch.set_grad_enabled(value.part.requires_grad):
            value.gathered = split.gather(value.part, dim)
    return value.gathered


def part_of(value: Tensor, split: Split, dim: int) -> Tensor:
    """This rank's part, with no message if that is what it has. A gathered tensor may have been changed in place."""
    if isinstance(value, SplitTensor) and value.gathered is None and value.split_as == (split, dim % value.ndim):
        return value.part
    return split.own_part(value, dim)


def _resized(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[dim] = size
    return torch.Size(sizes)


def _exchange(sent: Sequence[Tensor], shapes: Sequence[torch.Size], comm: Communicator) -> list[Tensor]:
    """Send each rank its tensor, and receive one of each of these shapes."""
    sizes = [shape.numel() for shape in shapes]
    flat = _all_to_all(torch.cat([each.reshape(-1) for each in sent]), [each.numel() for each in sent], sizes, comm)
    return [values.view(shape) for values, shape in zip(flat.split(sizes), shapes, strict=True)]


@span("purpose", "context parallelism")
class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], comm: Communicator) -> Tensor:
        ctx.back = received, sent, comm
        return comm.all_to_all(flat.contiguous(), sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.back), None, None, None


class _Placeholder(torch.autograd.Function):
    """Has the full shape and no memory. A user's autograd Function is tied to this, and not to the gathered tensor."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, split: Split, dim: int) -> Tensor:
        ctx.rest = split, dim, part.shape
        return part.new_full((), torch.nan).expand(_resized(part.shape, dim, split.length))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        split, dim, shape = ctx.rest
        parts = _exchange(gradient.split(split.sizes, dim), [shape] * len(split.sizes), split.comm)
        return torch.stack(parts).sum(0), None, None


_all_to_all: Callable[..., Tensor] = _AllToAll.apply
_placeholder: Callable[..., Tensor] = _Placeholder.apply
