"""The objects that a hand-written loop has asked to have in its checkpoints."""

from typing import Any

from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.engine.base import EngineState
from abreast.errors import CheckpointError, ConfigurationError, listed, warn
from abreast.metrics.objects import is_metric
from abreast.session.checkpointing.loop_state import LoopState, read_like
from abreast.session.checkpointing.weights import WEIGHTS_ONLY
from abreast.utils.optimizers import is_optimizer

_SECTION = "tracked"


class Tracked(LoopState):
    def __init__(self) -> None:
        super().__init__()
        # Schedulers are saved as the Trainer saves them, so that either can resume the other's run.
        self.schedulers: dict[str, Any] = {}
        # torchmetrics objects have a state on each rank, which is saved with the other metrics.
        self.metrics: dict[str, Any] = {}
        self._others: dict[str, Any] = {}
        # A resumed script runs the code before its loop over batches again, which must draw what it drew before.
        self.random_state: dict[str, Any] = {}

    def add(self, name: str, value: Any) -> None:
        if name in self.schedulers | self.metrics | self._others:
            raise ConfigurationError(f"{name!r} is tracked already. Give each object a name of its own.")
        if is_optimizer(value):
            raise ConfigurationError(f"{name} is an optimizer. Pass it to setup_optimizer, which also has it saved.")
        if is_metric(value):
            self.metrics[name] = value
        elif hasattr(value, "step") and is_optimizer(getattr(value, "optimizer", None)):
            self.schedulers[name] = value
        elif not all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
            raise ConfigurationError(
                f"{name} is a {type(value).__name__}, and track needs an object with state_dict and load_state_dict."
            )
        elif not tree.storable(value.state_dict()):
            raise ConfigurationError(
                f"The state_dict of {name} has objects that a checkpoint cannot hold, since loading them would have "
                "to run code. Keep it to tensors, arrays, numbers, strings, lists and dicts."
            )
        else:
            self._others[name] = value

    def state_dict(self) -> dict[str, dict[str, Any]]:
        objects = {name: value.state_dict() for name, value in self._others.items()}
        return {_SECTION: objects, "random_state": self.random_state}

    def restore(self, checkpoint: Checkpoint, engine: EngineState) -> None:
        saved = checkpoint.manifest.get(_SECTION, {})
        if missing := self._others.keys() - saved.keys():
            raise CheckpointError(
                f"{checkpoint.folder} has no state for {listed(sorted(missing))}. Track what that run tracked, under "
                f"the same names. {WEIGHTS_ONLY}"
            )
        if unused := saved.keys() - self._others.keys():
            warn(f"{checkpoint.folder} has the state of {listed(sorted(unused))}, which this run does not track.")
        if "random_state" in checkpoint.manifest:
            self.random_state = checkpoint.decode(checkpoint.manifest["random_state"])
        for name, value in self._others.items():
            value.load_state_dict(read_like(value.state_dict(), checkpoint, saved[name], engine))
