"""How far a run has come, and the pieces of work that it is made of."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from abreast.launch.launcher import Signal

Stage = Literal["train", "validation", "test", "predict"]


@dataclass
class RunState:
    epoch: int = 0
    global_step: int = 0
    # The latest update's, over all ranks.
    loss: Tensor | float | None = None
    # The kind of pass that is running, and whether it is the validation before training.
    stage: Stage | None = None
    sanity_checking: bool = False
    # A wish of this rank alone, until the ranks agree on it at a step boundary.
    should_stop: bool = False
    # Likewise: what this rank has received.
    signals: set[Signal] = field(default_factory=set)
