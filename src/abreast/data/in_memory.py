"""Batches of tensors that are already in memory. No user code makes them, so they need no seed and no collating."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate, default_convert

from abreast.utils.dtypes import as_indexable

_ONLY_TENSORS = frozenset({Tensor})


def ready_batch(dataset: Any, collate: Any, key: Any) -> Any:
    """`collate(dataset[key])` for a list of batches that hold only tensors, and None for any other data."""
    if collate is not default_convert or type(dataset) is not list:
        return None
    batch = dataset[key]
    if type(batch) is dict and _ONLY_TENSORS.issuperset(map(type, batch.values())):
        return batch.copy()
    if type(batch) in (list, tuple) and _ONLY_TENSORS.issuperset(map(type, batch)):
        return list(batch)
    return None


def gathered_rows(dataset: Any, collate: Any, keys: Any) -> list[Tensor] | None:
    """`collate([dataset[key] for key in keys])` for a `TensorDataset`, and None for any other data."""
    if collate is not default_collate or type(dataset) is not TensorDataset:
        return None
    if type(keys) is not list or set(map(type, keys)) != {int} or not all(map(_is_plain, dataset.tensors)):
        return None
    index = torch.tensor(keys, device="cpu")
    return [as_indexable(tensor)[index].view(tensor.dtype) for tensor in dataset.tensors]


def _is_plain(tensor: Any) -> bool:
    """Whether indexing gives what stacking the rows does, strides included."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_quantized or tensor.requires_grad or not tensor.is_cpu:
        return False
    # `is_contiguous` ignores axes of size 1, whose strides decide whether a convolution runs channels last.
    return bool(tensor.stride() == torch.empty(tensor.shape, device="meta").stride())
