"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from abreast.checkpoint.folder import Folder
from abreast.launch.launcher import Signal

Stage = Literal["train", "validation", "test", "predict"]


@dataclass
class RunState:
    """The counters and results of a run. A Trainer passes one from each call's Session to the next."""

    # The seed in use, once the ranks have agreed on it.
    seed: int | None = None
    folder: Folder | None = None
    epoch: int = 0
    global_step: int = 0
    # The latest update's mean loss over all ranks.
    loss: Tensor | float | None = None
    # Of the weights that an exact run has ended with.
    digest: str | None = None
    # The latest global value of each logged name, and all names, with those that have no value until the epoch ends.
    metrics: dict[str, float] = field(default_factory=dict)
    metric_names: set[str] = field(default_factory=set)
    # The kind of pass that is running, and whether it is the validation before training.
    stage: Stage | None = None
    sanity_checking: bool = False
    # This rank's own request to stop, and the signals that it has received.
    should_stop: bool = False
    signals: set[Signal] = field(default_factory=set)
    handles_signals: bool = False
    # What all ranks have made of those, at the latest step boundary.
    is_stopping: bool = False
    agreed_signal: Signal | None = None

    def restart(self) -> None:
        """Back to step 0, for a new run."""
        vars(self).update(vars(RunState(self.seed, self.folder)))


@dataclass
class LoopPosition:
    """How far the work between two updates has got, so that a resumed run does the rest of it and no more."""

    # The steps after which training metrics were last reported, validation last ran, and both were last finished.
    reported_at: int = 0
    validated_at: int | None = None
    finished_at: int = 0
    # Whether the current epoch has started, and whether its end hooks have run.
    in_epoch: bool = False
    epoch_closed: bool = False
    # For each scheduler that follows a metric: how many values that had had when the scheduler last saw one.
    values_seen: list[int] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return {
            "reported_at": self.reported_at,
            "validated_at": self.validated_at,
            "paused_at": self.finished_at,
            "in_epoch": self.in_epoch,
            "epoch_closed": self.epoch_closed,
            "times_seen": list(self.values_seen),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.reported_at, self.validated_at = saved["reported_at"], saved["validated_at"]
        self.finished_at, self.values_seen = saved["paused_at"], saved["times_seen"]
        self.in_epoch, self.epoch_closed = saved["in_epoch"], saved["epoch_closed"]
