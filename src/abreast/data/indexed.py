"""Data that can be read by index. Each rank loads only its own micro-batches."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast.data.batch import GlobalBatch, MicroBatch, groups_of
from abreast.data.direct import DirectOrder, direct_order
from abreast.data.fingerprint import Fingerprint, differences, digest, fingerprint
from abreast.data.in_memory import gathered_rows, ready_batch
from abreast.data.inspection import iterate, length_of, parts_of
from abreast.data.position import has_set_epoch, may_have_hidden_state, set_epoch
from abreast.data.sharded_loader import ShardedLoader, round_robin
from abreast.data.workers import Workers, needs_workers
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, LocalWarning, inform, listed, warn
from abreast.utils.attributes import Attributes
from abreast.utils.heartbeat import heartbeat
from abreast.utils.nested import leaves
from abreast.utils.randomness import Seeds
from abreast.utils.samples import count_present
from abreast.utils.spans import span

# The sampler is drawn from in runs of this many batches, each under a seed of its own. Changing the number
# changes the order of samplers that draw as they go.
_ORDER_RUN = 64

# The epoch, the batch's place in it, its `shard_id`, and what the sampler gave.
Request = tuple[int, int, int, Any]
# A `Request` without the `shard_id`.
Wanted = tuple[int, int, Any]


@dataclass
class _Reader:
    """Loads and collates a batch under its own seed, in whichever process."""

    dataset: Any
    collate: Any
    batched: bool
    seeds: Seeds
    # The latest that this process's copy of the dataset has been told of. None outside training.
    epoch: int | None = None

    def __getitem__(self, request: Request) -> tuple[Any, int | None]:
        while self.epoch is not None and self.epoch < request[0] and has_set_epoch(self.dataset):
            self.epoch += 1
            set_epoch(self.dataset, self.epoch, self.seeds)
        if request[:3] == (0, 0, 0) and self.epoch is not None and get_worker_info() is not None:
            return self._read_watching_generators(request)
        return self._read(request)

    def _read_watching_generators(self, request: Request) -> tuple[Any, int | None]:
        attributes = Attributes({"dataset": self.dataset, "collate_fn": self.collate})
        batch = self._read(request)
        if drawn := attributes.changed().keys() & attributes.generators().keys():
            warn(
                f"Each of the training loader's workers draws from its own copy of {listed(sorted(drawn))}, which no "
                "checkpoint can hold, so a resumed run gets other noise. Draw from torch's, NumPy's or random's global "
                "generator, which is seeded for each batch.",
                LocalWarning,
            )
        return batch

    def _read(self, request: Request) -> tuple[Any, int | None]:
        epoch, index, shard_id, keys = request
        if self.collate is None:
            return self.dataset[keys], None
        read_directly = gathered_rows if self.batched else ready_batch
        if (batch := read_directly(self.dataset, self.collate, keys)) is not None:
            return batch, len(keys) if self.batched else None
        self.seeds.apply("load", epoch, index, shard_id)
        if not self.batched:
            return self.collate(self.dataset[keys]), None
        read_many = getattr(self.dataset, "__getitems__", None)
        samples = read_many(keys) if read_many else [self.dataset[key] for key in keys]
        return self.collate(samples), count_present(samples) if isinstance(samples, list) else len(keys)


class _Requests:
    """A sampler whose content is replaced for each epoch, so that persistent workers can stay."""

    def __init__(self, requests: Iterable[Request] = ()) -> None:
        self.requests = requests

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


@span("loading")
@span("purpose", "an exchange about the data")
class IndexedLoader(ShardedLoader):
    """A `DataLoader` over a map-style dataset, or a sequence of ready batches."""

    def __init__(self, loader: Any, name: str, comm: Communicator, seeds: Seeds, split: bool | None) -> None:
        super().__init__(loader, name, comm, seeds, split)
        if isinstance(loader, DataLoader):
            batched = loader.batch_sampler is not None
            self._sampler: Any = loader.batch_sampler if batched else loader.sampler
            self._reader = _Reader(loader.dataset, loader.collate_fn, batched, seeds)
        else:
            self._sampler = range(len(loader))
            self._reader = _Reader(loader, None, False, seeds)
        self._requests = _Requests()
        self._workers = Workers(loader, self._reader, self._requests) if needs_workers(loader) else None
        self._compared = self.declared or comm.topology.world_size == 1
        self._follows_rank_zero = False
        # What the workers have begun to load: for which epoch, update size and count of batches.
        self._ahead: tuple[int, int, int, Iterator[MicroBatch]] | None = None
        self._sampler_attributes = Attributes(self._sampler, skips=lambda value: value is self._reader.dataset)
        self._sampler_at_start: Mapping[str, Any] = {}
        self._reading_changes_sampler = False
        self._dataset_attributes = Attributes([self._reader.dataset, self._reader.collate])
        # The dataset's generators in the middle of an epoch, until that epoch has been set.
        self._saved_generators: Mapping[str, Any] = {}

    def close(self) -> None:
        self._ahead = None
        if self._workers is not None:
            self._workers.close()

    def announce_epoch(self, epoch: int) -> None:
        super().announce_epoch(epoch)
        self._reader.epoch = epoch

    def end_epoch(self) -> None:
        super().end_epoch()
        self._reading_changes_sampler |= self._sampler_attributes.signatures() != self._sampler_at_start

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self._reading_changes_sampler}

    def own_state(self) -> dict[str, Any]:
        return dict(self._saved_generators) or self._dataset_attributes.generators()

    def load_own_state(self, state: Mapping[str, Any]) -> None:
        self._dataset_attributes.restore(state)
        self._saved_generators = state if self.updates_done else {}

    def _replay_epoch(self, epoch: int, size: int, *, has_changed: bool) -> None:
        """Only indices are drawn. A sampler with no `set_epoch` may count its epochs where no attribute shows it."""
        self._reading_changes_sampler = has_changed
        unknown = filter(may_have_hidden_state, self._samplers()[1:])
        if any(has_changed or not has_set_epoch(sampler) for sampler in unknown):
            collections.deque(itertools.islice(self._order(epoch), self.limit), maxlen=0)

    def _updates(self, epoch: int, size: int) -> Iterator[GlobalBatch]:
        if self.keeps_position:
            self._sampler_at_start = self._sampler_attributes.signatures()
        if self._saved_generators:
            self._dataset_attributes.restore(self._saved_generators)
            self._saved_generators = {}
        direct = self._direct_order(epoch)
        order = self._order(epoch) if direct is None else map(direct.__getitem__, range(len(direct)))
        head = list(itertools.islice(order, _ORDER_RUN))
        order = itertools.chain(head, order)
        if not self._compared:
            generators = self.own_state()
            self._compare_datasets(head)
            self._dataset_attributes.restore(generators)
            self._compared = True
        if not self.split and self.comm.topology.world_size > 1:
            order = self._agree_on_order(head, order)
        if self.keeps_position:
            self._require_same_split()
            head = list(itertools.islice(order, 4))
            self._check_order(digest(head), "sampler")
            order = itertools.chain(head, order)
        if direct is not None and not self.split and not self._follows_rank_zero:
            return self._direct_round_robin_updates(epoch, direct, size)
        # Only indices are passed over, so a resumed run loads nothing that it has seen.
        left = itertools.islice(enumerate(order), self._own_done if self.split else self.updates_done * size, None)
        if self.split:
            return self._split_updates(self._load(epoch, ((epoch, *item) for item in left)), size, self.updates_done)
        return self._round_robin_updates(epoch, left, size)

    def _round_robin_updates(self, epoch: int, order: Iterator[tuple[int, Any]], size: int) -> Iterator[GlobalBatch]:
        topology = self.comm.topology
        share = slice(topology.data_rank, None, topology.data_size)
        groups = groups_of(order, size)
        loaded: Iterator[MicroBatch] = iter(())
        # A rank that never gets a batch must not search a sampler that may be endless for one.
        if topology.data_rank < size:
            groups, ahead = itertools.tee(groups)
            loaded = self._load(epoch, ((epoch, *item) for group in ahead for item in group[share]))
        for group in groups:
            yield round_robin(list(itertools.islice(loaded, len(group[share]))), len(group), topology)

    def _direct_round_robin_updates(self, epoch: int, order: DirectOrder, size: int) -> Iterator[GlobalBatch]:
        topology, first = self.comm.topology, self.updates_done * size
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[:3] == (epoch, size, len(order)) and not first:
            loaded = ahead[3]
        else:
            loaded = self._load(epoch, self._own_batches(epoch, order, size, first))
        for start in range(first, len(order), size):
            count = min(size, len(order) - start)
            own = len(range(topology.data_rank, count, topology.data_size))
            update = round_robin(list(itertools.islice(loaded, own)), count, topology)
            if self._reads_across_epochs and start + size >= len(order):
                self._ahead = epoch + 1, size, len(order), loaded
            yield update

    @property
    def _reads_across_epochs(self) -> bool:
        """Workers that stay may begin the next epoch early. If a hook then changes the dataset, they are replaced."""
        stays = self._workers is not None and self.loader.persistent_workers
        return stays and self.keeps_position and not self.limit and not has_set_epoch(self._reader.dataset)

    def _own_batches(self, epoch: int, order: DirectOrder | None, size: int, first: int) -> Iterator[Wanted]:
        topology = self.comm.topology
        while order is not None and topology.data_rank < min(size, len(order)):
            for start in range(first, len(order), size):
                for index in range(start + topology.data_rank, min(start + size, len(order)), topology.data_size):
                    yield epoch, index, order[index]
            epoch, first = epoch + 1, 0
            order = self._direct_order(epoch) if self._reads_across_epochs else None

    def _direct_order(self, epoch: int) -> DirectOrder | None:
        if getattr(self.loader, "generator", None) is not None:
            return None
        self.seeds.apply("order", epoch, 0)
        return direct_order(self._sampler)

    def _order(self, epoch: int) -> Iterator[Any]:
        generator = getattr(self.loader, "generator", None)
        if generator is not None and not (epoch and self.loader.persistent_workers):
            # torch takes its workers' seed from the user's generator first, and the shuffle depends on that.
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        self.seeds.apply("order", epoch, 0)
        sampler = iterate(self._sampler)
        for run in itertools.count(1):
            # A copy, since some samplers refill the list that they have just given.
            keys = [list(key) if isinstance(key, list) else key for key in itertools.islice(sampler, _ORDER_RUN)]
            heartbeat.beats += 1
            yield from keys
            if len(keys) < _ORDER_RUN:
                return
            self.seeds.apply("order", epoch, run)

    def _load(self, epoch: int, wanted: Iterator[Wanted]) -> Iterator[MicroBatch]:
        shard_id = self._shard_id
        requests: Iterator[Request] = ((when, index, shard_id, keys) for when, index, keys in wanted)
        requests, self._requests.requests = itertools.tee(requests)
        if self._workers is None:
            loaded: Iterator[Any] = map(self._reader.__getitem__, self._requests)
        else:
            loaded = self._workers.start(self.seeds.value("workers", epoch, shard_id))
        for request, (batch, samples) in zip(requests, loaded, strict=True):
            heartbeat.beats += 1
            yield MicroBatch(request[1], batch, samples, shard_id)

    def _agree_on_order(self, head: list[Any], order: Iterator[Any]) -> Iterator[Any]:
        """Handle a sampler that differs between ranks, by design or through a generator of its own."""
        length = length_of(self._sampler)
        if len(set(self.comm.all_gather_object((length, digest(head))))) == 1:
            self.split = False
            return order
        if length is None:
            raise ConfigurationError(
                f"The {self.name} loader's sampler has no length and gives each rank another order. Seed its "
                "generator alike on all ranks or, if each rank is meant to have its own share, pass "
                "abreast.data.split_by_user(loader)."
            )
        keys = list(order)
        if self.split is None and self._is_partition(keys):
            self._decide(True, "its sampler gives each rank other samples")
            return iter(keys)
        if not self._follows_rank_zero:
            inform(f"The {self.name} loader's sampler orders the data differently on each rank. All follow rank 0's.")
        self.split, self._follows_rank_zero = False, True
        return iter(self.comm.broadcast_object(keys))

    def _is_partition(self, keys: list[Any]) -> bool:
        own = {str(key) for item in leaves(keys) for key in _as_list(item)}
        shares = dict(self.comm.all_gather_object((self.comm.topology.data_rank, own))).values()
        covered = len(set().union(*shares))
        repeats = sum(map(len, shares)) - covered
        # A sampler that splits may pad the ranks to one length, which repeats fewer samples than there are ranks.
        if len(shares) == 1 or repeats >= min(len(shares), max(map(len, shares)) / 2):
            return False
        if covered < 0.9 * (length_of(self._reader.dataset) or 0) and not any(
            hasattr(part, "rank") for part in parts_of(self.loader)
        ):
            self._refuse("its sampler picks other rows on each, which together are only a part of it")
        return True

    def _compare_datasets(self, head: list[Any]) -> None:
        self._require_same_rows(self._reader.dataset)
        probe = self.comm.broadcast_object(head[:1])
        if not probe:
            return
        first = self._probe(probe[0])
        prints = self.comm.all_gather_object(first)
        unlike = [differences(prints[0], other) for other in prints]
        if any(unlike):
            # What changes from one reading to the next on the same rank is noise, not other data.
            noise = set().union(*self.comm.all_gather_object(differences(first, self._probe(probe[0]))))
            for rank, places in enumerate(unlike):
                if places - noise:
                    self._refuse(f"ranks 0 and {rank} read different samples at the same indices")

    def _probe(self, keys: Any) -> Fingerprint:
        request = (0, 0, 0, keys)
        if self._workers is None:
            return fingerprint(self._reader[request][0])
        # In a worker, since a dataset may open files lazily or depend on `worker_init_fn`.
        workers = Workers(self.loader, replace(self._reader, epoch=None), _Requests([request]), probe=True)
        try:
            return fingerprint(next(workers.start(self.seeds.value("workers", 0, 0)))[0])
        finally:
            workers.close()


def _as_list(item: Any) -> list[Any]:
    return item.reshape(-1).tolist() if hasattr(item, "reshape") else [item]
