"""What a rank may ask of the others in the middle of a step, and what they decide."""

from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """Most urgent first."""

    GATHER_WEIGHTS = 0
    GATHER_IN_FLOAT32 = 1
    SCATTER_GRADIENTS = 2
    NORM_FORWARD = 3
    ROWS_FORWARD = 4
    EXPERTS_FORWARD = 5
    NORM_BACKWARD = 6
    ROWS_BACKWARD = 7
    EXPERTS_BACKWARD = 8
    BACKWARD_DONE = 9
    GRADIENTS = 10
    CLOSURE_LOSS = 11
    OPTIMIZER_STEP = 12
    FINISHED = 13
    # Only in a static schedule: the sum that ends it.
    END = 14


class Request(NamedTuple):
    """Packs into the 53 bits that a float64 holds exactly, and sorts in the order of its fields."""

    kind: Kind
    order: int = 0
    subject: int = 0

    @property
    def code(self) -> int:
        return self.kind << 48 | self.order << 20 | self.subject

    @staticmethod
    def of(code: float) -> "Request":
        bits = int(code)
        return Request(Kind(bits >> 48), bits >> 20 & ORDER_MAX, bits & (1 << 20) - 1)


ORDER_MAX = (1 << 28) - 1


class Decision(NamedTuple):
    request: Request
    # The least urgent request of a rank that has not finished.
    rival: Request
    anyone_finished: bool
    anyone_flagged: bool
    # Whether it comes from a static schedule. The three fields above then say nothing.
    is_scheduled: bool = False
