"""Lightning's `.ckpt` files, with one more key, which holds what an exact resume needs."""

import itertools
import os
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import fsspec

from abreast.integrations.lightning.call import Call
from abreast.integrations.resume_record import ResumeRecord
from abreast.session.checkpointing.portable import load_optimizer_state

KEY = "abreast"


class Phase(Enum):
    """How far the training loop has come. The values are stored in checkpoints."""

    BETWEEN_EPOCHS = "between epochs"
    BETWEEN_UPDATES = "between updates"
    IN_UPDATE = "in an update"
    STEPPED = "stepped"
    REPORTED = "reported"
    VALIDATED = "validated"
    EPOCH_HOOKS_DONE = "epoch hooks done"


class Request(NamedTuple):
    """The arguments of `Trainer.save_checkpoint`."""

    path: str
    weights_only: bool | None


class Checkpoints:
    """Those of one fit. `save` is Lightning's own `save_checkpoint`, which all ranks call.

    `number` is that of the fit among the script's.
    """

    def __init__(self, call: Call, save: Callable[[Request], None], number: int) -> None:
        self._call, self._trainer, self.save = call, call.trainer, save
        self.record = ResumeRecord(call.trainer.default_root_dir, call.run.replacement, number)
        # Gives the loop's state. It is set once there is a loop.
        self.loop_state: Callable[[], dict[str, Any] | None] = lambda: None
        self._frozen: dict[str, Any] | None = None
        self._loaded: dict[str, Any] | None = None
        self._optimizer_states: list[dict[str, Any]] = []
        self._requests: list[Request] = []
        self.is_leaving = False

    def state_dict(self) -> dict[str, Any] | None:
        """A collective."""
        state = self._frozen or self.loop_state()
        return state and state | {"global_step": self._trainer.global_step}

    def freeze(self) -> None:
        """An epoch is being wound up early. A resumed run must go on from here, as if it had not been."""
        self._frozen = self._frozen or self.loop_state()

    def thaw(self) -> None:
        self._frozen = None

    def note_loaded(self, path: str, state: dict[str, Any] | None) -> None:
        """Before `configure_optimizers`, which may ask for the number of updates."""
        self._loaded = state
        if state is not None:
            self._call.run.continue_from(path, state)

    def keep_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        """They can be loaded only once the engine has taken the optimizers over."""
        self._optimizer_states = states
        if self._call.session.optimization.optimizers == self._trainer.optimizers:
            self.load_optimizers()

    def load_optimizers(self) -> None:
        states, self._optimizer_states = self._optimizer_states, []
        for optimizer, state in zip(self._trainer.optimizers, states, strict=False):
            load_optimizer_state(optimizer, state, self._call.session.engine, self._trainer.ckpt_path or "it")

    def start_resuming(self) -> dict[str, Any] | None:
        """The loaded state, unless the script has edited Lightning's counters since it was saved."""
        state, self._loaded, loop = self._loaded, None, self._trainer.fit_loop
        if state is not None and state["global_step"] != self._trainer.global_step:
            state = None
        if state is not None:
            loop.load_state_dict(state["loop"])
        if state is not None or not loop.epoch_loop.batch_progress.is_last_batch:
            # The Session puts the loader in its place.
            self._call.internals.loader_states_to_load = []
        return state

    def request(self, request: Request) -> None:
        """From a rank that is in the middle of its passes. All ranks save at the end of the update."""
        self._requests.append(request)

    def take_requests(self) -> list[Request]:
        requests, self._requests = self._requests, []
        return requests

    def save_for_leaving(self) -> str:
        """Under the name that `ckpt_path="last"` looks for. Another run's file of that name is left alone."""
        callback = self._trainer.checkpoint_callback
        path = self._call.session.comm.on_first_rank(lambda: self._last_path(callback))
        if hasattr(callback, "last_model_path"):
            callback.last_model_path = path
        self.is_leaving = True
        self.save(Request(path, False))
        return path

    def _last_path(self, callback: Any) -> str:
        folder = getattr(callback, "dirpath", None) or self._trainer.default_root_dir
        own = getattr(callback, "last_model_path", ""), self._trainer.ckpt_path
        names = itertools.chain(["last.ckpt"], (f"last-v{version}.ckpt" for version in itertools.count(1)))
        paths = (os.path.join(folder, name) for name in names)
        return next(path for path in paths if path in own or not fsspec.url_to_fs(path)[0].exists(path))
