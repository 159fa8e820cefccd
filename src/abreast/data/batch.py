"""The units of work: a micro-batch, and one rank's share of a global batch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class MicroBatch:
    """One batch of the user's loader."""

    index: int
    batch: Any
    # How many samples the loader collated, where it knows.
    samples: int | None = None
    # Tells apart micro-batches that share an `index`: slices, and data that the user split.
    shard_id: int = 0
    weight: float = 0.0
    # A padding batch only keeps this rank in step with the others. It leaves no trace.
    is_padding: bool = False
    # For a stream that can be restored: which worker read this batch, and the stream's state afterwards.
    cursor: tuple[int, Any] | None = None
    # If a pass has been ended and is to be run again: the batch as its start hook left it.
    started: Any = None
    # Whether this rank will begin the step on it once more, as an interleaved pipeline does. It then logs nothing yet.
    runs_again: bool = False


@dataclass(slots=True)
class GlobalBatch:
    """This rank's share of one optimizer step, or of one round of evaluation."""

    # The same length on every rank, with `None` where this rank has nothing to run.
    slots: list[MicroBatch | None]
    # If some rank has no micro-batch at all: a rank that has one.
    donor_rank: int | None = None
    # The updates before this one.
    step: int = 0
    micro_batches: list[MicroBatch] = field(init=False)

    def __post_init__(self) -> None:
        self.micro_batches = [micro for micro in self.slots if micro is not None]


def groups_of(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group
