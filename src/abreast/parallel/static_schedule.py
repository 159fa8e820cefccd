"""Learning the order of a model's collectives, so that the ranks can follow it with no negotiation."""

from abreast.parallel.requests import Request

_FIRST_PATIENCE, _MOST_PATIENCE = 2, 256


class StaticSchedule:
    """For one kind of update. It is told only what all ranks have agreed on, so all have the same."""

    def __init__(self) -> None:
        self._latest: list[Request] | None = None
        self._repeats = 0
        self._patience = _FIRST_PATIENCE

    @property
    def order(self) -> list[Request]:
        """The collectives to follow, or none while the updates have not been alike for long enough."""
        return self._latest if self._latest is not None and self._repeats >= self._patience else []

    def observe(self, order: list[Request] | None) -> None:
        """The decisions of a negotiated update, or None if its ranks wanted different things."""
        self._repeats = self._repeats + 1 if order == self._latest else 1
        self._latest = order

    def give_up(self) -> None:
        """A wrong schedule can cost an update's messages twice over, so wait longer before the next."""
        self._latest, self._patience = None, min(2 * self._patience, _MOST_PATIENCE)
