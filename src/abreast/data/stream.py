"""Data that can only be read from its start: an `IterableDataset`, or any other iterable."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from abreast.core.communicator import Communicator
from abreast.core.errors import TrainingError
from abreast.core.progress import MicroBatch, Update
from abreast.core.randomness import Seeds, random_state
from abreast.core.samples import count_present
from abreast.data.feed import Feed, dealt, groups_of, is_plain_loader, length_of
from abreast.data.fingerprint import differences, fingerprint
from abreast.data.workers import Workers, needs_workers

# How many batches must be alike on all ranks before a stream is taken to be the same on all of them.
_BATCHES_COMPARED = 3


class _Reader(IterableDataset[tuple[Any, int | None]]):
    """Reads and collates whole batches, each under its own seed, in whichever process."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        plain = is_plain_loader(loader)
        self.dataset = loader.dataset if plain else loader
        self.collate = loader.collate_fn if plain else None
        self.batch_size = loader.batch_size if plain else None
        self.drop_last = plain and loader.drop_last
        self.seeds = seeds
        # The epoch and the lane, where persistent workers can see them change.
        self.place = torch.zeros(2, dtype=torch.int64, device="cpu")
        if plain and loader.num_workers:
            self.place.share_memory_()

    def __iter__(self) -> Iterator[tuple[Any, int | None]]:
        worker = get_worker_info()
        # Workers take turns, so this is each batch's place in the epoch until one of them runs out.
        places = itertools.count(worker.id, worker.num_workers) if worker else itertools.count()
        items = None
        for index in places:
            epoch, lane = self.place.tolist()
            self.seeds.apply("load", epoch, index, lane)
            items = iter(self.dataset) if items is None else items
            taken = list(itertools.islice(items, self.batch_size or 1))
            last = len(taken) < (self.batch_size or 1)
            if not taken or (last and self.drop_last):
                return
            if self.batch_size is not None:
                yield self.collate(taken), count_present(taken)  # type: ignore[misc]
            else:
                yield taken[0] if self.collate is None else self.collate(taken[0]), None
            if last:
                return


class StreamFeed(Feed):
    def __init__(self, loader: Any, name: str, comm: Communicator, seeds: Seeds, split: bool | None) -> None:
        super().__init__(loader, name, comm, seeds, split)
        self._reader = _Reader(loader, seeds)
        self._workers = Workers(loader, self._reader) if is_plain_loader(loader) and needs_workers(loader) else None

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _updates(self, epoch: int, size: int) -> Iterator[Update]:
        loaded = self._detect(epoch) if self.split is None else self._read(epoch, self._lane)
        micro_batches = (MicroBatch(index, batch, samples, self._lane) for index, (batch, samples) in enumerate(loaded))
        if self.split:
            return self._split_updates(micro_batches, size)
        return self._dealt_updates(micro_batches, size)

    def _read(self, epoch: int, lane: int) -> Iterator[Any]:
        self._reader.place[0], self._reader.place[1] = epoch, lane
        if self._workers is None:
            return iter(self._reader)
        return self._workers.start(self.seeds.value("workers", epoch, lane))

    def _detect(self, epoch: int) -> Iterator[Any]:
        """Compare the first batches, read under seeds that all ranks share, and give the whole stream back."""
        dataset = getattr(self.loader, "dataset", None)
        if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset):
            # A loader with an `__iter__` of its own: other rows here are a mistake, not a split.
            self._require_same_rows(dataset)
        attributes = dict(getattr(self._reader.dataset, "__dict__", {}))
        loaded = self._read(epoch, lane=0)
        seen: list[Any] = []
        alike, drew = True, False
        while alike and len(seen) < _BATCHES_COMPARED:
            self.seeds.apply("load", epoch, len(seen), 0)
            untouched = random_state()
            newest = list(itertools.islice(loaded, 1))
            drew = drew or random_state() != untouched
            seen += newest
            alike = self._all_read([length_of(self.loader), newest])
            if not newest:
                break
        self._decide(not alike, f"the ranks' first batches {'match' if alike else 'differ'}")
        if not self._lane:
            return itertools.chain(seen, loaded)
        # Noise that was drawn for those batches lacks the rank in its seed. Draw it again, if that loses nothing.
        restarts = self._workers is not None and self.loader.num_workers > 0
        if not restarts and drew and self._seems_restartable(attributes):
            again = list(itertools.islice(self._read(epoch, lane=0), 1))
            restarts = not differences(fingerprint(seen[:1]), fingerprint(again))
            seen += [] if restarts else again
        if restarts:
            self.close()
            return self._read(epoch, self._lane)
        self._reader.place[1] = self._lane
        return itertools.chain(seen, loaded)

    def _seems_restartable(self, attributes_before: dict[str, Any]) -> bool:
        source = self._reader.dataset
        attributes = getattr(source, "__dict__", {})
        moved_on = any(value is not attributes_before.get(name) for name, value in attributes.items())
        return not moved_on and not any(isinstance(part, Iterator) for part in [source, *attributes.values()])

    def _all_read(self, batches: Any) -> bool:
        prints = self.comm.all_gather_object(fingerprint(batches))
        return not any(differences(prints[0], other) for other in prints)

    def _dealt_updates(self, micro_batches: Iterator[MicroBatch], size: int) -> Iterator[Update]:
        topology = self.comm.topology
        for number, group in enumerate(itertools.chain(groups_of(micro_batches, size), [[]]), start=1):
            if topology.world_size > 1:
                self._require_same(number, group)
            if group:
                yield dealt(group[topology.data_rank :: topology.data_size], len(group), topology)

    def _require_same(self, number: int, group: list[MicroBatch]) -> None:
        most, least = self.comm.reduce_values([len(group), -len(group)], "max")
        # The content is compared at updates 1, 2, 4, 8 and so on, which costs next to nothing over a run.
        due = group and not self.declared and number & (number - 1) == 0
        if most != -least:
            evidence = "it ended earlier on some of them"
        elif due and not self._all_read(group[-1].batch):
            evidence = f"they differ at batch {group[-1].index}"
        else:
            return
        raise TrainingError(
            f"The {self.name} stream was taken to be the same on all ranks, but {evidence}. If each rank has "
            "its own share, pass abreast.data.split_by_user(loader); if not, make the stream deterministic."
        )
