"""What the Lightning layer keeps beside the core's state of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class LightningState:
    # Whether Abreast shards the loaders. If False, the user has split them.
    shards_data: bool = True
    detects_anomaly: bool = False
    # What this rank has logged since the latest report, and the names that loggers do not get.
    recent: dict[str, Any] = field(default_factory=dict)
    unwritten: set[str] = field(default_factory=set)
    # By optimizer, the name that its scheduler's entry gives to the learning rate.
    rate_names: dict[Any, str] = field(default_factory=dict)
    # The index of the micro-batch that is running, or ran last.
    batch_index: int = 0
    loader_index: int = 0
    # Whether anything listens to the backward hooks, and whether `on_after_backward` is still due.
    follows_backward: bool = False
    in_backward: bool = False
    wants_to_stop: bool = False
    # Whether anything listens to the checkpoint hooks, and the weights that the running ones were given.
    follows_checkpoints: bool = False
    given_weights: dict[str, Any] = field(default_factory=dict)
    # False under `limit_train_batches=0`.
    trains: bool = True
