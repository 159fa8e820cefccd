"""Putting a fit back where a checkpoint left it."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor

from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.config import Settings
from abreast.engine.base import EngineState
from abreast.errors import CheckpointError, warn
from abreast.session.checkpointing import optimizers
from abreast.session.checkpointing.snapshot import Fit, callback_keys
from abreast.session.checkpointing.weights import WEIGHTS_ONLY, load_weights


def _refusal(checkpoint: Checkpoint, what: str, saved: object, now: object) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.folder} cannot be resumed: {what} was {saved} and is now {now}. Change it back. {WEIGHTS_ONLY}"
    )


def seed_to_resume(checkpoint: Checkpoint, asked: int | None) -> int:
    if "settings" not in checkpoint.manifest:
        raise CheckpointError(f"{checkpoint.folder} was not saved from a fit, and holds weights alone. {WEIGHTS_ONLY}")
    seed: int = checkpoint.manifest["settings"]["seed"]
    if asked not in (None, seed):
        raise _refusal(checkpoint, "the seed", seed, asked)
    return seed


def update_size_to_resume(checkpoint: Checkpoint, settings: Settings, batch_size: int | None, update_size: int) -> int:
    """The run's own K, which holds on any number of ranks."""
    saved = checkpoint.manifest["settings"]
    kept: int = saved["update_size"]
    if saved["batch_size"] != batch_size:
        raise _refusal(checkpoint, "the loader's batch size", saved["batch_size"], batch_size)
    if update_size != kept:
        if settings.global_batch_size is not None and batch_size is not None:
            raise _refusal(checkpoint, "global_batch_size", kept * batch_size, settings.global_batch_size)
        if settings.micro_batches_per_step is not None:
            raise _refusal(checkpoint, "micro_batches_per_step", kept, update_size)
        if settings.accumulate_grad_batches not in (None, saved["accumulate_grad_batches"]):
            before = saved["accumulate_grad_batches"] or "not set"
            raise _refusal(checkpoint, "accumulate_grad_batches", before, settings.accumulate_grad_batches)
    return kept


class Restorer:
    def __init__(self, checkpoint: Checkpoint, fit: Fit) -> None:
        self._checkpoint = checkpoint
        self._manifest = checkpoint.manifest
        self._fit = fit

    def restore_position(self) -> None:
        """The counters and the place in the data. Refuses a run that is not the checkpoint's."""
        checkpoint, fit, run = self._checkpoint, self._fit, self._fit.run
        optimizers.require_same_optimizers(checkpoint, run.optimization.optimizers, run.optimization.schedules)
        for complaint in self._manifest.get("left_out", [])[:1]:
            warn(f"{checkpoint.folder} lacks some state, so the run will not go on as it would have. {complaint}")
        run.progress.global_step, run.progress.epoch = self._manifest["step"], self._manifest["epoch"]
        ranks = self._manifest["ranks"]
        position, same_split = ranks[0]["data"], self._manifest["settings"]["data_size"] == run.comm.topology.data_size
        if position["split"] and same_split:
            position = next(r["data"] for r in ranks if r["data"] and r["data_rank"] == run.comm.topology.data_rank)
        elif position["split"] and position["updates"]:
            what = "the number of data ranks, among which you split the data yourself,"
            raise _refusal(checkpoint, what, self._manifest["settings"]["data_size"], run.comm.topology.data_size)
        position = checkpoint.decode(position)
        if not position["split"] or same_split:
            if (change := fit.feed.change_since(position, run.progress.epoch)) is not None:
                raise _refusal(checkpoint, *change)
        else:
            # The ranks' own state means nothing to other ranks, which can only read the earlier epochs themselves.
            replay = position.get("replay") or bool(position.get("attributes"))
            position |= {"split": False, "samplers": {}, "cursors": {}, "attributes": {}, "replay": replay}
        fit.feed.load_state_dict(position, run.progress.epoch, fit.facts["update_size"])
        if len(ranks) == run.comm.topology.world_size:
            fit.feed.load_own_state(checkpoint.decode(ranks[run.comm.topology.rank].get("generators", {})))
        self._restore_loop()

    def restore_state(self, *, final: bool) -> None:
        """Optimizers get their state only the final time: a start hook may yet add a parameter group."""
        checkpoint, manifest, run = self._checkpoint, self._manifest, self._fit.run
        state, topology = run.engine.state, run.comm.topology
        same_layout = all(manifest["settings"][n] == getattr(topology, n) for n in ("world_size", "data_size"))
        own_buffers = manifest["ranks"][topology.rank]["buffers"] if same_layout else None
        load_weights(checkpoint, run.engine, strict=True, resuming=True, own_buffers=own_buffers)
        for name, on in manifest["switches"]["requires_grad"].items():
            run.module.get_parameter(name).requires_grad_(on)
        for name, layer in run.module.named_modules():
            layer.training = manifest["switches"]["training"].get(name, layer.training)
        for optimizer, saved, entry in zip(
            run.optimization.optimizers, self._fit.optimizers, manifest["optimizers"], strict=True
        ):
            if final:
                saved.load(checkpoint, entry, state)
            else:
                optimizers.load_options(checkpoint, entry, optimizer)
        self._fit.names = state.names()
        limits = {"total_steps": self._fit.facts["total_steps"], "max_epochs": run.settings.max_epochs}
        limit_changed = any(manifest["settings"][name] != value for name, value in limits.items())
        for scheduler, entry in zip(self._fit.schedulers, manifest["schedulers"], strict=True):
            scheduler.restore(
                *checkpoint.decode([entry["state"], entry.get("attributes", {})]), limit_changed=limit_changed
            )
        if manifest["settings"]["precision"] == run.settings.precision:
            state.load_numbers(checkpoint.decode(manifest["engine"]))
        self._restore_users_state()
        self._restore_loop()

    def _restore_loop(self) -> None:
        fit, topology = self._fit, self._fit.run.comm.topology
        # The sums that ranks had not yet reported go to those that report now, however many these are.
        reporters = [rank["loop"] for rank in self._manifest["ranks"] if rank["reports"]]
        count = topology.data_size * topology.slice_count
        own = reporters[topology.data_rank * topology.slice_count + topology.slice_rank :: count]
        fit.run.book.latest.update(self._checkpoint.decode(self._manifest["metrics"]))
        fit.loop.load_state_dict(self._checkpoint.decode(self._manifest["loop"]), self._checkpoint.decode(own))

    def _restore_users_state(self) -> None:
        checkpoint, manifest, fit = self._checkpoint, self._manifest, self._fit
        callbacks = callback_keys(fit.callbacks)
        for key in manifest["callbacks"]:
            if key not in callbacks and (shared := key.rpartition(" #")[0]) in callbacks:
                warn(
                    f"The checkpoint has the state of more {shared} callbacks than there are now, and it is given out "
                    "by their order. A state_key of its own gets each the right one."
                )
        for key, callback in callbacks.items():
            if (node := manifest["callbacks"].get(key)) is not None:
                places = _sharded_places(node, callback.state_dict(), fit.run.engine.state)
                callback.load_state_dict(checkpoint.decode(node, places))
        if fit.data is not None and manifest["datamodule"]:
            fit.data.load_state_dict(checkpoint.decode(manifest["datamodule"]))
        if fit.run.hooks.has("on_load_checkpoint"):
            fit.run.hooks("on_load_checkpoint", checkpoint.decode(manifest["user"]))


def _sharded_places(node: Any, current: Any, engine: EngineState) -> dict[str, tuple[Tensor, LocalShards]]:
    """Where a callback holds a sharded tensor, such as an average of the weights, it gets one like it back."""
    if isinstance(current, LocalShards) and (key := tree.key_of(node)) is not None:
        # Read in place.
        return {key: (cast(Tensor, current), current)}
    if isinstance(current, Tensor):
        key, held = tree.key_of(node), engine.held(current)
        if key is None or [tuple(shard.values.shape) for shard in held.shards] == [held.shape]:
            return {}
        blank = engine.blank(current, current.dtype)
        return {key: (blank, engine.held(blank))}
    if isinstance(node, dict) and "items" in node and tree.TAG in node:
        node = (
            {k: v for k, v in node["items"] if isinstance(k, str | int)}
            if isinstance(current, Mapping)
            else node["items"]
        )
    if isinstance(current, Mapping) and isinstance(node, dict):
        pairs = [(node[key], value) for key, value in current.items() if key in node]
    else:
        pairs = (
            list(zip(node, current, strict=False))
            if isinstance(node, list) and isinstance(current, list | tuple)
            else []
        )
    return {key: place for pair in pairs for key, place in _sharded_places(*pair, engine).items()}
