"""The batches that the Trainer takes from a loader, against those that a `for` loop takes."""

import copy
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from abreast.callbacks import Callback
from abreast.data.fingerprint import rough_digest
from abreast.data.inspection import is_plain_loader, iterate, parts_of
from abreast.data.loaders import shard_loader
from abreast.data.position import has_set_epoch
from abreast.data.sharded_loader import ShardedLoader
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.randomness import Seeds

_EPOCHS, _BATCHES = 3, 32
# A difference counts only if the loop gives the same under so many seeds, since the Trainer seeds otherwise.
_SEEDS = 8


class BatchOrderProbe(Callback):
    """Compares the Trainer's batches with a plain loop's, on copies of the loader.

    It writes the epoch and the index of the first batch that differs to its file, or null.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        own, place = trainer.require_session().data.loader, None
        # A loader that cannot be copied, or read without its workers, is not judged.
        with suppress(Exception):
            unread = copy.deepcopy(own.loader)
            plain, taken = (
                _plain_loop_digests(unread, 0),
                _sharded_loader_digests(shard_loader(copy.deepcopy(unread), own.name, own.comm, own.seeds)),
            )
            if plain != taken and all(_plain_loop_digests(unread, seed) == plain for seed in range(1, _SEEDS)):
                place = next((a or b)[:2] for a, b in itertools.zip_longest(plain, taken) if a != b)
        self._file.write_text(json.dumps(place), encoding="utf-8")


def _digests(batches_of: Callable[[int], Iterable[Any]]) -> list[tuple[int, int, str]]:
    found = []
    for epoch in range(_EPOCHS):
        batches = itertools.islice(iterate(batches_of(epoch)), _BATCHES)
        found += (own := [(epoch, number, rough_digest(batch)) for number, batch in enumerate(batches)])
        if len(own) == _BATCHES:
            # How far an unfinished epoch was read ahead may decide the next one.
            break
    return found


def _sharded_loader_digests(sharded: ShardedLoader) -> list[tuple[int, int, str]]:
    def batches_of(epoch: int) -> Iterator[Any]:
        sharded.announce_epoch(epoch)
        yield from (micro.batch for update in sharded.updates(epoch, 1) for micro in update.micro_batches)
        sharded.end_epoch()

    with closing(sharded):
        sharded.keep_position(1)
        return _digests(batches_of)


def _plain_loop_digests(unread: Any, seed: int) -> list[tuple[int, int, str]]:
    loader = copy.deepcopy(unread)
    if is_plain_loader(loader):
        # A stream's workers decide its order, and `worker_init_fn` may prepare the dataset.
        needs_workers = isinstance(loader.dataset, IterableDataset) or loader.worker_init_fn is not None
        vars(loader).update(persistent_workers=False, **{} if needs_workers else {"num_workers": 0, "timeout": 0})

    def batches_of(epoch: int) -> Any:
        for part in filter(has_set_epoch, parts_of(loader)):
            part.set_epoch(epoch)
        return loader

    Seeds(seed, "training").apply("for")
    return _digests(batches_of)
