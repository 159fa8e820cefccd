"""The loop's side of checkpoints: it says where it stands, and the keeper decides what to save."""

from typing import Literal

# After an update, after a whole epoch, and where the fit ends or is told to leave.
Boundary = Literal["step", "epoch", "end"]


class Keeper:
    """As it stands it keeps nothing."""

    def votes(self) -> list[float]:
        """Two numbers to sum over the ranks, for `count`."""
        return [0.0, 0.0]

    def count(self, votes: list[float]) -> None: ...

    def wants_metrics(self) -> bool:
        """Whether this step's checkpoint is to be judged by a training metric."""
        return False

    def finish_resuming(self) -> None:
        """The start hooks have run. Whatever they did to the restored state has been done before."""

    def reached(self, boundary: Boundary, *, more_follows: bool = False) -> None:
        """`more_follows` says that another boundary comes before the next update, so one checkpoint can serve both."""

    def freeze(self) -> None:
        """An epoch is being wound up early. A resumed run must go on from here, as if it had not been."""
