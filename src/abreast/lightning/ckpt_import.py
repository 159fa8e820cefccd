"""Going on from a checkpoint that Lightning wrote, under any strategy."""

from collections.abc import Mapping
from typing import Any

from abreast.callbacks import Callback
from abreast.checkpoint.folder import Location
from abreast.checkpoint.format import tree
from abreast.checkpoint.in_memory import InMemoryCheckpoint
from abreast.errors import CheckpointError, inform
from abreast.lightning.attributes import Attributes, as_lightning
from abreast.lightning.checkpoints import read_checkpoint
from abreast.session import SessionCore
from abreast.session.checkpointing.portable import load_optimizer_state
from abreast.session.checkpointing.schedulers import SchedulerState
from abreast.session.checkpointing.weights import load_weights
from abreast.trainer import Trainer

_WAY_OUT = "To start a new run from its weights, use load_from_checkpoint."


class CkptImport(Callback):
    """The first callback of a call whose `ckpt_path` is a file."""

    def __init__(self, path: Location, weights_only: bool | None) -> None:
        self._path: Location | None = path
        self._weights_only = weights_only

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        # A job that was restarted has resumed a checkpoint of its own.
        if trainer.global_step:
            self._path = None
            return
        saved, checkpoint = self._load_weights(trainer, module)
        session = trainer.require_session()
        optimizers, states = session.optimization.optimizers, saved.get("optimizer_states")
        if states is None or len(states) != len(optimizers):
            raise CheckpointError(
                f"{checkpoint.folder} has the state of {len(states or ())} optimizer(s), and configure_optimizers "
                f"gives {len(optimizers)}. {_WAY_OUT}"
            )
        for number, (optimizer, state) in enumerate(zip(optimizers, states, strict=True)):
            added = _groups_added(saved, number)[len(optimizer.param_groups) :]
            for name in (name for group in added for name in group):
                module.get_parameter(name).requires_grad_(True)
            load_optimizer_state(optimizer, state, session.engine, str(checkpoint.folder), added)
        for schedule, state in zip(session.optimization.schedules, saved.get("lr_schedulers", ()), strict=False):
            plain = {name: value for name, value in state.items() if tree.storable(value)}
            SchedulerState(schedule.scheduler).restore(plain, {}, limit_changed=False)
        for callback in trainer.callbacks:
            if (state := _state_of(callback, saved.get("callbacks", {}))) is not None:
                callback.load_state_dict(state)
        if (name := type(data := as_lightning(trainer).datamodule).__qualname__) in saved:
            data.load_state_dict(saved[name])
        _take_place(saved, as_lightning(trainer), session)
        inform(
            f"abreast: resuming at step {trainer.global_step} (epoch {trainer.current_epoch}) from {checkpoint.folder}"
        )

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        if self._path is not None:
            self._load_weights(trainer, module)

    on_test_start = on_predict_start = on_validation_start

    def _load_weights(self, trainer: Trainer, module: Any) -> tuple[dict[str, Any], InMemoryCheckpoint]:
        assert self._path is not None
        path, self._path = self._path, None
        saved: dict[str, Any] = {"pytorch-lightning_version": ""} | read_checkpoint(path, self._weights_only)
        trainer.call_hooks("on_load_checkpoint", saved)
        # With weight averaging, Lightning saves the training weights under this key.
        own = "current_model_state" if trainer.require_session().call == "fit" else "state_dict"
        checkpoint = InMemoryCheckpoint.of_weights(path, saved.get(own, saved["state_dict"]))
        way_out = "Build the model as that run did, or set strict_loading = False on it."
        session = trainer.require_session()
        load_weights(checkpoint, session.engine, session.comm, strict=module.strict_loading, way_out=way_out)
        return saved, checkpoint


def _state_of(callback: Callback, states: Mapping[str, Any]) -> Any:
    own_key = getattr(callback, "lightning_state_key", None) or callback.state_key
    return states.get(own_key, states.get(type(callback).__qualname__))


def _groups_added(saved: Mapping[str, Any], number: int) -> list[list[str]]:
    """The names in each parameter group, which only a fine-tuning callback has noted."""
    states = (state for state in saved.get("callbacks", {}).values() if isinstance(state, dict))
    noted: dict[int, Any] = next(
        (state[key] for state in states if (key := "internal_optimizer_metadata") in state), {}
    )
    return [group["params"] for group in noted.get(number, ())]


def _take_place(saved: Mapping[str, Any], trainer: Attributes, session: SessionCore) -> None:
    loop = saved.get("loops", {}).get("fit_loop", {})
    batches, progress = loop.get("epoch_loop.batch_progress"), session.state
    progress.global_step, progress.epoch = saved["global_step"], saved["epoch"]
    if batches is None:
        # Lightning before 1.6 had already counted the next epoch when it saved.
        return
    if not trainer.lightning_module.automatic_optimization:
        progress.global_step = batches["total"]["processed"]
    epochs = loop["epoch_progress"]["current"]
    progress.epoch = max(0, epochs["started"] - 1)
    if batches["is_last_batch"] or (epochs["started"] == epochs["completed"] and not batches["current"]["ready"]):
        progress.epoch = epochs["started"]
    else:
        loader = session.data.loader
        done = batches["current"]["processed"]
        size = trainer.accumulate_grad_batches
        loader.load_state_dict(loader.state_dict() | {"updates": done // size, "own": done}, progress.epoch, size)
