"""Making `all_gather` work in a model that has not declared it, at no cost to a model that never calls it.

To serve a gather, ranks must negotiate at the end of each round, and cannot overlap the gradient reduction with
backward. So negotiation stays off until a gather is seen. All ranks must then turn it on at the same point:

- In a round that they negotiate anyway, as under FSDP, every rank sees the first gather, and turns it on there.
- In any other round, the ranks that gather find each other through the job's store. If that is all of them, they turn
  it on at once.
- Otherwise those ranks exchange their rows through the store, and all turn it on after the next gradient reduction.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from abreast.distributed.attendance import Attendance
from abreast.distributed.communicator import Communicator
from abreast.parallel.all_gather import GatheredRows
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.requests import Decision, Kind, Request

# A round has two positions: an even one up to its backward pass, and an odd one from there on.
_POSITIONS_PER_ROUND = 2


class Gathers:
    """An engine's `all_gather` calls. The engine tells it of each round's backward pass and end.

    Args:
        comm: The ranks that gather from each other. Creating this object is a collective of theirs.
        negotiator: The engine's negotiator.
        declared: Whether the model gathers, or None to find out.
    """

    def __init__(self, comm: Communicator, negotiator: CollectiveNegotiator, declared: bool | None) -> None:
        self._comm, self._negotiator = comm, negotiator
        self._attendance = Attendance(comm) if declared is None else None
        self._rows: GatheredRows | None = None
        # For the rest of this round: the negotiator and the gathers of the ranks that exchange through the store.
        self._subset: tuple[CollectiveNegotiator, GatheredRows] | None = None
        self._uncompiled: Callable[[Tensor, bool, bool], Tensor] | None = None
        self.is_allowed = declared is not False
        # Whether all ranks negotiate at the end of each round.
        self.is_on = False
        # Whether this rank's backward pass may hold a gather's collective.
        self.is_in_use = False
        if declared:
            self._turn_on()
        elif declared is None:
            negotiator.passive_servers[Kind.ROWS_FORWARD] = self._serve_first_gather

    def gather(self, rows: Tensor, *, is_negotiated_round: bool, is_padding: bool) -> Tensor:
        # Made this late because it imports the compiler.
        self._uncompiled = self._uncompiled or torch.compiler.disable(self._gather)
        return self._uncompiled(rows, is_negotiated_round, is_padding)

    def before_backward(self) -> None:
        """This rank may now block in a reduction, so the ranks that gather must not wait for it."""
        if self._attendance is not None and self._subset is None:
            self._attendance.advance(self._attendance.position | 1)

    def before_blocking_reduction(self) -> None:
        """Serve the gathers' backward passes until the other ranks in them are at this reduction too."""
        if self._subset is not None:
            self._subset[0].negotiate(Request(Kind.GRADIENTS))

    def end_round(self, *, is_negotiated_round: bool) -> None:
        if self._subset is not None:
            self._subset[0].finish_round()
            self._subset[0].servers.clear()
            self._subset, self.is_in_use = None, self.is_on
        if (attendance := self._attendance) is not None:
            position = (attendance.position // _POSITIONS_PER_ROUND + 1) * _POSITIONS_PER_ROUND
            attendance.advance(position, may_be_awaited=not is_negotiated_round)

    def after_reduction(self) -> None:
        """No rank gets here before all have ended the earlier rounds, so all know of any gather in those."""
        attendance = self._attendance
        if attendance is not None and (first := attendance.first_request) is not None and first < attendance.position:
            self._turn_on()

    def close(self) -> None:
        self._stop_discovery()
        self._rows = self._subset = self._uncompiled = None

    def _gather(self, rows: Tensor, is_negotiated_round: bool, is_padding: bool) -> Tensor:
        if self._attendance is not None and self._subset is None:
            if is_negotiated_round:
                self._turn_on()
            else:
                self._find_other_ranks(self._attendance)
        gathered = self._rows if self._subset is None else self._subset[1]
        assert gathered is not None
        return gathered.gather(rows, is_padding=is_padding)

    def _find_other_ranks(self, attendance: Attendance) -> None:
        present = attendance.find_present()
        # In backward, buckets may be in flight already, and collectives on the same group would get between them.
        if len(present) == self._comm.topology.world_size and not attendance.position % _POSITIONS_PER_ROUND:
            self._turn_on()
            return
        comm = attendance.communicator_for(present)
        negotiator = CollectiveNegotiator(comm)
        self._subset, self.is_in_use = (negotiator, GatheredRows(comm, negotiator)), True

    def _serve_first_gather(self, decision: Decision) -> None:
        self._turn_on().exchange(None)

    def _turn_on(self) -> GatheredRows:
        self._stop_discovery()
        self._rows = GatheredRows(self._comm, self._negotiator)
        self.is_on = self.is_in_use = True
        return self._rows

    def _stop_discovery(self) -> None:
        self._negotiator.passive_servers.pop(Kind.ROWS_FORWARD, None)
        if self._attendance is not None:
            self._attendance.close()
            self._attendance = None
