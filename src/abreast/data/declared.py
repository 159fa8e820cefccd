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
    """Mark a loader that gives each rank its own share. Every rank then runs all of its batches."""
    return Declared(loader, split=True)


def same_on_all_ranks(loader: Iterable[Any]) -> Declared:
    """Mark a loader that gives every rank the same samples. Its batches are dealt out, uncompared."""
    return Declared(loader, split=False)
