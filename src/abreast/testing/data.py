"""The small data sets of the conformance suite. Every call gives the same one."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, Sampler

from abreast.testing.tasks import FEATURES, PADDING, VOCABULARY

Row = tuple[Tensor, Tensor, int]


class Rows(Dataset[Row]):
    def __init__(self, count: int, *, poisoned: int | None = None, noise: float = 0.0) -> None:
        generator = torch.Generator().manual_seed(count)
        self.inputs = torch.randn(count, FEATURES, generator=generator)
        self.targets = self.inputs[:, :2] - self.inputs[:, 2:4].abs()
        self.noise = noise
        if poisoned is not None:
            self.inputs[poisoned, 0] = torch.nan

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, row: int) -> Row:
        inputs = self.inputs[row]
        if self.noise:
            inputs = inputs + self.noise * (torch.randn(FEATURES) + np.random.rand() + random.random())
        return inputs, self.targets[row], row


class Sentences(Dataset[Row]):
    def __init__(self, count: int) -> None:
        generator = torch.Generator().manual_seed(count)
        lengths = torch.randint(2, 14, (count,), generator=generator).tolist()
        self.tokens = [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, row: int) -> Row:
        return self.tokens[row][:-1], self.tokens[row][1:], row


def pad(rows: list[Row]) -> tuple[Tensor, Tensor, Tensor]:
    inputs, targets, numbers = zip(*rows, strict=True)
    padded = pad_sequence(list(targets), batch_first=True, padding_value=PADDING)
    return pad_sequence(list(inputs), batch_first=True), padded, torch.tensor(numbers)


class Stream(IterableDataset[Row]):
    def __init__(self, count: int, rows: range | None = None) -> None:
        self._source = Rows(count)
        self._rows = range(count) if rows is None else rows

    def __iter__(self) -> Iterator[Row]:
        return (self._source[row] for row in self._rows)


class Repeating(Sampler[int]):
    """Leaves some rows out, repeats others, and has an order of its own for each epoch."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._count + 6

    def __iter__(self) -> Iterator[int]:
        return iter(random.Random(self._epoch).choices(range(self._count), k=len(self)))


def uneven_batches(count: int) -> list[Any]:
    """A batch sampler whose batches have 1, 2, 3, ... rows."""
    rows = iter(range(count - 1, -1, -1))
    batches = ([row for _, row in zip(range(size), rows, strict=False)] for size in range(1, count))
    return [batch for batch in batches if batch]
