"""Going on from a checkpoint that Lightning wrote, under any strategy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from abreast.callbacks import Callback
from abreast.checkpoint.folder import Folder, Location
from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.errors import CheckpointError, inform
from abreast.lightning.attributes import Attributes, as_lightning
from abreast.lightning.checkpoints import read_checkpoint
from abreast.session import SessionCore
from abreast.session.checkpointing.optimizers import NOT_RESTORED, SavedOptimizer
from abreast.session.checkpointing.schedulers import SchedulerState
from abreast.session.checkpointing.weights import load_weights
from abreast.trainer import Trainer

_WAY_OUT = "To start a new run from its weights, use load_from_checkpoint."


class _InMemory(Checkpoint):
    def __init__(self, path: Location, weights: Mapping[str, Any]) -> None:
        self.encoder = tree.Encoder()
        super().__init__(Folder.at(path), {"model": self.encoder.encode(dict(weights), "model")})

    def kind_of(self, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return self.encoder.tensors[key].dtype, self.encoder.tensors[key].shape

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, LocalShards]) -> None:
        for key, target in targets.items():
            full = self.encoder.tensors[key].shards[0].values
            for offsets, values in target.shards:
                values.copy_(full[tuple(slice(o, o + n) for o, n in zip(offsets, values.shape, strict=True))])


class CkptImport(Callback):
    """The first callback of a call whose `ckpt_path` is a file."""

    def __init__(self, path: Location) -> None:
        self._path: Location | None = path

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
            _load_optimizer(checkpoint, state, optimizer, _groups_added(saved, number), session)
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

    def _load_weights(self, trainer: Trainer, module: Any) -> tuple[dict[str, Any], _InMemory]:
        assert self._path is not None
        path, self._path = self._path, None
        saved = read_checkpoint(path)
        trainer.call_hooks("on_load_checkpoint", saved)
        # With weight averaging, Lightning saves the training weights under this key.
        own = "current_model_state" if trainer.require_session().call == "fit" else "state_dict"
        checkpoint = _InMemory(path, saved.get(own, saved["state_dict"]))
        way_out = "Build the model as that run did, or set strict_loading = False on it."
        load_weights(checkpoint, trainer.require_session().engine, strict=module.strict_loading, way_out=way_out)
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


def _load_optimizer(
    checkpoint: _InMemory, saved: Mapping[str, Any], optimizer: Optimizer, noted: list[list[str]], session: SessionCore
) -> None:
    """Lightning numbers the parameters in the optimizer's order, and a checkpoint here names them."""
    names, encode = session.engine.state.names(), checkpoint.encoder.encode
    groups = [[names.get(parameter, "") for parameter in group["params"]] for group in optimizer.param_groups]
    for added in noted[len(groups) :]:
        groups.append(added)
        for name in added:
            session.engine.module.get_parameter(name).requires_grad_(True)
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != list(map(len, groups)) or not all(map(all, groups)):
        raise CheckpointError(
            f"In {checkpoint.folder}, an optimizer has groups of {sizes} parameters. Here they have "
            f"{list(map(len, groups))}, all of which must be the Module's. {_WAY_OUT}"
        )
    entry: dict[str, Any] = {"class": type(optimizer).__name__, "groups": [], "state": {}, "outside": {}}
    for own, group in zip(groups, saved["param_groups"], strict=True):
        options = {key: value for key, value in group.items() if key not in NOT_RESTORED and tree.storable(value)}
        entry["groups"].append({"parameters": own, "options": encode(options, "options")})
        for name, number in zip(own, group["params"], strict=True):
            if number in saved["state"]:
                entry["state"][name] = encode(dict(saved["state"][number]), f"optimizer/{name}")
    SavedOptimizer(optimizer).load(checkpoint, entry, session.engine.state)


def _take_place(saved: Mapping[str, Any], trainer: Attributes, session: SessionCore) -> None:
    loop = saved.get("loops", {}).get("fit_loop", {})
    batches, progress = loop.get("epoch_loop.batch_progress"), session.state
    progress.global_step, progress.epoch = saved["global_step"], saved["epoch"]
    if batches is None:
        # Lightning before 1.6 had already counted the next epoch when it saved.
        return
    if not trainer.lightning_module.automatic_optimization:
        progress.global_step = batches["total"]["processed"]
    progress.epoch = max(0, loop["epoch_progress"]["current"]["started"] - 1)
    if batches["is_last_batch"]:
        progress.epoch += 1
    else:
        loader = session.data.loader
        done = batches["current"]["processed"]
        size = trainer.accumulate_grad_batches
        loader.load_state_dict(loader.state_dict() | {"updates": done // size, "own": done}, progress.epoch, size)
