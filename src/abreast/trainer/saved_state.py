"""What the Trainer adds to a checkpoint: the state of callbacks and of the DataModule, and what hooks put there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.checkpoint.reader import Checkpoint
from abreast.engine.base import EngineState
from abreast.errors import warn
from abreast.session.checkpointing.loop_state import LoopState, read_like
from abreast.session.checkpointing.policy import CheckpointPolicy
from abreast.session.state import RunState
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.hooks import Hooks
from abreast.trainer.task import Task

_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")


class TrainerLoopState(LoopState):
    def __init__(
        self, task: Task, hooks: Hooks, state: RunState, callbacks: Sequence[Callback], data: DataModule | None
    ) -> None:
        super().__init__(task.model_arguments)
        self._hooks, self._state, self._callbacks, self._data = hooks, state, callbacks, data
        self.has_start_hooks = any(map(hooks.has, _START_HOOKS))

    def state_dict(self) -> dict[str, dict[str, Any]]:
        user = {"epoch": self._state.epoch, "global_step": self._state.global_step}
        self._hooks("on_save_checkpoint", user)
        return {
            "callbacks": {key: state for key, each in self._by_key().items() if (state := each.state_dict())},
            "datamodule": {} if self._data is None else self._data.state_dict(),
            "user": user,
        }

    def restore(self, checkpoint: Checkpoint, engine: EngineState) -> None:
        manifest, callbacks = checkpoint.manifest, self._by_key()
        for key in manifest["callbacks"]:
            if key not in callbacks and (shared := key.rpartition(" #")[0]) in callbacks:
                warn(
                    f"The checkpoint has the state of more {shared} callbacks than there are now, and it is given out "
                    "by their order. A state_key of its own gets each the right one."
                )
        for key, callback in callbacks.items():
            if (node := manifest["callbacks"].get(key)) is not None:
                callback.load_state_dict(read_like(callback.state_dict(), checkpoint, node, engine))
        if self._data is not None and manifest["datamodule"]:
            self._data.load_state_dict(checkpoint.decode(manifest["datamodule"]))
        if self._hooks.has("on_load_checkpoint"):
            self._hooks("on_load_checkpoint", checkpoint.decode(manifest["user"]))

    def saved_state_of(self, policy: CheckpointPolicy, manifest: Mapping[str, Any]) -> Any:
        keys = {id(callback): key for key, callback in self._by_key().items()}
        return manifest["callbacks"].get(keys[id(policy)])

    def _by_key(self) -> dict[str, Callback]:
        seen: Counter[str] = Counter()
        keys = {}
        for callback in self._callbacks:
            seen[key := callback.state_key] += 1
            keys[key if seen[key] == 1 else f"{key} #{seen[key]}"] = callback
        return keys
