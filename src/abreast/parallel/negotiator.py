"""Collectives inside a user's step, which ranks may reach in any order or not at all.

Ranks that call different collectives hang. So before each collective, the ranks exchange requests. The most urgent
request goes first, and the ranks that wanted something else, or have finished, join in through a server function.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from torch import nn

from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.utils.patching import Patches


class Kind(IntEnum):
    """Most urgent first."""

    GATHER_WEIGHTS = 0
    GATHER_IN_FLOAT32 = 1
    SCATTER_GRADIENTS = 2
    NORM_FORWARD = 3
    ROWS_FORWARD = 4
    NORM_BACKWARD = 5
    ROWS_BACKWARD = 6
    BACKWARD_DONE = 7
    GRADIENTS = 8
    CLOSURE_LOSS = 9
    OPTIMIZER_STEP = 10
    FINISHED = 11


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


class CallMismatchError(TrainingError):
    """The ranks have finished a round in different calls. Its argument is another rank's `call_id`."""


class Writes(Protocol):
    """What steps have written to weights, which the ranks share when none of them is in the middle of a pass."""

    def are_pending(self) -> bool: ...

    def share(self) -> None: ...


class CollectiveNegotiator:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        # How this rank joins each kind of collective that it has no use for itself.
        self.servers: dict[Kind, Callable[[Decision], None]] = {}
        # Servers that do not by themselves make the ranks negotiate at the end of a round.
        self.passive_servers: dict[Kind, Callable[[Decision], None]] = {}
        # The number of negotiations so far in this round, which is the same on all ranks.
        self.clock = 0
        self.finishing = False
        self.writes: Writes | None = None

    def negotiate(self, request: Request, *, flag: bool = False) -> Decision:
        """Serve the other ranks' requests until it is this request's turn."""
        finished = request.kind is Kind.FINISHED
        while True:
            own = [-request.code, 0 if finished else request.code, finished, flag]
            if self.writes is not None:
                own.append(request.kind >= Kind.BACKWARD_DONE and self.writes.are_pending())
            first, rival, anyone_finished, anyone_flagged, *written = self._comm.reduce_values(own, "max")
            decision = Decision(Request.of(-first), Request.of(rival), bool(anyone_finished), bool(anyone_flagged))
            self.clock += 1
            if self.writes is not None and any(written) and decision.request.kind >= Kind.BACKWARD_DONE:
                self.writes.share()
            if decision.request == request:
                return decision
            if decision.request.kind is Kind.FINISHED:
                raise CallMismatchError(decision.request.subject)
            kind = decision.request.kind
            (self.servers.get(kind) or self.passive_servers[kind])(decision)

    def finish_round(self, call_id: int = 0) -> None:
        """Serve the other ranks until all have finished their micro-batch. Free if nothing can need it."""
        if self.servers:
            self.finishing = True
            self.negotiate(Request(Kind.FINISHED, subject=call_id))
            self.finishing, self.clock = False, 0


def let_generate_run_alone(module: nn.Module, patches: Patches) -> None:
    """On sharded weights, transformers makes all ranks vote after each token, and so hangs if one has no batch."""

    def generate(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs | {"synced_gpus": False})

    for layer in module.modules():
        # Of its class, since peft's wrappers only pass the name on to the model inside.
        if hasattr(type(layer), "generate") and hasattr(layer, "generation_config"):
            patches.wrap(layer, "generate", generate)
