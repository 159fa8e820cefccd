"""What a checkpoint policy knows of the checkpoints that it has asked for."""

import bisect
from dataclasses import dataclass


@dataclass(eq=False)
class Saved:
    """A checkpoint of the run, with its score for each checkpoint policy that asked for it."""

    path: str
    step: int
    scores: dict[str, float | None]
    finite: bool = True


class Ranking:
    """Checkpoints sorted by a number, lowest first, and by step where that is equal. No method scans them all."""

    def __init__(self) -> None:
        self._keys: dict[int, tuple[float, int]] = {}
        self._order: list[tuple[float, int]] = []
        self._by_step: dict[int, Saved] = {}

    def add(self, saved: Saved, rank_by: float) -> None:
        self._keys[saved.step], self._by_step[saved.step] = (rank_by, saved.step), saved
        bisect.insort(self._order, (rank_by, saved.step))

    def discard(self, step: int) -> None:
        if step in self._keys:
            del self._order[bisect.bisect_left(self._order, self._keys.pop(step))], self._by_step[step]

    def get(self, step: int) -> Saved | None:
        return self._by_step.get(step)

    def first(self, count: int) -> list[Saved]:
        """Return the lowest checkpoints. A count of -1 returns all."""
        return [self._by_step[step] for _, step in (self._order if count == -1 else self._order[:count])]

    def is_among_first(self, step: int, count: int) -> bool:
        return step in self._keys and self.would_be_among_first(*self._keys[step], count)

    def would_be_among_first(self, rank_by: float, step: int, count: int) -> bool:
        """Whether a new checkpoint would rank among the first, replacing any checkpoint of the same step."""
        ahead = bisect.bisect_left(self._order, (rank_by, step))
        return count == -1 or ahead - (self._keys.get(step, (rank_by, step)) < (rank_by, step)) < count
