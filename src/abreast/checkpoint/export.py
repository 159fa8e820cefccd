"""A checkpoint's weights as one plain safetensors file."""

import math
from collections.abc import Iterator

import torch

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format import tensor_file, tree
from abreast.checkpoint.format.manifest import weights_for_use
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards, Shard
from abreast.errors import CheckpointError, listed, suggestion, warn


def export_weights(checkpoint: Checkpoint, target: Folder, prefix: str = "") -> int:
    """Write the file `target` a slab at a time, and count its tensors. A tied one is there under each name."""
    stored = weights_for_use(checkpoint.manifest)
    prefix = prefix and prefix.removesuffix(".") + "."
    nodes = {name.removeprefix(prefix): node for name, node in stored.items() if name.startswith(prefix)}
    if prefix and not nodes:
        layers = {name.rsplit(".", depth)[0] for name in stored for depth in range(1, name.count(".") + 1)}
        raise CheckpointError(f"No weight's name starts with {prefix!r}. {suggestion(prefix[:-1], layers)}")
    keys = {name: key for name, node in nodes.items() if (key := tree.key_of(node)) is not None}
    if others := [name for name in nodes if name not in keys]:
        warn(f"A safetensors file holds only tensors, so {target.name} lacks: {listed(others)}.")
    kinds = {name: checkpoint.kind_of(key) for name, key in keys.items()}

    def parts() -> Iterator[bytes | memoryview]:
        yield tensor_file.header(kinds, {})
        for name in tensor_file.in_file_order(kinds):
            yield from _slabs(checkpoint, keys[name])

    try:
        target.parent.make()
        target.parent.replace(target.name, parts())
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {reason(error)}.") from None
    return len(kinds)


def _slabs(checkpoint: Checkpoint, key: str) -> Iterator[memoryview]:
    dtype, shape = checkpoint.kind_of(key)
    ranges = tensor_file.row_ranges(shape[0], math.prod(shape[1:]) * dtype.itemsize) if shape else [(0, 1)]
    for first, count in ranges if math.prod(shape) else ():
        shard = Shard(
            (first, *[0] * len(shape[1:]))[: len(shape)], torch.empty((count, *shape[1:])[: len(shape)], dtype=dtype)
        )
        checkpoint.read_into({key: LocalShards(shape, dtype, [shard])})
        yield from tensor_file.slabs_of(shard.values)
