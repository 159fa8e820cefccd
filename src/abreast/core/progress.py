"""How far a run has come, and the pieces of work that it is made of."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from torch import Tensor

Stage = Literal["train", "validation", "test", "predict"]
# SIGTERM or SIGUSR1, SIGUSR1 alone, and Ctrl-C.
Signal = Literal["termination", "warning", "interrupt"]


@dataclass
class Progress:
    epoch: int = 0
    global_step: int = 0
    # The latest update's, over all ranks.
    loss: Tensor | float | None = None
    # The kind of pass that is running, and whether it is the validation before training.
    stage: Stage | None = None
    sanity_checking: bool = False
    # A wish of this rank alone, until the ranks agree on it at a step boundary.
    should_stop: bool = False
    # Likewise: what this rank has received.
    signals: set[Signal] = field(default_factory=set)


@dataclass(slots=True)
class MicroBatch:
    """One batch of the user's loader."""

    index: int
    batch: Any
    # How many samples the loader collated, where it knows.
    samples: int | None = None
    # Tells apart micro-batches that share an `index`: slices, and data that the user split.
    lane: int = 0
    weight: float = 0.0
    # A muted pass only keeps this rank in step with the others. It leaves no trace.
    muted: bool = False
    # For a stream that can be restored: which worker read this batch, and the stream's state afterwards.
    cursor: tuple[int, Any] | None = None


@dataclass(slots=True)
class Update:
    """This rank's share of one optimizer step, or of one round of evaluation."""

    # The same length on every rank, with `None` where this rank has nothing to run.
    slots: list[MicroBatch | None]
    # If some rank has no micro-batch at all: a rank that has one.
    lender: int | None = None

    @property
    def micro_batches(self) -> list[MicroBatch]:
        return [micro for micro in self.slots if micro is not None]


class Status(Enum):
    STEPPED = "stepped"
    # Every micro-batch was skipped.
    EMPTY = "empty"
    NON_FINITE = "non-finite"
    # The loss scale was too large; the data is not to blame.
    OVERFLOW = "overflow"


@dataclass(slots=True)
class Outcome:
    """What became of an update. All but `local_losses` is the same on every rank."""

    status: Status
    # The sum of the ranks' `Steps.votes()`.
    votes: list[float]
    # The weighted mean. A tensor is left on its device until someone wants to read it.
    loss: Tensor | float | None = None
    local_losses: list[tuple[MicroBatch, Tensor]] = field(default_factory=list)
    # From an engine that does not wait for its device: true there if the update was non-finite after all.
    dropped: Tensor | None = None
    # Likewise, if its loss scale was too large.
    overflowed: Tensor | None = None
