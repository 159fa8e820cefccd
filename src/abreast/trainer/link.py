"""How a Module finds its Trainer, without a reference cycle that would keep both, and the weights, in memory."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from abreast.session import SessionCore

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer


class TrainerLink:
    """Weak while the Trainer lives. One that is deleted leaves `revive`, which holds no Module."""

    def __init__(self, trainer: object) -> None:
        self.revive: Callable[[Any], Any] | None = None
        # That of the call that is running, once it has a model.
        self.session: SessionCore | None = None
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
            trainer.trainer_link = self
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def link_to(trainer: "Trainer") -> TrainerLink:
    link = trainer.trainer_link
    if link is None or not link.belongs_to(trainer):
        link = trainer.trainer_link = TrainerLink(trainer)
    return link
