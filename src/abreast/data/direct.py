"""Random access to the batches of torch's usual samplers, so that no rank iterates over the other ranks' batches."""

from abc import abstractmethod
from collections.abc import Sized
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, Sampler, SequentialSampler

from abreast._compat.dataloader import has_fixed_sample_count

# From this many rows on, drawing a full permutation takes seconds. Changing the number changes runs' orders.
_TOO_MANY_TO_DRAW = 10_000_000
_BLOCK = 2048
_ROUNDS = 8


class Permutation:
    """A random permutation of `range(count)`, any slice of which can be computed without the rest."""

    def __init__(self, count: int, generator: torch.Generator) -> None:
        self._count, self._bits = count, max(2, (count - 1).bit_length())
        self._keys = torch.randint(1 << 62, (_ROUNDS, 2), generator=generator, device="cpu").numpy().astype(np.uint64)
        self._start, self._block = 0, np.zeros(0, np.uint64)

    def __getitem__(self, places: slice) -> list[int]:
        start, stop, _ = places.indices(self._count)
        if not self._start <= start <= stop <= self._start + len(self._block):
            rows = self._scrambled(np.arange(start, min(self._count, max(stop, start + _BLOCK)), dtype=np.uint64))
            # An index that is out of range is scrambled again. That must lead back into range, to a row that no other
            # index has.
            while (outside := rows >= self._count).any():
                rows[outside] = self._scrambled(rows[outside])
            self._start, self._block = start, rows
        found: list[int] = self._block[start - self._start : stop - self._start].tolist()
        return found

    def _scrambled(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """A bijection on numbers of that many bits, since each step can be undone."""
        mask, half = np.uint64((1 << self._bits) - 1), np.uint64(self._bits // 2)
        for factor, offset in self._keys:
            numbers = (numbers * (factor | np.uint64(1)) + offset) & mask
            numbers ^= numbers >> half
        return numbers


class IndexSequence(Protocol):
    def __getitem__(self, places: slice, /) -> Any: ...


class DrawnSampler(Sampler[int], Sized):
    """A sampler of Abreast's whose order depends only on the random state, and can be indexed at any position."""

    @abstractmethod
    def draw(self) -> IndexSequence: ...


class DirectOrder:
    def __init__(self, rows: IndexSequence, batch_size: int, count: int) -> None:
        self._rows, self._batch_size, self._count = rows, batch_size, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[int]:
        if index >= self._count:
            raise IndexError(index)
        rows = self._rows[index * self._batch_size : (index + 1) * self._batch_size]
        return rows.tolist() if isinstance(rows, Tensor) else list(rows)


def direct_order(sampler: Any) -> DirectOrder | None:
    """The batches that the sampler would give from the current random state, or None if only iterating can tell.

    A huge dataset gets another shuffle than torch's, which also depends only on the random state.
    """
    if type(sampler) is not BatchSampler:
        return None
    inner = sampler.sampler
    if isinstance(inner, DrawnSampler):
        return DirectOrder(inner.draw(), sampler.batch_size, len(sampler))
    if type(inner) is SequentialSampler:
        return DirectOrder(range(len(inner)), sampler.batch_size, len(sampler))
    if type(inner) is not RandomSampler or inner.replacement or inner.generator or has_fixed_sample_count(inner):
        return None
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    if len(inner) >= _TOO_MANY_TO_DRAW:
        return DirectOrder(Permutation(len(inner), generator), sampler.batch_size, len(sampler))
    rows = torch.randperm(len(inner), generator=generator, dtype=torch.int32, device="cpu")
    return DirectOrder(rows, sampler.batch_size, len(sampler))
