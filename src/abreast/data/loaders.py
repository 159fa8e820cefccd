"""Telling what kind of loaders a user handed over."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from abreast.data.declared import Declared
from abreast.data.indexed import IndexedLoader
from abreast.data.inspection import is_plain_loader
from abreast.data.sharded_loader import ShardedLoader
from abreast.data.stream import StreamLoader
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.utils.randomness import Seeds


def list_loaders(given: Any, name: str) -> list[Iterable[Any]]:
    """One loader, or a list of them, as a list. A list of anything else is one loader's batches."""
    if given is None:
        return []
    several = isinstance(given, list | tuple) and any(map(_is_loader, given))
    loaders = list(given) if several else [given]
    for loader in loaders:
        inner = loader.loader if isinstance(loader, Declared) else loader
        if isinstance(inner, Mapping):
            raise ConfigurationError(f"The {name} data is a dict. Pass a DataLoader, or a list of them.")
        is_dataset = isinstance(inner, Dataset) and not isinstance(inner, IterableDataset)
        if is_dataset or isinstance(inner, str | Tensor) or not isinstance(inner, Iterable):
            raise ConfigurationError(
                f"The {name} data is a {type(inner).__name__}, not a loader. "
                "Wrap your dataset: DataLoader(dataset, batch_size=...)."
            )
    return loaders


def shard_loader(
    loader: Iterable[Any], name: str, comm: Communicator, seeds: Seeds, *, exact: bool = False
) -> ShardedLoader:
    split = None
    if isinstance(loader, Declared):
        split, loader = loader.split, loader.loader
    indexed = is_plain_loader(loader) and not isinstance(getattr(loader, "dataset", None), IterableDataset)
    kind = IndexedLoader if indexed or isinstance(loader, Sequence) else StreamLoader
    sharded = kind(loader, name, comm, seeds, split)
    if exact:
        sharded.forbid_split()
    return sharded


def batch_size_of(loader: Iterable[Any]) -> int | None:
    inner = loader.loader if isinstance(loader, Declared) else loader
    for owner in inner, getattr(inner, "batch_sampler", None), getattr(inner, "sampler", None):
        size = getattr(owner, "batch_size", None)
        if isinstance(size, int):
            return size
    return None


def _is_loader(item: Any) -> bool:
    known = isinstance(item, DataLoader | Declared | IterableDataset | Iterator)
    return known or (isinstance(item, Iterable) and not hasattr(item, "__getitem__"))
