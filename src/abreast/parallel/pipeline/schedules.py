"""The order of a pipeline's passes and messages, found by playing the update through with a fixed cost for each pass.

All ranks work out the same timeline. Each then sends and receives in the order of that timeline, so no two wait for
each other, even where a send blocks.
"""

import math
from collections import deque
from functools import lru_cache
from typing import Literal, NamedTuple

SCHEDULES = ("1f1b", "gpipe", "interleaved", "zero_bubble")
Schedule = Literal["1f1b", "gpipe", "interleaved", "zero_bubble"]
# The stages on each rank of an interleaved pipeline.
INTERLEAVED_STAGES = 2


class Action(NamedTuple):
    """Stage `s` is on rank `s % ranks`. Under zero_bubble, "backward" leaves the weights' gradients to "weights"."""

    kind: Literal["forward", "backward", "weights"]
    stage: int
    micro_batch: int


class Instruction(NamedTuple):
    """A message is named by the action whose result it carries."""

    verb: Literal["run", "send", "receive"]
    action: Action


class _Timed(NamedTuple):
    end: int
    rank: int
    start: int
    action: Action


def stages_per_rank(schedule: str) -> int:
    return INTERLEAVED_STAGES if schedule == "interleaved" else 1


@lru_cache(maxsize=32)
def program(schedule: str, ranks: int, count: int, rank: int, *, trains: bool) -> list[Instruction]:
    """What one rank does for an update of `count` micro-batches."""
    stages, instructions = ranks * stages_per_rank(schedule), list[Instruction]()
    coming = deque[Action]()
    for _, owner, _, action in _timeline(schedule, ranks, count, trains=trains):
        target = action.stage + {"forward": 1, "backward": -1}.get(action.kind, stages)
        is_sent = 0 <= target < stages
        if owner != rank:
            coming.extend([action] if is_sent and target % ranks == rank else [])
            continue
        while _needs(action, stages) in coming:
            instructions.append(Instruction("receive", coming.popleft()))
        instructions.append(Instruction("run", action))
        while is_sent and coming:
            instructions.append(Instruction("receive", coming.popleft()))
        instructions += [Instruction("send", action)] * is_sent
    return instructions


def idle_share(schedule: str, ranks: int, count: int) -> float:
    """The share of an update for which a rank waits, with equal stages and backward twice as long as forward."""
    timeline = _timeline(schedule, ranks, count, trains=True)
    return 1 - sum(each.end - each.start for each in timeline) / (ranks * timeline[-1].end)


def activation_share(schedule: str, ranks: int) -> float:
    """The most activations that a rank keeps in a long update, as a multiple of one whole micro-batch's."""
    frees = "weights" if schedule == "zero_bubble" else "backward"
    kept, most = [0] * ranks, 0
    for _, rank, _, action in _timeline(schedule, ranks, 4 * ranks, trains=True):
        kept[rank] += (action.kind == "forward") - (action.kind == frees)
        most = max(most, kept[rank])
    return most / (ranks * stages_per_rank(schedule))


def _needs(action: Action, stages: int) -> Action | None:
    kind, stage, micro_batch = action
    if kind == "forward":
        return Action(kind, stage - 1, micro_batch) if stage else None
    if kind == "weights":
        return Action("backward", stage, micro_batch)
    return Action(kind, stage + 1, micro_batch) if stage < stages - 1 else Action("forward", stage, micro_batch)


class _Rank:
    """One rank's actions that have yet to start."""

    def __init__(self, schedule: str, ranks: int, count: int, rank: int, *, trains: bool) -> None:
        own = range(rank, ranks * stages_per_rank(schedule), ranks)
        groups = [range(first, min(first + ranks, count)) for first in range(0, count, ranks)]
        self.forwards = deque(Action("forward", s, m) for group in groups for s in own for m in group)
        backwards = [Action("backward", s, m) for group in groups for s in own[::-1] for m in group] * trains
        self.backwards = deque(backwards)
        self.weights = deque(each._replace(kind="weights") for each in backwards if schedule == "zero_bubble")
        self.free_at = 0
        # The most forward passes that may wait for their backward pass, and for the weights' gradients.
        self._most_pending = ranks
        self.most_ahead: float = ranks - rank
        if schedule == "interleaved":
            self.most_ahead = 2 * (ranks - rank) - 1 + (len(own) - 1) * ranks
        self._forwards_first = schedule != "1f1b"
        if schedule == "gpipe" or not trains:
            self.most_ahead = math.inf

    def choices(self) -> list[deque[Action]]:
        """The queues whose first action it may start, the most urgent first."""
        ahead, pending = len(self.backwards) - len(self.forwards), len(self.weights) - len(self.forwards)
        forwards = [self.forwards] if ahead < self.most_ahead and pending < self._most_pending else []
        passes = [*forwards, self.backwards] if self._forwards_first else [self.backwards, *forwards]
        return [queue for queue in (*passes, self.weights) if queue]


def _timeline(schedule: str, ranks: int, count: int, *, trains: bool) -> list[_Timed]:
    """Every action, by when it ends."""
    states = [_Rank(schedule, ranks, count, rank, trains=trains) for rank in range(ranks)]
    stages, ends, timeline, now = ranks * stages_per_rank(schedule), dict[Action, int](), list[_Timed](), 0
    while any(state.forwards or state.backwards or state.weights for state in states):
        for rank, state in enumerate(states):
            for queue in state.choices() if state.free_at <= now else ():
                if (needed := _needs(queue[0], stages)) is None or ends.get(needed, math.inf) <= now:
                    action = queue.popleft()
                    cost = 2 if action.kind == "backward" and schedule != "zero_bubble" else 1
                    state.free_at = ends[action] = now + cost
                    timeline.append(_Timed(now + cost, rank, now, action))
                    break
        if any(state.free_at > now for state in states):
            now += 1
        else:
            # A last group with fewer micro-batches than ranks can need more room than the others.
            for state in states:
                state.most_ahead += 1
    return sorted(timeline)
