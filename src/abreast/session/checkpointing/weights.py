"""The module's `state_dict`, into a checkpoint and out of it."""

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.modules import buffer_table
from abreast.checkpoint.format import tree
from abreast.checkpoint.format.manifest import weights_for_use
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.spec import mark_trained
from abreast.errors import CheckpointError, listed, warn
from abreast.session.checkpointing.base_weights import require_same_base

WEIGHTS_ONLY = "To start a new run from its weights, pass weights_only=True."


def buffers_of_own(weights: Mapping[str, Any], comm: Communicator) -> dict[str, LocalShards]:
    """Return the buffers that differ from the first rank's copy, as BatchNorm's statistics do. A collective."""
    buffers = {
        name: tensor for name, tensor in weights.items() if isinstance(tensor, LocalShards) and not tensor.replicated
    }
    if not buffers or comm.topology.world_size == 1:
        return {}
    own = {name: _checksum(tensor) for name, tensor in buffers.items() if tensor.is_full}
    by_rank = comm.all_gather_object(own)
    differing = (name for name, checksum in own.items() if checksum != next(o[name] for o in by_rank if name in o))
    return {name: LocalShards(buffers[name].shape, buffers[name].dtype, buffers[name].shards) for name in differing}


def buffer_kinds(module: nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (buffer.shape, buffer.dtype) for name, buffer in module.named_buffers() if not is_lazy(buffer)}


def _checksum(tensor: LocalShards) -> int:
    return zlib.crc32(tensor.shards[0].values.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)


def load_weights(
    checkpoint: Checkpoint,
    engine: Engine,
    comm: Communicator,
    *,
    strict: bool,
    resuming: bool = False,
    own_buffers: Mapping[str, Any] | None = None,
    way_out: str = WEIGHTS_ONLY,
) -> None:
    """Without `strict`, weights that the checkpoint has no match for stay as they are."""
    saved = checkpoint.manifest["model"] if resuming else weights_for_use(checkpoint.manifest)
    stored = {**saved, **(own_buffers or {})}
    _reshape_buffers(checkpoint, stored, engine)
    weights = engine.state.weights()
    misfits = _misfits(checkpoint, stored, weights)
    fitting = [name for name in weights if name in stored and name not in misfits]
    if misfits:
        differences = listed(misfits.values(), 6)
        if strict or not fitting:
            way_out = way_out if fitting else "No weight fits: it is another model's."
            raise CheckpointError(f"{checkpoint.folder} does not fit this model: {differences}. {way_out}")
        warn(f"Only the weights that fit are loaded from {checkpoint.folder}. The others: {differences}.")
    require_same_base(checkpoint, engine.module, {n: w for n, w in weights.items() if n not in misfits}, comm)
    targets: dict[str, list[LocalShards]] = {}
    through_the_module = {}
    for name in fitting:
        tensor, key = weights[name], tree.key_of(stored[name])
        if isinstance(tensor, LocalShards) and key is not None and checkpoint.kind_of(key)[1] == tensor.shape:
            if tensor not in targets.setdefault(key, []):
                targets[key].append(tensor)
        else:
            through_the_module[name] = stored[name]
    # Weights that were tied when they were saved need not be now.
    for place in range(max(map(len, targets.values()), default=0)):
        checkpoint.read_into({key: tensors[place] for key, tensors in targets.items() if place < len(tensors)})
    engine.state.weights_loaded()
    mark_trained(engine.module)
    if through_the_module:
        try:
            engine.module.load_state_dict(checkpoint.decode(through_the_module), strict=False)
        except RuntimeError as error:
            detail = " ".join(str(error).split()[6:])
            raise CheckpointError(f"{checkpoint.folder} does not fit this model: {detail}") from None
        _require_same_quantisation(checkpoint, through_the_module, weights)


def _require_same_quantisation(checkpoint: Checkpoint, stored: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """bitsandbytes gives a weight's scales in the `state_dict`, under the weight's name, and does not load them."""
    for name, node in stored.items():
        weight = next((name[:end] for end in range(len(name)) if name[end] == "." and name[:end] in weights), None)
        own = weights[name]
        if weight is not None and isinstance(own, Tensor) and not torch.equal(own.cpu(), checkpoint.decode(node)):
            raise CheckpointError(
                f"{checkpoint.folder} does not fit this model: {weight} was quantised from other values. Load the same "
                "pretrained weights as that run did, or seed them alike."
            )


def _reshape_buffers(checkpoint: Checkpoint, stored: Mapping[str, Any], engine: Engine) -> None:
    """Give buffers their saved shape, if the saved run had resized them or their layer resizes them on load."""
    layers = dict(engine.module.named_modules(remove_duplicate=False))
    by_the_run = {name for rank in checkpoint.manifest.get("ranks", ()) for name in rank.get("reshaped_buffers", ())}
    for name, node in stored.items():
        path, _, own_name = name.rpartition(".")
        if (key := tree.key_of(node)) is None or (layer := layers.get(path)) is None:
            continue
        (dtype, shape), buffer = checkpoint.kind_of(key), buffer_table(layer).get(own_name)
        if buffer is not None and (is_lazy(buffer) or (buffer.shape == shape and name not in by_the_run)):
            continue
        if name in by_the_run:
            if buffer is None or (buffer.shape, buffer.dtype) != (shape, dtype):
                vars(layer).pop(own_name, None)
                buffer_table(layer)[own_name] = torch.zeros(shape, dtype=dtype, device=engine.device)
        elif buffer is not None:
            with contextlib.suppress(RuntimeError):
                layer.load_state_dict({own_name: checkpoint.decode(node)}, strict=False)


def _misfits(checkpoint: Checkpoint, stored: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, str]:
    shapes: dict[str, tuple[int, ...] | None] = {n: tuple(e["shape"]) for n, e in checkpoint.base_weights.items()}
    for name, node in stored.items():
        shapes[name] = None if (key := tree.key_of(node)) is None else checkpoint.kind_of(key)[1]
    misfits = {name: f"{name} is only in the checkpoint" for name in shapes if name not in weights}
    for name, value in weights.items():
        if name not in shapes:
            misfits[name] = f"{name} is only in the model"
        elif shapes[name] is not None and (shape := _fixed_shape(value)) not in (None, shapes[name]):
            misfits[name] = f"{name} has the shape {shapes[name]} there and {shape} here"
    return misfits


def _fixed_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape that a saved value must have, or None if its layer may resize it, as for an empty buffer."""
    if isinstance(value, LocalShards) and (value.replicated or 0 not in value.shape):
        return value.shape
    return tuple(value.shape) if isinstance(value, Tensor) and not is_lazy(value) and value.requires_grad else None
