"""Splitting a batch into one slice for each device, as `DataParallel` does, and joining the outputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.config import Topology
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.errors import ConfigurationError
from abreast.utils.nested import children, leaves, rebuilt
from abreast.utils.samples import count_samples

_PLAIN = (str, bytes, int, float, np.generic, type(None))


def slice_update(update: GlobalBatch, topology: Topology) -> GlobalBatch:
    """This rank's slices. A batch with fewer samples than there are devices runs unsplit on the first device."""
    slots: list[MicroBatch | None] = []
    any_sliced = False
    for micro in update.micro_batches:
        size = count_samples(micro.batch, micro.samples)
        if size < topology.slice_count:
            slots.append(None if topology.slice_rank else micro)
            continue
        any_sliced = True
        rows = slice_bounds(size, topology.slice_rank, topology.slice_count)
        piece = cut_rows(micro.batch, size, rows)
        slots.append(MicroBatch(micro.index, piece, rows.stop - rows.start, shard_id=topology.slice_rank))
    return GlobalBatch(slots, donor_rank=None if any_sliced else 0)


def slice_bounds(size: int, part: int, parts: int) -> slice:
    base, extra = divmod(size, parts)
    start = part * base + min(part, extra)
    return slice(start, start + base + (part < extra))


def cut_rows(batch: Any, size: int, rows: slice) -> Any:
    return _slice(batch, size, rows, top=True)


def _slice(node: Any, size: int, rows: slice, *, top: bool = False) -> Any:
    if isinstance(node, Tensor | np.ndarray):
        if node.ndim == 0:
            return node
        if len(node) == size:
            return node[rows]
        problem = f"an array of shape {tuple(node.shape)}"
    elif isinstance(node, _PLAIN):
        return node
    elif (items := children(node)) is None:
        problem = f"a {type(node).__name__}"
    elif isinstance(node, list | tuple) and len(items) == size and not _are_fields(node, size, top):
        return node[rows]
    else:
        return rebuilt(node, [_slice(item, size, rows) for item in items])
    raise ConfigurationError(
        f"strategy='dp' cuts each batch along its first dimension, but a batch of {size} samples holds "
        f"{problem}. Put the samples first in every tensor, or use strategy='ddp', which keeps batches whole."
    )


def _are_fields(items: Any, size: int, top: bool) -> bool:
    """Whether a list with as many items as there are samples is still a list of fields."""

    def spans_batch(item: Any) -> bool:
        if isinstance(item, Tensor | np.ndarray):
            return item.ndim > 0 and len(item) == size
        inner = children(item)
        if inner is None:
            return False
        return (isinstance(item, list | tuple) and len(inner) == size) or all(map(spans_batch, inner))

    if hasattr(items, "_fields"):
        return True
    return all(map(spans_batch, items)) and (top or all(isinstance(leaf, Tensor) for leaf in leaves(items)))


def join_slices(outputs: list[Any], sizes: list[int]) -> Any:
    """Join the outputs of a batch's slices, which had `sizes` samples."""
    first = outputs[0]
    if len(outputs) == 1 or first is None:
        return first
    if isinstance(first, Tensor | np.ndarray):
        if all(output.shape[1:] == first.shape[1:] for output in outputs):
            if isinstance(first, Tensor):
                return torch.cat([torch.atleast_1d(output) for output in outputs])
            return np.concatenate([np.atleast_1d(output) for output in outputs])
        return outputs
    parts = [children(output) for output in outputs]
    if any(part is None for part in parts):
        return first if all(output == first for output in outputs) else outputs
    if isinstance(first, list) and [len(output) for output in outputs] == sizes:
        fields = len(set(sizes)) == 1 and all(_are_fields(output, sizes[0], False) for output in outputs)
        if not fields:
            return [item for output in outputs for item in output]
    columns = zip(*(part or [] for part in parts), strict=True)
    return rebuilt(first, [join_slices(list(column), sizes) for column in columns])
