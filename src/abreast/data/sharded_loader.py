"""Grouping a loader's micro-batches into updates, and finding this rank's share of each."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch.utils.data import DataLoader, DistributedSampler

from abreast.config import Topology
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.data.fingerprint import chosen_rows
from abreast.data.inspection import is_plain_loader, length_of, parts_of
from abreast.data.position import has_set_epoch, restore_samplers, sampler_state, set_epoch
from abreast.data.slices import slice_update
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, ConfigurationError, inexact, inform, warn
from abreast.utils.attributes import Attributes
from abreast.utils.heartbeat import heartbeat
from abreast.utils.randomness import Seeds
from abreast.utils.spans import span


@span("loading")
@span("purpose", "an exchange about the data")
class ShardedLoader(ABC):
    """One loader for the length of one Trainer call. All ranks iterate it together."""

    def __init__(self, loader: Any, name: str, comm: Communicator, seeds: Seeds, split: bool | None) -> None:
        self.loader = loader
        self.name = name
        self.comm = comm
        self.seeds = seeds
        self.declared = split is not None
        self.keeps_position = False
        # The lengths of the dataset and of the loader, which may depend on the epoch: as the script made them, and now.
        self._first_lengths: list[int | None] = []
        self._lengths: list[int | None] = []
        self._rows: list[str] = []
        # What persistent workers have a copy of, and its signatures at the time.
        stays = is_plain_loader(loader) and loader.persistent_workers
        self._copied = Attributes([loader.dataset, loader.collate_fn] if stays else [])
        self._copied_as = self._copied.signatures()
        # The most batches in an epoch, of all ranks together.
        self.limit: int | None = None
        # In the current epoch: the updates handed out, and this rank's micro-batches among them.
        self.updates_done = 0
        self._own_done = 0
        self._samplers_at_start: dict[str, Any] | None = None
        # A digest of the epoch's first batches, where they are known by index.
        self._order_digest: str | None = None
        # By worker, a stream's state after the last batch that was handed out, and the index of its next.
        self._cursors: dict[int, Any] = {}
        self._before_latest: tuple[int, int, dict[int, Any]] = 0, 0, {}
        self._was_split = self._is_split_forbidden = False
        self._remainder: Iterator[GlobalBatch] = iter(())
        # Whether each rank has its own data. None until the first batches have told.
        self.split = split
        if comm.topology.world_size == 1:
            self.split = False
        elif split is None:
            self._look_for_distributed_sampler()
        else:
            self._decide(split, "as declared")
        if not getattr(loader, "in_order", True) and is_plain_loader(loader):
            warn(f"The {name} loader has in_order=False, but a run is reproducible only in order. It is kept so.")

    @abstractmethod
    def _updates(self, epoch: int, size: int) -> Iterator[GlobalBatch]: ...

    @abstractmethod
    def close(self) -> None:
        """End the loader's worker processes."""

    @abstractmethod
    def _replay_epoch(self, epoch: int, size: int, *, has_changed: bool) -> None:
        """Bring the loader to where reading that epoch left it. `has_changed` is the position's "replay"."""

    def keep_position(self, size: int) -> int | None:
        """For training data, whose place a checkpoint holds. Returns the updates in an epoch. A collective."""
        self.keeps_position = True
        self._rows = chosen_rows(self._dataset)
        count = self.count_updates(size)
        self._first_lengths = self._lengths
        return count

    def updates(self, epoch: int, size: int) -> Generator[GlobalBatch, None, None]:
        """The epoch's updates, of `size` micro-batches each. After `load_state_dict`, only the remaining updates."""
        topology = self.comm.topology
        self._end_stale_workers()
        if not self.keeps_position:
            self.updates_done = self._own_done = 0
        elif self._samplers_at_start is None:
            self._samplers_at_start = sampler_state(self._samplers())
        else:
            restore_samplers(self._samplers(), self._samplers_at_start)
        cursors = dict(self._cursors)
        self._remainder = self._updates(epoch, size)
        if self.limit is not None:
            self._remainder = self._limited(self._remainder, size, self.limit)
        for update in self._remainder:
            if self._is_split_forbidden:
                self.forbid_split()
            self._before_latest = self.updates_done, self._own_done, cursors
            cursors = dict(self._cursors)
            self.updates_done += 1
            self._own_done += len(update.micro_batches)
            heartbeat.beats += 1
            yield slice_update(update, topology) if topology.slice_count > 1 else update

    def forbid_split(self) -> None:
        """For an exact run. Where only the first batches can tell, the error comes with them."""
        self._is_split_forbidden = True
        if self.split:
            raise inexact(
                f"{self.name} data that is already split by rank",
                "its batches then depend on the number of ranks",
                "Give every rank the same loader, with no DistributedSampler",
            )

    def limit_to(self, limit: int | float | None) -> None:
        """A number of batches, or a share of them. A collective."""
        if isinstance(limit, float) and limit < 1:
            if (total := self.count_updates(1)) is None:
                raise ConfigurationError(
                    f"The {self.name} data has no length to take {limit} of. Give a number of batches."
                )
            self.limit = max(1, int(limit * total))
        elif not isinstance(limit, float):
            self.limit = limit

    def _limited(self, updates: Iterator[GlobalBatch], size: int, limit: int) -> Iterator[GlobalBatch]:
        topology = self.comm.topology
        for start, update in zip(range(self.updates_done * size, limit, size), updates, strict=False):
            if start + size > limit:
                stride, offset = (topology.data_size, topology.data_rank) if self.split else (1, 0)
                own = [micro for micro in update.micro_batches if micro.index * stride + offset < limit]
                # Ranks that have run out of their own data may leave others with more than their turn.
                rounds, donor_rank, idle = self.comm.reduce_values(
                    [len(own), -topology.rank if own else -math.inf, not own], "max"
                )
                if not rounds:
                    return
                update = GlobalBatch([*own, *[None] * (int(rounds) - len(own))], int(-donor_rank) if idle else None)
            yield update

    def end_epoch(self) -> None:
        # A sampler or a stream may draw, or move on to its next epoch, only when it is asked for more.
        next(self._remainder, None)
        self.updates_done = self._own_done = 0
        self._samplers_at_start, self._order_digest, self._cursors = None, None, {}

    def state_dict(self) -> dict[str, Any]:
        """The position that has been handed out, not that which has been read ahead."""
        return {
            "samples": self._lengths[0],
            "batches": self._lengths[1],
            "first_lengths": self._first_lengths,
            "limit": self.limit,
            "rows": self._rows,
            "split": bool(self.split),
            "workers": getattr(self.loader, "num_workers", 0),
            "updates": self.updates_done,
            "own": self._own_done,
            "order": self._order_digest,
            "samplers": self._samplers_at_start or sampler_state(self._samplers()),
            "cursors": dict(self._cursors),
        }

    @contextmanager
    def without_latest_batch(self) -> Iterator[None]:
        """Inside the block, `state_dict` gives the position before the latest global batch.

        For a batch that was not trained on.
        """
        now = self.updates_done, self._own_done, self._cursors
        self.updates_done, self._own_done, self._cursors = self._before_latest
        try:
            yield
        finally:
            self.updates_done, self._own_done, self._cursors = now

    def change_since(self, saved: Mapping[str, Any], epoch: int) -> tuple[str, object, object] | None:
        """What is not as it was when `saved` was taken, with its value then and now."""
        at_the_save = [saved["samples"], saved["batches"]]
        known = [saved.get("first_lengths", at_the_save), at_the_save]
        same = self._first_lengths in known or ("first_lengths" not in saved and self._had_lengths(at_the_save, epoch))
        if not same and (saved["split"] or not self.split):
            names = "the training dataset's length", "the number of batches in an epoch"
            return next(each for each in zip(names, known[0], self._first_lengths, strict=True) if each[1] != each[2])
        if saved.get("limit") != self.limit:
            return "the limit on training batches", saved.get("limit"), self.limit
        if saved["rows"] != self._rows and known[0][0] == self._first_lengths[0]:
            return "the training Subset", "one choice of rows", "another, as an unseeded random_split makes it"
        return None

    def _had_lengths(self, lengths: list[int | None], epoch: int) -> bool:
        """For a checkpoint that has only the lengths of the epoch in which, or after which, it was saved."""
        for each in range(max(0, epoch - 1), epoch + 1):
            self.announce_epoch(each)
            if lengths == [length_of(self._dataset), length_of(self.loader)]:
                return True
        return False

    def load_state_dict(self, saved: Mapping[str, Any], epoch: int, size: int) -> None:
        """A collective."""
        self._was_split = saved["split"]
        if saved["split"]:
            self.split = self.declared = True
        has_changed = bool(self.comm.reduce_values([saved.get("replay", False)])[0])
        for earlier in range(epoch):
            # `set_epoch` may build on what it did for the previous epoch.
            self.announce_epoch(earlier)
            self._replay_epoch(earlier, size, has_changed=has_changed)
        self.updates_done, self._own_done, self._order_digest = saved["updates"], saved["own"], saved["order"]
        self._cursors = dict(saved["cursors"])
        if self.updates_done:
            self._samplers_at_start = saved["samplers"] or None
        else:
            # Now, since the next epoch's `set_epoch` came after this state.
            restore_samplers(self._samplers(), saved["samplers"])

    def own_state(self) -> dict[str, Any]:
        """What differs between ranks even where they share the data."""
        return {}

    def load_own_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027 (optional)
        pass

    def _check_order(self, digest: str, source: str) -> None:
        before, self._order_digest = self._order_digest, digest
        if self.updates_done and before not in (None, digest):
            warn(
                f"The {self.name} {source} does not give this epoch the order that it had before the resume, so some "
                f"samples come twice in it and others not at all. Give the {source} state_dict and load_state_dict."
            )

    def _require_same_split(self) -> None:
        if self.updates_done and bool(self.split) != self._was_split:
            raise CheckpointError(
                f"The {self.name} data is now split by rank, so the checkpoint's place in the middle of an epoch means "
                "nothing in it. Resume on as many ranks as before, or pass weights_only=True."
            )

    def _samplers(self) -> list[Any]:
        dataset = getattr(self.loader, "dataset", None)
        return (
            [part for part in parts_of(self.loader) if part is not dataset]
            if isinstance(self.loader, DataLoader)
            else []
        )

    def _note_cursors(self, micro_batches: Iterable[MicroBatch]) -> None:
        for micro in micro_batches:
            if micro.cursor is not None:
                worker, state = micro.cursor
                # The latest comes last.
                self._cursors.pop(worker, None)
                self._cursors[worker] = state

    def count_updates(self, size: int) -> int | None:
        """How many updates an epoch has, where the loaders know their lengths. A collective."""
        length = length_of(self.loader)
        # Kept for checkpoints: a sampler may draw its order to count it, and a save must not change the run.
        self._lengths = [length if self._dataset is self.loader else length_of(self._dataset), length]
        topology = self.comm.topology
        if length is not None and self.split:
            length = (length - 1) * topology.data_size + topology.data_rank + 1
        most, unknown = self.comm.reduce_values([length or 0, length is None], "max")
        count = self.limit if unknown else min(most, self.limit or most)
        return None if count is None else math.ceil(count / size)

    def announce_epoch(self, epoch: int) -> None:
        for part in filter(has_set_epoch, parts_of(self.loader)):
            self._end_stale_workers()
            set_epoch(part, epoch, self.seeds)
            if part is self._dataset:
                # Workers make the same call on their copies.
                self._copied_as = self._copied.signatures()

    def _end_stale_workers(self) -> None:
        """Restart persistent workers if a hook has changed the dataset.

        They would miss the change, unlike a resumed run's.
        """
        if (now := self._copied.signatures()) != self._copied_as:
            self._copied_as = now
            self.close()

    @property
    def _dataset(self) -> Any:
        return getattr(self.loader, "dataset", self.loader)

    @property
    def _shard_id(self) -> int:
        return self.comm.topology.data_rank if self.split else 0

    def _decide(self, split: bool, reason: str) -> None:
        if split and self.comm.topology.slice_count > 1:
            raise ConfigurationError(
                f"The {self.name} data is already split by rank ({reason}), but strategy='dp' cuts up batches "
                "that all ranks share. Use strategy='ddp', or give every rank the same loader."
            )
        self.split = split
        verdict = (
            "already split by rank, so it is not split again" if split else "the same on all ranks, so it is dealt out"
        )
        other = "same_on_all_ranks" if split else "split_by_user"
        override = "" if self.declared else f" To override: abreast.data.{other}(loader)."
        inform(f"The {self.name} data is {verdict} ({reason}).{override}")

    def _require_same_rows(self, dataset: Any) -> None:
        (length, rows), *others = self.comm.all_gather_object((length_of(dataset), chosen_rows(dataset)))
        for rank, (other_length, other_rows) in enumerate(others, start=1):
            if other_length != length:
                self._refuse(f"rank 0 has {length} items and rank {rank} has {other_length}")
            if other_rows != rows:
                self._refuse(f"ranks 0 and {rank} hold different rows of it, as an unseeded random_split leaves them")

    def _refuse(self, evidence: str) -> NoReturn:
        raise ConfigurationError(
            f"The {self.name} dataset differs between ranks: {evidence}. Each rank runs the whole script, so "
            "seed whatever makes, shuffles or splits the data (torch.manual_seed(0) at its top, or a seeded "
            "generator). If each rank is meant to have its own data, pass abreast.data.split_by_user(loader)."
        )

    def _split_updates(self, own: Iterator[MicroBatch], size: int, first: int = 0) -> Iterator[GlobalBatch]:
        """Updates over the ranks' sequences, interleaved. A rank that has run out leaves its places empty."""
        topology = self.comm.topology
        upcoming = next(own, None)
        for start in itertools.count(first * size, size):
            places = range(start + (topology.data_rank - start) % topology.data_size, start + size, topology.data_size)
            taken: list[MicroBatch | None] = []
            while upcoming is not None and len(taken) < len(places):
                taken.append(upcoming)
                upcoming = next(own, None)
            donor_rank = -topology.rank if taken else -topology.world_size
            most, any_idle, first_donor, any_left = self.comm.reduce_values(
                [len(taken), not taken, donor_rank, upcoming is not None], "max"
            )
            self._note_cursors(filter(None, taken))
            if most:
                yield GlobalBatch(taken + [None] * (int(most) - len(taken)), int(-first_donor) if any_idle else None)
            if not any_left:
                return

    def _look_for_distributed_sampler(self) -> None:
        sampler = next((part for part in parts_of(self.loader) if isinstance(part, DistributedSampler)), None)
        if sampler is None or sampler.num_replicas == 1:
            return
        topology = self.comm.topology
        if topology.slice_count == 1 and (sampler.num_replicas, sampler.rank) != (
            topology.data_size,
            topology.data_rank,
        ):
            raise ConfigurationError(
                f"The {self.name} loader's DistributedSampler is for rank {sampler.rank} of "
                f"{sampler.num_replicas}, but this is data rank {topology.data_rank} of {topology.data_size}. "
                "Remove the sampler: Abreast deals out an ordinary loader by itself."
            )
        self._decide(True, "it has a DistributedSampler")
        if sampler.total_size > (rows := length_of(sampler.dataset) or 0) and length_of(sampler) == sampler.num_samples:
            warn(
                f"The {self.name} loader's DistributedSampler repeats {sampler.total_size - rows} sample(s) to "
                "even out the ranks. Remove the sampler and each sample counts once."
            )


def round_robin(own: list[MicroBatch], count: int, topology: Topology) -> GlobalBatch:
    """This rank's update, where the i-th of `count` micro-batches went to data rank i mod N."""
    rounds = math.ceil(count / topology.data_size)
    return GlobalBatch([*own, *[None] * (rounds - len(own))], donor_rank=0 if count < topology.data_size else None)
