"""The batches of torch's usual samplers by their number, so that no rank walks through those of the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler


class DirectOrder:
    def __init__(self, rows: Tensor | Sequence[int], batch_size: int, count: int) -> None:
        self._rows, self._batch_size, self._count = rows, batch_size, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[int]:
        if index >= self._count:
            raise IndexError(index)
        rows = self._rows[index * self._batch_size : (index + 1) * self._batch_size]
        return rows.tolist() if isinstance(rows, Tensor) else list(rows)


def direct_order(sampler: Any) -> DirectOrder | None:
    """What iterating it would give from the current random state, or None where only iterating can tell."""
    if type(sampler) is not BatchSampler:
        return None
    inner = sampler.sampler
    if type(inner) is SequentialSampler:
        return DirectOrder(range(len(inner)), sampler.batch_size, len(sampler))
    if type(inner) is not RandomSampler or inner.replacement or inner.generator or inner._num_samples is not None:
        return None
    generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
    dtype = torch.int32 if len(inner) < 2**31 else torch.int64
    rows = torch.randperm(len(inner), generator=generator, dtype=dtype, device="cpu")
    return DirectOrder(rows, sampler.batch_size, len(sampler))
