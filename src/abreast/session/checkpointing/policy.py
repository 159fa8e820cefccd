"""When a checkpoint is due, and which checkpoints are kept."""

import math
import time
from collections.abc import Mapping
from typing import Any, Literal

from abreast.session.checkpointing.ranking import Ranking, Saved

# After an update, after a whole epoch, and where training ends or is told to leave.
Boundary = Literal["step", "epoch", "end"]


class CheckpointPolicy:
    """The `CheckpointManager` asks it, and does the saving and removing. The arguments are `ModelCheckpoint`'s."""

    def __init__(
        self,
        save_top_k: int,
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = None,
        train_time_interval: float | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        self.save_top_k = save_top_k
        self.every_n_train_steps = every_n_train_steps
        self.every_n_epochs = every_n_epochs
        self.train_time_interval = train_time_interval
        self.monitor = monitor
        self.mode = mode
        self.forget_all()
        # The monitored metric's latest step and value.
        self._value: tuple[int, float] | None = None
        self._saved_at = time.monotonic()

    @property
    def identity(self) -> str:
        """Marks its checkpoints, so that in a resumed run it knows them, and removes no other's."""
        if self.monitor is not None:
            return f"{self.mode} {self.monitor}"
        return f"every {self.every_n_train_steps} steps, {self.every_n_epochs} epochs, {self.train_time_interval} s"

    @property
    def saved(self) -> list[Saved]:
        """Its checkpoints in the current or the latest fit, oldest first."""
        return self._newest.first(-1)[::-1]

    @property
    def last_model_path(self) -> str:
        return next((saved.path for saved in self._newest.first(1)), "")

    @property
    def best_model_path(self) -> str:
        """The newest where there is no monitor, and "" while there is none."""
        return self.last_model_path if self.monitor is None else next((s.path for s in self._best.first(1)), "")

    @property
    def best_model_score(self) -> float | None:
        return next((saved.scores.get(self.identity) for saved in self._best.first(1)), None)

    def score_at(self, step: int) -> float | None:
        fresh = self._value is not None and self._value[0] == step and math.isfinite(self._value[1])
        return self._value[1] if fresh and self._value is not None else None

    def is_due_at_step(self, step: int) -> bool:
        return self.every_n_train_steps is not None and step % self.every_n_train_steps == 0

    def is_due(self, boundary: Boundary, step: int, epochs: int) -> bool:
        if boundary == "end" or (boundary == "step" and self.is_due_at_step(step)):
            return True
        if boundary == "epoch" and self.every_n_epochs is not None and epochs % self.every_n_epochs == 0:
            return True
        if (score := self.score_at(step)) is None:
            return False
        return self._best.would_be_among_first(self._cost(score), step, self.save_top_k)

    def time_is_up(self) -> bool:
        return self.train_time_interval is not None and time.monotonic() - self._saved_at >= self.train_time_interval

    def claim(self, step: int) -> dict[str, Any]:
        """What the manifest says of why this checkpoint is kept."""
        self._saved_at = time.monotonic()
        return {"by": self.identity, "monitor": self.monitor, "mode": self.mode, "score": self.score_at(step)}

    def saved_one(self) -> None:
        """On rank 0, in the background, once a finite checkpoint counts and those that it displaces are gone."""

    def found_one(self, step: int, state: Mapping[str, Any]) -> None:
        """On resume, for each earlier checkpoint of the run, with this callback's `state_dict` as it is in there."""

    def forget_all(self) -> None:
        # Its own finite checkpoints in the current or the latest fit, and those of them that have a score.
        self._newest, self._best = Ranking(), Ranking()

    def remember(self, saved: Saved) -> None:
        if saved.finite and self.identity in saved.scores:
            self._newest.add(saved, -saved.step)
            if (score := saved.scores[self.identity]) is not None:
                self._best.add(saved, self._cost(score))

    def forget(self, saved: Saved) -> None:
        self._newest.discard(saved.step)
        self._best.discard(saved.step)

    def keeps(self, saved: Saved) -> bool:
        if self.monitor is None or self.save_top_k == -1:
            return self._newest.is_among_first(saved.step, self.save_top_k)
        return self._best.is_among_first(saved.step, self.save_top_k) or self._newest.is_among_first(saved.step, 1)

    def _cost(self, score: float) -> float:
        return score if self.mode == "min" else -score
