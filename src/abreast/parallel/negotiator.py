"""Collectives inside a user's step, which ranks may reach in any order or not at all.

Ranks that call different collectives hang. So before each collective, the ranks exchange requests. The most urgent
request goes first, and the ranks that wanted something else, or have finished, join in through a server function.

Once updates have had the same decisions, those become a static schedule, and the requests are no longer sent. Every
rank then takes part in each collective of the schedule, in order. A rank that wants something else serves them until
its own comes up. If it never does, the rank vetoes at the next sum, and all ranks negotiate the rest of the update.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from abreast._compat.process_groups import count_default_collectives
from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.parallel.requests import Decision, Kind, Request
from abreast.parallel.static_schedule import StaticSchedule
from abreast.utils.patching import Patches

# A rank may serve one of these that it needs later, and then have it again, with the same result.
_REPEATABLE = frozenset(
    {Kind.GATHER_WEIGHTS, Kind.GATHER_IN_FLOAT32, Kind.SCATTER_GRADIENTS, Kind.EXPERTS_FORWARD, Kind.EXPERTS_BACKWARD}
)
_FINISHED = Request(Kind.FINISHED)
_NOTHING = nullcontext()


class CallMismatchError(TrainingError):
    """The ranks have finished a round in different calls. Its argument is another rank's `call_id`."""


class Writes(Protocol):
    """What steps have written to weights, which the ranks share when none of them is in the middle of a pass."""

    def are_pending(self) -> bool: ...

    def share(self) -> None: ...


class SumServer(NamedTuple):
    """How a rank joins a `CollectiveNegotiator.sum` that it has no term for."""

    zeros: Callable[[Request], Tensor]
    take_total: Callable[[Request, Tensor], None]


class _Update:
    """The state of one `CollectiveNegotiator.update` block."""

    def __init__(self, schedule: StaticSchedule) -> None:
        self.schedule = schedule
        # What is left of the schedule. All ranks empty it together if they leave it.
        self.ahead = deque(schedule.order)
        self.is_scheduled = bool(self.ahead)
        # The rounds that this rank has finished, and those that the schedule has. Only a schedule lets them differ.
        self.rounds = self.scheduled_rounds = 0
        self.has_wanted_all = True
        self.decisions: list[Request] | None = []
        # Whether every round has a negotiation even under a schedule, so that no rank can go on ahead.
        self.meets_in_each_round = False
        self._default_collectives = count_default_collectives()

    def has_own_collectives(self) -> bool:
        """Whether a step has called torch.distributed itself. A rank that waits there in a later round serves none."""
        return not self.meets_in_each_round and count_default_collectives() != self._default_collectives


class CollectiveNegotiator:
    def __init__(self, comm: Communicator, *, learns: bool = False, peers: Communicator | None = None) -> None:
        """
        Args:
            comm: The ranks that serve each other.
            learns: Whether updates that are alike get a static schedule.
            peers: Those of them that a `sum` is over, if neighbouring ranks run the same micro-batch.
        """
        self._comm, self._learns = comm, learns
        self.peers, self.ranks = peers or comm, comm.topology.world_size
        # How this rank joins each kind of collective that it has no use for itself.
        self.servers: dict[Kind, Callable[[Decision], None] | SumServer] = {}
        # Servers that do not by themselves make the ranks negotiate at the end of a round.
        self.passive_servers: dict[Kind, Callable[[Decision], None]] = {}
        # The number of decisions so far in this update or round, which is the same on all ranks.
        self.clock = 0
        self.finishing = False
        self.writes: Writes | None = None
        self._schedules: dict[Hashable, StaticSchedule] = defaultdict(StaticSchedule)
        self._update: _Update | None = None
        self._is_agreed = False

    def negotiate(self, request: Request, *, flag: bool = False) -> Decision:
        """Serve the other ranks' requests until it is this request's turn."""
        return _scheduled(request) if self._is_agreed else self._await_turn(request, flag, None)[0]

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Around an engine's own work, in which all ranks make the same requests. None of them is sent."""
        self._is_agreed = True
        try:
            yield
        finally:
            self._is_agreed = False

    def sum(self, request: Request, term: Tensor) -> Tensor:
        """The sum of the terms of the ranks that make this request. Its kind must have a `SumServer`."""
        total = self._await_turn(request, False, term)[1]
        assert total is not None
        return total

    def finish_round(self, call_id: int = 0) -> None:
        """Serve the other ranks until all have finished their micro-batch. Free if nothing can need it."""
        if self.servers:
            self.finishing = True
            # A rank that has gone on ahead waits in a round whose call it no longer knows.
            is_scheduled = self._update is not None and self._update.is_scheduled
            self.negotiate(_FINISHED if is_scheduled else Request(Kind.FINISHED, subject=call_id))
            self.finishing = False
            if self._update is None:
                self.clock = 0
        if self._update is not None:
            self._update.rounds += 1

    def update(self, kind: Hashable) -> AbstractContextManager[None]:
        """Around rounds that may follow a static schedule. All ranks give the same `kind` for the same rounds.

        A rank may leave `finish_round` early in here, so no other collective may come before `end_update`.
        """
        # Code between rounds has run the model, as a loader may. One rank might do so again while others are in here.
        self._learns = self._learns and not self.clock
        return self._following(self._schedules[kind]) if self._learns and self.servers else _NOTHING

    @contextmanager
    def _following(self, schedule: StaticSchedule) -> Iterator[None]:
        self._update = _Update(schedule)
        try:
            yield
            self.end_update()
        finally:
            self._update = None

    def end_update(self, values: Callable[[], list[float]] = list) -> list[float]:
        """Wait for all ranks' rounds, and sum their `values` in the same message. Those are asked for at the end."""
        if (update := self._update) is None:
            return self._comm.reduce_values(own) if (own := values()) else []
        if update.ahead:
            own = [*values(), update.has_wanted_all]
            is_due = update.ahead[0] == Request(Kind.END, subject=len(own))
            is_due = is_due and not (self.writes is not None and self.writes.are_pending())
            is_due = is_due and not (update.rounds > 1 and update.has_own_collectives())
            if (total := self._end_schedule(update, own if is_due else None)) is not None:
                self._update, self.clock = None, 0
                return total
        if update.is_scheduled:
            self.finish_round()
            update.schedule.give_up()
        self._update, self.clock = None, 0
        total = self.end_update(values)
        if not update.is_scheduled:
            end = Request(Kind.END, subject=len(total) + 1)
            update.schedule.observe(None if update.decisions is None else [*update.decisions, end])
        return total

    def _await_turn(self, request: Request, flag: bool, term: Tensor | None) -> tuple[Decision, Tensor | None]:
        while True:
            update = self._update
            if update and update.ahead and request.kind is Kind.FINISHED and update.rounds < update.scheduled_rounds:
                return _scheduled(request), None
            decision, total = (update and self._follow(update, request, term)) or (self._ask(request, flag), None)
            self.clock += 1
            is_own, kind = decision.request == request, decision.request.kind
            server = self.servers.get(kind) or self.passive_servers.get(kind)
            if isinstance(server, SumServer) and total is None:
                total = self._sum(term if is_own and term is not None else server.zeros(decision.request))[0]
            if is_own:
                return decision, total
            if update is not None:
                update.has_wanted_all = False
            if isinstance(server, SumServer):
                assert total is not None
                server.take_total(decision.request, total)
            elif kind is not Kind.FINISHED:
                assert server is not None, kind
                server(decision)
            elif not decision.is_scheduled:
                raise CallMismatchError(decision.request.subject)

    def _follow(self, update: _Update, request: Request, term: Tensor | None) -> tuple[Decision, Tensor | None] | None:
        """Take the schedule's next collective, or return None if the ranks must negotiate it."""
        if not update.ahead:
            return None
        due = update.ahead[0]
        total, server = None, self.servers.get(due.kind)
        if due.kind is Kind.END:
            self._end_schedule(update, None)
            return None
        if due.kind is Kind.FINISHED:
            update.scheduled_rounds += 1
        elif isinstance(server, SumServer):
            # Without this rank's term, which it may yet come to, the others would get a wrong sum.
            agrees = update.rounds == update.scheduled_rounds and (request == due or request.kind is Kind.FINISHED)
            total, vetoes = self._sum(term if request == due and term is not None else server.zeros(due), not agrees)
            if vetoes:
                update.ahead.clear()
                return None
        elif due.kind not in _REPEATABLE:
            return None
        update.ahead.popleft()
        return _scheduled(due), total

    def _end_schedule(self, update: _Update, own: list[float] | None) -> list[float] | None:
        """None vetoes, and is returned if any rank has."""
        (end,) = update.ahead
        update.ahead.clear()
        *total, followers, vetoes = self._comm.reduce_values([*(own or [0.0] * end.subject), own is None])
        if not (vetoes or followers):
            # It may have collectives that no rank needs any more.
            update.schedule.give_up()
        return None if vetoes else total

    def _sum(self, term: Tensor, veto: bool = False) -> tuple[Tensor, Tensor]:
        """The total, and the number of vetoes, which travel with it."""
        groups = self.ranks // self.peers.topology.world_size
        message = term.new_zeros(groups * term.numel() + 1)
        total = message[:-1].view(groups, *term.shape)[self._comm.topology.rank % groups].copy_(term.detach())
        message[-1:].fill_(veto)
        self._comm.all_reduce(message)
        return total, message[-1]

    def _ask(self, request: Request, flag: bool) -> Decision:
        """One message, in which the ranks agree on the most urgent request."""
        update, finished = self._update, request.kind is Kind.FINISHED
        may_share = self.writes is not None and request.kind >= Kind.BACKWARD_DONE and self.writes.are_pending()
        rounds = -1 if update is None else update.rounds
        unsafe = finished and update is not None and rounds > 0 and update.has_own_collectives()
        own = [-request.code, 0 if finished else request.code, finished, flag, may_share, unsafe, -rounds, rounds]
        most = self._comm.reduce_values(own, "max")
        first, rival, any_finished, any_flagged, written, any_unsafe, earliest, latest = most
        self._learns = self._learns and not any_unsafe
        if -earliest < 0 <= latest:
            # A rank runs the model before it has come to the update.
            self._learns, self._update = False, None
        elif update is not None and -earliest != latest:
            self._wait_in_round(update, int(-earliest))
            return self._ask(request, flag)
        decision = Decision(Request.of(-first), Request.of(rival), bool(any_finished), bool(any_flagged))
        shares = bool(written) and decision.request.kind >= Kind.BACKWARD_DONE
        if update is not None:
            _note(update, decision, is_regular=not shares)
        if shares and self.writes is not None:
            self.writes.share()
        return decision

    def _wait_in_round(self, update: _Update, earliest: int) -> None:
        """A rank has left the schedule in an earlier round. Those that went on serve it as if they had not."""
        update.ahead.clear()
        finishing, own_rounds, update.rounds = self.finishing, update.rounds, earliest
        while update.rounds < own_rounds:
            self.finish_round()
        self.finishing = finishing


def _scheduled(request: Request) -> Decision:
    return Decision(request, request, False, False, is_scheduled=True)


def _note(update: _Update, decision: Decision, *, is_regular: bool) -> None:
    if update.ahead and update.ahead.popleft() != decision.request:
        update.ahead.clear()
    update.meets_in_each_round |= decision.request.kind is Kind.GRADIENTS
    is_finished = decision.request.kind is Kind.FINISHED
    if update.decisions is not None and is_regular and (is_finished or decision.rival == decision.request):
        update.decisions.append(_FINISHED if is_finished else decision.request)
    else:
        update.decisions = None


def let_generate_run_alone(module: nn.Module, patches: Patches) -> None:
    """On sharded weights, transformers makes all ranks vote after each token, and so hangs if one has no batch."""

    def generate(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs | {"synced_gpus": False})

    for layer in module.modules():
        # Of its class, since peft's wrappers only pass the name on to the model inside.
        if hasattr(type(layer), "generate") and hasattr(layer, "generation_config"):
            patches.wrap(layer, "generate", generate)
