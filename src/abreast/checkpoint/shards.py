"""A rank's shards of a tensor, described in the same way for every strategy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    """A rectangular part of a tensor. `values` is a view, so writing to it changes the rank's own copy."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def region(self) -> tuple[slice, ...]:
        """The shard's place in the full tensor, as an index."""
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))


@dataclass(eq=False)
class LocalShards:
    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: list[Shard]
    # True for weights and their optimizer state, of which every holder has the same values.
    replicated: bool = False

    @property
    def is_full(self) -> bool:
        """Whether this rank holds the whole tensor, in one shard."""
        return len(self.shards) == 1 and tuple(self.shards[0].values.shape) == self.shape

    @staticmethod
    def full(tensor: Tensor) -> "LocalShards":
        return LocalShards(tuple(tensor.shape), tensor.dtype, [Shard((0,) * tensor.ndim, tensor.detach())])

    @staticmethod
    def flat(shape: Sequence[int], start: int, values: Tensor) -> "LocalShards":
        """The shards of a contiguous range of the flattened tensor, which begins at `start` and has `values`."""
        shards, taken = [], 0
        for offsets, sizes in _shards_between(tuple(shape), start, start + len(values)):
            shards.append(Shard(offsets, values.detach().narrow(0, taken, math.prod(sizes)).view(sizes)))
            taken += math.prod(sizes)
        return LocalShards(tuple(shape), values.dtype, shards)


def _shards_between(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the rectangles that cover a flat range: a partial row, full rows, and a partial row."""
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
        for offsets, sizes in _shards_between(shape[1:], within, end):
            yield (row, *offsets), (1, *sizes)
        start += end - within


class OptimizerState(ABC):
    """Where an optimizer's state lies, by the parameters that the optimizer holds."""

    @abstractmethod
    def held(self, tensor: Tensor, parameter: Tensor | None = None) -> LocalShards:
        """With `parameter`, the tensor is optimizer state that is laid out like it."""

    @abstractmethod
    def blank(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        """Room for optimizer state that is laid out like the parameter."""

    @abstractmethod
    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        """Of the parameters that are about to get optimizer state, return the ones whose state belongs on this rank."""

    def holds_state_of(self, parameter: Tensor) -> bool:
        return not parameter.is_meta

    def original(self, parameter: Tensor) -> Tensor:
        """The tensor that `EngineState.names` knows it by."""
        return parameter
