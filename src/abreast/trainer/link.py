"""How a Module finds its Trainer, without a reference cycle that would keep both, and the weights, in memory."""

import weakref
from collections.abc import Callable
from typing import Any


class TrainerLink:
    """Weak while the Trainer lives. One that is deleted leaves `revive`, which holds no Module."""

    def __init__(self, trainer: object) -> None:
        self.revive: Callable[[Any], Any] | None = None
        self.point_at(trainer)

    def point_at(self, trainer: object) -> None:
        self._trainer, self._id = weakref.ref(trainer), id(trainer)

    def belongs_to(self, trainer: object) -> bool:
        """False for a copy of the Trainer. By `id`, since a collection clears weak references before `__del__`."""
        return self._id == id(trainer) and self.revive is None

    def trainer_of(self, module: object) -> Any:
        trainer = self._trainer()
        if self.revive is not None:
            trainer, self.revive = self.revive(module), None
            self.point_at(trainer)
            trainer._link = self
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def link_to(trainer: Any) -> TrainerLink:
    link: TrainerLink | None = getattr(trainer, "_link", None)
    if link is None or not link.belongs_to(trainer):
        link = trainer._link = TrainerLink(trainer)
    return link
