"""Data that can only be read from its start: an `IterableDataset`, or any other iterable."""

import collections
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from abreast.data.batch import GlobalBatch, MicroBatch, groups_of
from abreast.data.fingerprint import differences, fingerprint, rough_digest
from abreast.data.inspection import is_plain_loader, iterate, length_of
from abreast.data.position import StreamState, has_set_epoch, is_stateful, set_epoch
from abreast.data.sharded_loader import ShardedLoader, round_robin
from abreast.data.workers import Workers, needs_workers, signals_blocked
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, TrainingError, inform, warn
from abreast.utils.attributes import Attributes
from abreast.utils.heartbeat import heartbeat
from abreast.utils.nested import map_leaves
from abreast.utils.randomness import Seeds, random_state
from abreast.utils.samples import count_present
from abreast.utils.spans import span

# How many batches must be alike on all ranks before a stream is taken to be the same on all of them.
_BATCHES_COMPARED = 3
# In place of a worker's number.
_BETWEEN_EPOCHS = -1

# A batch, the number of its samples where that is known, and its cursor.
_Loaded = tuple[Any, int | None, Any]


class _Reader(IterableDataset[Any]):
    """Reads and collates batches, each under its own seed, in whichever process."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        plain = is_plain_loader(loader)
        self.dataset = loader.dataset if plain else loader
        self.collate = loader.collate_fn if plain else None
        self.batch_size = loader.batch_size if plain else None
        self.drop_last = plain and loader.drop_last
        self.seeds = seeds
        # The epoch and the `shard_id`, where persistent workers can see them change.
        self.place = torch.zeros(2, dtype=torch.int64, device="cpu")
        # Set by a persistent worker whose copy of the stream is changed by reading it.
        self.changes_in_workers = torch.zeros((), dtype=torch.bool, device="cpu")
        self.copies_batches = False
        self._stays = plain and loader.persistent_workers
        if plain and loader.num_workers:
            self.place.share_memory_()
            self.changes_in_workers.share_memory_()
        # The latest that this process's copy of the stream has been told of. None outside training.
        self.epoch: int | None = None
        self.tells_state = False
        # An epoch that is being resumed, and by worker the index of its next batch, if any, and the stream's state.
        self.resumes: tuple[int, dict[int, Any]] = -1, {}

    def __iter__(self) -> Iterator[_Loaded | None]:
        if not self._stays or self.epoch is None:
            yield from self._batches()
            return
        if has_set_epoch(self.dataset) and self.epoch != (epoch := int(self.place[0])):
            self.epoch = epoch
            set_epoch(self.dataset, epoch, self.seeds)
        attributes, batches = Attributes(self.dataset), self._batches()
        # After the first batch too, since a limit may end the epoch early.
        for part in itertools.islice(batches, 1), batches:
            yield from part
            if attributes.changed():
                self.changes_in_workers.fill_(True)

    def _batches(self) -> Iterator[_Loaded | None]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch, shard_id = self.place.tolist()
        cursors = self.resumes[1] if self.resumes[0] == epoch else {}
        first, state = cursors.get(number, (number, None))
        self.seeds.apply("load", epoch, number, shard_id)
        if first is None:
            return
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        if cursors and number <= next(reversed(cursors)):
            # Workers are polled in turn from worker 0. A worker that has had its turn in this round yields a
            # placeholder.
            yield None
            self.seeds.apply("load", epoch, number, shard_id)
        with signals_blocked(self.dataset):
            items = iterate(self.dataset)
        # This is each batch's place in the epoch until one of the workers runs out.
        for index in itertools.count(first, workers):
            if index != number:
                self.seeds.apply("load", epoch, index, int(self.place[1]))
            taken = list(itertools.islice(items, self.batch_size or 1))
            last = len(taken) < (self.batch_size or 1)
            if not taken or (last and self.drop_last):
                return
            cursor = (
                (number, (None if last else index + workers, copy.deepcopy(self.dataset.state_dict())))
                if self.tells_state
                else None
            )
            if self.batch_size is not None:
                yield self.collate(taken), count_present(taken), cursor  # type: ignore[misc]
            else:
                batch = taken[0] if self.collate is None else self.collate(taken[0])
                yield map_leaves(_copied, batch) if self.copies_batches else batch, None, cursor
            if last:
                return


@span("loading")
@span("purpose", "an exchange about the data")
class StreamLoader(ShardedLoader):
    def __init__(self, loader: Any, name: str, comm: Communicator, seeds: Seeds, split: bool | None) -> None:
        super().__init__(loader, name, comm, seeds, split)
        self._reader = _Reader(loader, seeds)
        self._may_seem_spent_in: int | None = None
        self._workers = Workers(loader, self._reader) if is_plain_loader(loader) and needs_workers(loader) else None
        # None for a stream that has a `state_dict`, and outside training.
        self._state: StreamState | None = None
        # The stream's attributes in an epoch that is being resumed, until that epoch has been set.
        self._saved_attributes: Mapping[str, Any] = {}

    def keep_position(self, size: int) -> int | None:
        count = super().keep_position(size)
        self._state = None if is_stateful(self._reader.dataset) else StreamState(self._reader.dataset)
        return count

    def announce_epoch(self, epoch: int) -> None:
        super().announce_epoch(epoch)
        self._reader.epoch = epoch

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._state is not None:
            self._state.end_epoch()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def state_dict(self) -> dict[str, Any]:
        source, state = self._reader.dataset, super().state_dict()
        in_workers = bool(self._reader.changes_in_workers)
        if self._state is not None:
            state |= self._state.state_dict()
            return state | {
                "attributes": self._saved_attributes or state["attributes"],
                "replay": state["replay"] or in_workers,
            }
        # A worker's state is known only from its cursor. With `set_epoch`, it starts each epoch afresh.
        state["replay"] = in_workers and len(self._cursors) < state["workers"] and not has_set_epoch(source)
        # What a DataLoader carries from epoch to epoch is in its samplers' generators.
        if self.updates_done or isinstance(source, DataLoader):
            return state
        # Between epochs: what the stream carries from one to the next, such as the state of its shuffling.
        return state | {"cursors": {_BETWEEN_EPOCHS: source.state_dict()}}

    def load_state_dict(self, saved: Mapping[str, Any], epoch: int, size: int) -> None:
        super().load_state_dict(saved, epoch, size)
        if self._state is not None and self.updates_done:
            self._saved_attributes = saved.get("attributes", {})
        elif self._state is not None:
            self._state.restore(saved.get("attributes", {}))
        source, workers = self._reader.dataset, getattr(self.loader, "num_workers", 0)
        # With 0 workers as with 1, a single reader goes through the entire stream.
        least = int(is_plain_loader(self.loader))
        same_readers = max(least, saved["workers"]) == max(least, workers)
        if not same_readers:
            warn(
                f"The {self.name} stream had {saved['workers']} workers and now has {workers}. If it is divided among "
                "them, its order is no longer that of the run so far."
            )
        if not is_stateful(source) or not same_readers:
            self._cursors = {}
        if (state := self._cursors.pop(_BETWEEN_EPOCHS, None)) is not None:
            source.load_state_dict(state)
            self._may_seem_spent_in = epoch
        elif not workers and 0 in self._cursors and self._cursors[0][0] is None:
            source.load_state_dict(self._cursors[0][1])
            self._may_seem_spent_in = epoch + 1
        self._reader.resumes = epoch, dict(self._cursors)

    def _replay_epoch(self, epoch: int, size: int, *, has_changed: bool) -> None:
        if not has_changed:
            return
        if not epoch:
            inform(
                f"The {self.name} stream carries state from epoch to epoch that no checkpoint can hold, so the earlier "
                "epochs are read again and passed over. With state_dict and load_state_dict it would resume at once."
            )
        collections.deque(self.updates(epoch, size), maxlen=0)
        self.end_epoch()

    def _updates(self, epoch: int, size: int) -> Iterator[GlobalBatch]:
        if self._state is not None:
            self._state.restore(self._saved_attributes)
            self._saved_attributes = {}
            self._state.start_epoch()
        # A `for` loop is done with each batch before it reads the next, so a stream may fill the same tensors again.
        holds_several = size > 1 or self.comm.topology.world_size > 1
        self._reader.copies_batches = holds_several and not getattr(self.loader, "num_workers", 0)
        self._reader.tells_state = self.keeps_position and is_stateful(self._reader.dataset)
        loaded = self._detect(epoch) if self.split is None else self._read(epoch, self._shard_id)
        self._require_same_split()
        if self._state is not None:
            first = list(itertools.islice(loaded, 1))
            self._state.note_first_batch(epoch)
            self._check_order(rough_digest([item[0] for item in first]), "stream")
            loaded = itertools.chain(first, loaded)
        seen = self._own_done if self.split else self.updates_done * size
        if self.updates_done and not self._reader.resumes[1]:
            self._replay(loaded, seen, size)
        micro_batches = (
            MicroBatch(index, batch, samples, self._shard_id, cursor=cursor)
            for index, (batch, samples, cursor) in enumerate(loaded, start=seen)
        )
        if self.split:
            return self._split_updates(micro_batches, size, self.updates_done)
        return self._round_robin_updates(micro_batches, size)

    def _replay(self, loaded: Iterator[Any], count: int, size: int) -> None:
        inform(
            f"The {self.name} stream has no state to restore, so it is replayed: its first {count} batches are read "
            "again and passed over. With state_dict and load_state_dict it would resume at once."
        )
        found = sum(1 for _ in itertools.islice(loaded, count))
        # An epoch's last update may have been short.
        if found <= count - (1 if self.split else size):
            raise CheckpointError(
                f"The {self.name} stream ends after {found} batches, and the run had taken {count} in this epoch. "
                "Give it the same data, or pass weights_only=True."
            )

    def _read(self, epoch: int, shard_id: int) -> Iterator[Any]:
        self._reader.place[0], self._reader.place[1] = epoch, shard_id
        if self._reader.resumes[0] != epoch:
            self._reader.resumes = -1, {}
        loaded = (
            iter(self._reader)
            if self._workers is None
            else self._workers.start(self.seeds.value("workers", epoch, shard_id))
        )
        if self._may_seem_spent_in == epoch:
            # The state of a stream that had been read to its end gives nothing, once.
            self._may_seem_spent_in = None
            first = list(itertools.islice(loaded, 1))
            return _without_passes(itertools.chain(first, loaded)) if first else self._read(epoch, shard_id)
        return _without_passes(loaded)

    def _detect(self, epoch: int) -> Iterator[Any]:
        """Decide whether the stream is split by rank, by comparing its first batches.

        Returns the stream from its start.
        """
        dataset = getattr(self.loader, "dataset", None)
        if isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset):
            # A loader with an `__iter__` of its own: other rows here are a mistake, not a split.
            self._require_same_rows(dataset)
        attributes = Attributes(self._reader.dataset)
        loaded = self._read(epoch, shard_id=0)
        seen: list[Any] = []
        alike, drew = True, False
        while alike and len(seen) < _BATCHES_COMPARED:
            self.seeds.apply("load", epoch, len(seen), 0)
            untouched = random_state()
            newest = list(itertools.islice(loaded, 1))
            drew = drew or random_state() != untouched
            seen += newest
            alike = self._all_read([length_of(self.loader), [item[:2] for item in newest]])
            if not newest:
                break
        self._decide(not alike, f"the ranks' first batches {'match' if alike else 'differ'}")
        if not self._shard_id:
            return itertools.chain(seen, loaded)
        # Noise that was drawn for the compared batches lacks the rank in its seed. Draw it again, if that loses
        # nothing.
        restarts = self._workers is not None and self.loader.num_workers > 0
        if not restarts and drew and self._seems_restartable(attributes):
            again = list(itertools.islice(self._read(epoch, shard_id=0), 1))
            restarts = not differences(*(fingerprint([item[:2] for item in read[:1]]) for read in (seen, again)))
            seen += [] if restarts else again
        if restarts:
            self.close()
            return self._read(epoch, self._shard_id)
        self._reader.place[1] = self._shard_id
        return itertools.chain(seen, loaded)

    def _seems_restartable(self, attributes: Attributes) -> bool:
        source = self._reader.dataset
        parts = [source, *getattr(source, "__dict__", {}).values()]
        return not attributes.changed() and not any(isinstance(part, Iterator) for part in parts)

    def _all_read(self, batches: Any) -> bool:
        prints = self.comm.all_gather_object(fingerprint(batches))
        return not any(differences(prints[0], other) for other in prints)

    def _round_robin_updates(self, micro_batches: Iterator[MicroBatch], size: int) -> Iterator[GlobalBatch]:
        topology = self.comm.topology
        for number, group in enumerate(itertools.chain(groups_of(micro_batches, size), [[]]), start=1):
            if topology.world_size > 1:
                self._require_same(number, group)
            self._note_cursors(group)
            if group:
                yield round_robin(group[topology.data_rank :: topology.data_size], len(group), topology)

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


def _copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _without_passes(loaded: Iterator[Any]) -> Iterator[Any]:
    for item in loaded:
        heartbeat.beats += 1
        if item is not None:
            yield item
