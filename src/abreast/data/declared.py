"""Overriding the detection of how a loader relates to the ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Declared:
    loader: Iterable[Any]
    split: bool

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


def split_by_user(loader: Iterable[Any]) -> Declared:
    """Declare that a loader gives each rank its own share of the data, so that Abreast does not shard it again.

    Every rank then runs all of its loader's batches, and their number may differ between ranks. Pass the result
    wherever a loader is expected.

    Args:
        loader: A `DataLoader`, or any other iterable of batches.
    """
    return Declared(loader, split=True)


def same_on_all_ranks(loader: Iterable[Any]) -> Declared:
    """Declare that a loader gives every rank the same samples, so that Abreast does not compare the ranks' data.

    Its batches go to the ranks round-robin. Pass the result wherever a loader is expected.

    Args:
        loader: A `DataLoader`, or any other iterable of batches.
    """
    return Declared(loader, split=False)
