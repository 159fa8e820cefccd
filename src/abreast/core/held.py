"""What one rank holds of a tensor, in terms that ignore how it came to be divided."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """A rectangular part of a tensor. `values` is a view, so writing to it changes the rank's own copy."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def region(self) -> tuple[slice, ...]:
        """Its place in the full tensor, as an index."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))


@dataclass(eq=False)
class Held:
    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: list[Box]
    # True for weights and their optimizer state, of which every holder has the same values.
    alike: bool = False

    @staticmethod
    def whole(tensor: Tensor) -> "Held":
        return Held(tuple(tensor.shape), tensor.dtype, [Box((0,) * tensor.ndim, tensor.detach())])

    @staticmethod
    def flat(shape: Sequence[int], start: int, values: Tensor) -> "Held":
        """`values` are those from `start` on in the flattened tensor."""
        boxes, taken = [], 0
        for offsets, sizes in _boxes_between(tuple(shape), start, start + len(values)):
            boxes.append(Box(offsets, values.detach().narrow(0, taken, math.prod(sizes)).view(sizes)))
            taken += math.prod(sizes)
        return Held(tuple(shape), values.dtype, boxes)


def _boxes_between(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """In order: the end of a row, whole rows, and the start of one."""
    if start < stop and not shape:
        yield (), ()
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, width)
        if not within and (rows := (stop - start) // width):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * width
            continue
        end = min(width, within + stop - start)
        for offsets, sizes in _boxes_between(shape[1:], within, end):
            yield (row, *offsets), (1, *sizes)
        start += end - within
