"""Small summaries of data, for ranks to compare."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from abreast.utils.nested import leaves

_VALUES_KEPT = 512
_INDICES_KEPT = 10_000
STRUCTURE = -1


@dataclass(frozen=True)
class _Leaf:
    exact: str
    # Floats are compared loosely: a rank that made its data on more threads has rounded it differently.
    floats: Any = None

    def matches(self, other: "_Leaf") -> bool:
        if self.exact != other.exact or self.floats is None:
            return self.exact == other.exact
        scale = np.abs(self.floats[np.isfinite(self.floats)]).max(initial=0.0)
        return bool(np.allclose(self.floats, other.floats, rtol=0, atol=1e-5 * scale, equal_nan=True))


Fingerprint = list[_Leaf]


def fingerprint(batch: Any, depth: int = 2) -> Fingerprint:
    summary = []
    for leaf in leaves(batch):
        if isinstance(leaf, np.ndarray | np.generic | float):
            array = np.array(leaf)
            leaf = torch.from_numpy(array.astype(np.float64)) if array.dtype.kind == "f" else array.tolist()
        if isinstance(leaf, Tensor):
            summary.append(_tensor_leaf(leaf))
        elif isinstance(leaf, str | bytes | int | list | tuple | None):
            summary += fingerprint(list(leaf), depth) if isinstance(leaf, tuple) else [_Leaf(digest(leaf))]
        elif depth and hasattr(leaf, "__dict__"):
            summary += fingerprint(vars(leaf), depth - 1)
        else:
            summary.append(_Leaf(type(leaf).__name__))
    return summary


def differences(first: Fingerprint, second: Fingerprint) -> set[int]:
    """The indices of the leaves that differ, or `STRUCTURE` if the numbers of leaves do."""
    if len(first) != len(second):
        return {STRUCTURE}
    return {place for place, (a, b) in enumerate(zip(first, second, strict=True)) if not a.matches(b)}


def digest(value: Any) -> str:
    """An exact summary of plain values and of arrays of them, such as a sampler's indices."""
    plain = [leaf.tolist() if isinstance(leaf, Tensor | np.ndarray | np.generic) else leaf for leaf in leaves(value)]
    # The repr of any other object may hold its address.
    words = [leaf if isinstance(leaf, str | bytes | int | float | list | slice | range) else None for leaf in plain]
    return hashlib.blake2b(repr(words).encode(errors="replace"), digest_size=8).hexdigest()


def rough_digest(batch: Any) -> str:
    """Of a batch's fingerprint, with floats to 3 digits, which other hardware rounds alike."""
    sums = ((leaf, None if leaf.floats is None else f"{np.abs(leaf.floats).sum():.3g}") for leaf in fingerprint(batch))
    return digest([[leaf.exact, total] for leaf, total in sums])


def chosen_rows(dataset: Any) -> list[str]:
    """A digest of each `Subset` in the dataset: what `random_split` decided."""
    if isinstance(dataset, Subset):
        stride = len(dataset.indices) // _INDICES_KEPT + 1
        return [digest(dataset.indices[::stride]), *chosen_rows(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [rows for part in dataset.datasets for rows in chosen_rows(part)]
    return []


def _tensor_leaf(tensor: Tensor) -> _Leaf:
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    flat = tensor.detach().cpu().reshape(-1)
    shape = str(tuple(tensor.shape))
    if not (flat.is_floating_point() or flat.is_complex()):
        return _Leaf(shape + hashlib.blake2b(flat.contiguous().numpy().tobytes(), digest_size=8).hexdigest())
    # An odd stride, so that it does not land on the same column of every row.
    kept = flat[:: len(flat) // _VALUES_KEPT | 1]
    return _Leaf(shape, (kept.abs() if kept.is_complex() else kept).double().numpy().copy())
