"""Putting a run back where a checkpoint left it."""

from abreast.checkpoint.reader import Checkpoint
from abreast.config import Settings
from abreast.errors import CheckpointError, warn
from abreast.session.checkpointing import optimizers
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.snapshot import TrainState
from abreast.session.checkpointing.weights import WEIGHTS_ONLY, load_weights
from abreast.utils.spans import span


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


@span("purpose", "a checkpoint")
class Restorer:
    """Its methods are collectives."""

    def __init__(self, checkpoint: Checkpoint, training: TrainState, loop: LoopState) -> None:
        self._checkpoint, self._manifest = checkpoint, checkpoint.manifest
        self._training, self._loop = training, loop

    def restore_position(self) -> None:
        """The counters and the place in the data. Refuses a run that is not the checkpoint's."""
        checkpoint, training, state = self._checkpoint, self._training, self._training.state
        loader, topology = training.data.loader, training.comm.topology
        for complaint in self._manifest.get("left_out", [])[:1]:
            warn(f"{checkpoint.folder} lacks some state, so the run will not go on as it would have. {complaint}")
        state.global_step, state.epoch = self._manifest["step"], self._manifest["epoch"]
        ranks, saved_size = self._manifest["ranks"], self._manifest["settings"]["data_size"]
        position, same_split = ranks[0]["data"], saved_size == topology.data_size
        if position["split"] and same_split:
            position = next(rank["data"] for rank in ranks if rank["data"] and rank["data_rank"] == topology.data_rank)
        elif position["split"] and position["updates"]:
            what = "the number of data ranks, among which you split the data yourself,"
            raise _refusal(checkpoint, what, saved_size, topology.data_size)
        position = checkpoint.decode(position)
        if not position["split"] or same_split:
            if (change := loader.change_since(position, state.epoch)) is not None:
                raise _refusal(checkpoint, *change)
        else:
            # The ranks' own state means nothing to other ranks, which can only read the earlier epochs themselves.
            replay = position.get("replay") or bool(position.get("attributes"))
            position |= {"split": False, "samplers": {}, "cursors": {}, "attributes": {}, "replay": replay}
        loader.load_state_dict(position, state.epoch, training.data.update_size)
        if len(ranks) == topology.world_size:
            loader.load_own_state(checkpoint.decode(ranks[topology.rank].get("generators", {})))
        self._restore_metrics()

    def restore_state(self, *, final: bool) -> None:
        """Weights and all else. Optimizers get their state only the final time: a hook may yet add a group."""
        checkpoint, manifest, training = self._checkpoint, self._manifest, self._training
        engine, topology = training.engine, training.comm.topology
        same_layout = all(manifest["settings"][name] == training.layout[name] for name in ("world_size", "data_size"))
        own_buffers = manifest["ranks"][topology.rank]["buffers"] if same_layout else None
        load_weights(checkpoint, engine, training.comm, strict=True, resuming=True, own_buffers=own_buffers)
        self.restore_switches()
        for optimizer, saved, entry in zip(
            training.optimization.optimizers, training.optimizers, manifest["optimizers"], strict=True
        ):
            if final:
                saved.load(checkpoint, entry, engine.state)
            else:
                optimizers.load_options(checkpoint, entry, optimizer)
        training.names = engine.state.names()
        limits = {"total_steps": training.layout["total_steps"], "max_epochs": training.settings.max_epochs}
        limit_changed = any(manifest["settings"][name] != value for name, value in limits.items())
        for scheduler, entry in zip(training.schedulers, manifest["schedulers"], strict=True):
            state, attributes = checkpoint.decode([entry["state"], entry.get("attributes", {})])
            scheduler.restore(state, attributes, limit_changed=limit_changed)
        self.restore_loss_scale()
        self._loop.restore(checkpoint, engine.state)
        self._restore_metrics()

    def restore_switches(self) -> None:
        """Which parameters are trainable, and which layers are in train mode."""
        module, switches = self._training.engine.module, self._manifest["switches"]
        for name, on in switches["requires_grad"].items():
            module.get_parameter(name).requires_grad_(on)
        for name, layer in module.named_modules():
            layer.training = switches["training"].get(name, layer.training)

    def restore_loss_scale(self) -> None:
        if self._manifest["settings"]["precision"] == self._training.settings.precision:
            self._training.engine.state.load_numbers(self._checkpoint.decode(self._manifest["engine"]))

    def _restore_metrics(self) -> None:
        training, topology, decode = self._training, self._training.comm.topology, self._checkpoint.decode
        # The sums that ranks had not yet reported go to those that report now, however many these are.
        reporters = [rank["loop"] for rank in self._manifest["ranks"] if rank["reports"]]
        count = topology.data_size * topology.slice_count
        own = reporters[topology.data_rank * topology.slice_count + topology.slice_rank :: count]
        shared = decode(self._manifest["loop"])
        training.state.metrics.update(decode(self._manifest["metrics"]))
        training.position.load_state_dict(shared)
        training.metrics.load_state_dict(shared, decode(own))
