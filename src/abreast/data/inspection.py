"""Looking into a user's loader."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterDataPipe

from abreast._compat.dataloader import has_stock_iterator

T = TypeVar("T")


def is_plain_loader(loader: Any) -> bool:
    """Whether it iterates as torch's `DataLoader` does, so that its parts can be driven directly."""
    return (
        # Not `isinstance`, which a wrapper can satisfy through `__class__`.
        issubclass(type(loader), DataLoader)
        and has_stock_iterator(type(loader))
        and not isinstance(loader.dataset, IterDataPipe)
    )


def parts_of(loader: Any) -> list[Any]:
    """The loader, its dataset, and its samplers however they are nested."""
    parts = [loader]
    for part in parts:
        for name in ("dataset", "batch_sampler", "sampler") if part is loader else ("sampler",):
            inner = getattr(part, name, None)
            if inner is not None and not any(inner is seen for seen in parts):
                parts.append(inner)
    return parts


def length_of(collection: Any) -> int | None:
    try:
        return len(collection)
    except (TypeError, RuntimeError):
        # Lightning's CombinedLoader raises the second until it has been started.
        return None


def iterate(source: Iterable[T]) -> Iterator[T]:
    """Calls `iter` once, as a `for` loop does. `islice` would call it again, and so restart some iterators."""
    return (item for item in source)
