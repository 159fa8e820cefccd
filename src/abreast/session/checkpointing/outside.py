"""`save_checkpoint` in a process whose calls ran on ranks that have since ended."""

from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from abreast.checkpoint import runs
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint, open_checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.checkpoint.writer import Snapshot, Writer
from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.engine.replicated import ReplicatedEngine
from abreast.errors import CheckpointError, warn
from abreast.parallel.placement import first_device
from abreast.session.checkpointing.base_weights import require_same_base
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.manager import save_now
from abreast.session.output.terminal import warnings_shown_once
from abreast.utils.randomness import CPU


def save_from_outside(folder: Folder, module: nn.Module, run: Folder | None, arguments: dict[str, Any]) -> None:
    """Save a checkpoint after the ranks have ended, when only the run's last checkpoint has the optimizer state.

    That checkpoint is copied if the module still has its weights. Otherwise only the weights are saved.
    """
    comm = LocalCommunicator(first_device(module, CPU))
    with warnings_shown_once(comm, shown=True), ExitStack() as stack:
        writer = Writer(comm, None)
        stack.callback(writer.close, 0)
        saved = [] if run is None else runs.checkpoints_in(run)
        last = open_checkpoint(saved[-1], comm) if saved else None
        if last is not None and _has_weights_of(last, module, comm):
            tensors = {
                key: LocalShards.full(torch.empty(shape, dtype=dtype)) for key, (dtype, shape) in _kinds(last).items()
            }
            last.read_into(tensors)
            content = {key: value for key, value in last.manifest.items() if key not in ("tensors", "files")}
            writer.start(folder, Snapshot(tensors, None, lambda _: content | {"kept_for": []}, set()))
            writer.finish()
            return
        engine = ReplicatedEngine(module, comm, Settings(), sync_batchnorm=False, strict=False)
        save_now(folder, writer, stack.enter_context(closing(engine)), comm, None, LoopState(lambda: arguments))
        warn(
            f"{folder} holds the weights alone, so a fit cannot resume from it: the optimizers ended with the call's "
            "ranks. Leave checkpointing on, and save before you change the weights."
        )


def _kinds(checkpoint: Checkpoint) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {key: checkpoint.kind_of(key) for key in checkpoint.manifest["tensors"]}


def _has_weights_of(checkpoint: Checkpoint, module: nn.Module, comm: Communicator) -> bool:
    stored, of_the_base = checkpoint.manifest["model"], checkpoint.base_weights
    try:
        require_same_base(checkpoint, module, module.state_dict(), comm)
    except CheckpointError:
        return False
    return all(
        tree.key_of(stored.get(name)) is not None
        and torch.equal(checkpoint.decode(stored[name]).to(weight.dtype), weight.cpu())
        for name, weight in module.named_parameters()
        if name not in of_the_base
    )
