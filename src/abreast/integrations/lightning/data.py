"""Lightning's `CombinedLoader`, as loaders that a Session can share out."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from abreast._compat.lightning import LoaderInternals
from abreast.data import split_by_user
from abreast.data.inspection import length_of


class NoFetcher:
    """In place of Lightning's data fetcher, which would start a loader's workers and take its first batch."""

    fetched = 0

    def setup(self, combined: Any) -> None:
        LoaderInternals(combined).allow_length()

    def teardown(self) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _SideBySide:
    """A batch from each loader at a time, as the combined loader's mode has it."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        # Its length includes the limits on batches, and its iterator does not.
        for batch, _, _ in islice(self._combined, length_of(self._combined)):
            yield batch

    def __len__(self) -> int:
        return len(self._combined)


def as_one_loader(combined: Any, *, is_split: bool) -> Iterable[Any]:
    is_single = combined.iterables is combined.flattened[0]
    return declared(combined.iterables if is_single else _SideBySide(combined), is_split=is_split)


def declared(loader: Iterable[Any], *, is_split: bool) -> Iterable[Any]:
    return split_by_user(loader) if is_split else loader
