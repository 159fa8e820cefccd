"""Counting the samples in a batch."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.errors import ConfigurationError
from abreast.utils.nested import children


def count_samples(batch: Any, collated: int | None = None) -> int:
    """The batch's size. `collated` is how many samples the loader handed to its `collate_fn`.

    That figure settles ragged and time-first batches. It is overruled only where the arrays all agree on
    another one, which is what a `collate_fn` that drops or multiplies samples leaves.
    """
    first = next(iter(batch.values()), None) if type(batch) is dict else None
    if type(first) is Tensor and first.ndim and not first.is_nested and collated in (None, size := first.shape[0]):
        return size
    shapes = []
    for shape in _shapes(batch, collated):
        if shape[0] == collated:
            return shape[0]
        shapes.append(shape)
    sizes = {shape[0] for shape in shapes}
    if collated is not None:
        time_first = all(shape[1:2] == (collated,) for shape in shapes)
        return sizes.pop() if len(sizes) == 1 and not time_first else collated
    if shapes:
        return shapes[0][0]
    if isinstance(batch, Tensor | np.ndarray | int | float | str | bytes):
        return 1
    if isinstance(batch, Sized):
        return len(batch)
    raise ConfigurationError(
        f"Cannot tell how many samples a batch of type {type(batch).__name__} holds. "
        "Define batch_weight(self, batch) on the Module."
    )


def count_present(samples: list[Any]) -> int:
    """A dataset gives `None` for a sample that it cannot read, and the `collate_fn` drops it."""
    return len([sample for sample in samples if sample is not None])


def _shapes(node: Any, collated: int | None) -> Iterator[tuple[int, ...]]:
    """The shape of everything in the batch that may run over its samples."""
    if isinstance(node, Tensor) and node.is_nested:
        yield (node.size(0),)
    elif isinstance(node, Tensor | np.ndarray):
        if node.ndim:
            yield tuple(node.shape)
    elif isinstance(node, PackedSequence):
        yield (int(node.batch_sizes[0]),)
    elif isinstance(node, list | tuple) and _is_column(node, collated):
        yield (len(node),)
    elif isinstance(getattr(node, "num_graphs", None), int):
        yield (node.num_graphs,)
    else:
        for item in children(node) or ():
            yield from _shapes(item, collated)


def _is_column(items: list[Any] | tuple[Any, ...], collated: int | None) -> bool:
    """Whether a list holds one item for each sample, and not one for each field."""
    if not items or hasattr(items, "_fields"):
        return False
    if all(isinstance(item, str | bytes | int | float) for item in items):
        return True
    if len({(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in items}) > 1:
        return False
    if len(items) == collated != 1:
        return True
    # Fields such as [inputs, labels] share their first dimension; ragged samples do not.
    arrays = isinstance(items, list) and isinstance(items[0], Tensor | np.ndarray)
    return arrays and len({item.shape[:1] for item in items}) > 1
