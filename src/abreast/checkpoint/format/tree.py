"""Nested state as JSON, with its tensors set aside. Nothing in it can name code to run."""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.checkpoint.shards import LocalShards
from abreast.errors import CheckpointError
from abreast.utils.tensors import has_inner_tensors

TAG = "$"
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}
_DEFAULTS: dict[str, type] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


class UnstorableError(CheckpointError):
    pass


class Encoder:
    """Collects the tensors of the trees that it encodes, each under a key made from its path."""

    def __init__(self, shards_of: Callable[[Tensor], LocalShards] = LocalShards.full) -> None:
        self.tensors: dict[str, LocalShards] = {}
        self._shards_of = shards_of
        self._keys: dict[LocalShards, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {TAG: "float", "value": repr(value)}
        if isinstance(value, LocalShards | np.ndarray) or (isinstance(value, Tensor) and not has_inner_tensors(value)):
            return self._encode_array(value, path)
        if type(value) in _MAPPINGS.values() or _default_of(value) is not None:
            return self._encode_mapping(value, path)
        if type(value) in (list, torch.Size, collections.deque, *_SEQUENCES.values()):
            items = [self.encode(item, f"{path}/{place}") for place, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {TAG: "deque", "items": items, "maxlen": value.maxlen}
            kind = next((name for name, kind in _SEQUENCES.items() if isinstance(value, kind)), None)
            return items if kind is None else {TAG: kind, "items": items}
        if isinstance(value, bytes):
            return {TAG: "bytes", "value": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {TAG: "path", "value": str(value)}
        raise UnstorableError(
            f"A checkpoint cannot hold {path}, a {type(value).__name__}: loading it would have to run code. Store "
            "tensors, arrays, numbers, strings, bytes, and lists, tuples, sets and dicts of those."
        )

    def _encode_mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        default = _default_of(value)
        if kind == "dict" and default is None and all(type(key) is str and key != TAG for key in value):
            return {key: self.encode(item, f"{path}/{key}") for key, item in value.items()}
        pairs = [[self.encode(key, path), self.encode(item, f"{path}/{key}")] for key, item in value.items()]
        return (
            {TAG: kind, "items": pairs} if default is None else {TAG: "defaultdict", "items": pairs, "default": default}
        )

    def _encode_array(self, value: LocalShards | Tensor | np.ndarray, path: str) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc":
                raise UnstorableError(f"A checkpoint cannot hold {path}, an array of {value.dtype}. Store a list.")
            return self._encode_array(torch.from_numpy(np.array(value)), path) | {TAG: "array"}
        if isinstance(value, Tensor) and value.is_sparse:
            value = value.coalesce()
            parts = {"indices": value.indices(), "values": value.values(), "shape": list(value.shape)}
            return {TAG: "sparse", "parts": self.encode(parts, path)}
        local_shards = value if isinstance(value, LocalShards) else self._shards_of(value)
        if local_shards not in self._keys:
            # A tied weight comes again, and keeps its first key.
            key = path
            while key in self.tensors:
                key += "_"
            self._keys[local_shards], self.tensors[key] = key, local_shards
        return {TAG: "tensor", "key": self._keys[local_shards], **_memory_order(local_shards)}


def _memory_order(local_shards: LocalShards) -> dict[str, list[int]]:
    """Record a tensor's strides, since they decide how a matrix product rounds.

    `torch.linalg` returns transposed tensors.
    """
    values = local_shards.shards[0].values if len(local_shards.shards) == 1 else None
    if values is None or values.shape != local_shards.shape or values.is_contiguous():
        return {}
    return {"dim_order": sorted(range(values.ndim), key=values.stride().__getitem__, reverse=True)}


def _in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None or type(tensor) is not Tensor or len(order) != tensor.ndim:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _default_of(value: Any) -> str | None:
    factory = value.default_factory if type(value) is collections.defaultdict else None
    return next((name for name, kind in _DEFAULTS.items() if kind is factory), None)


def key_of(node: Any) -> str | None:
    """A tensor's key, if that is what the node stands for."""
    return node["key"] if isinstance(node, dict) and node.get(TAG) == "tensor" else None


def keys_in(node: Any) -> list[str]:
    if isinstance(node, dict) and node.get(TAG) in ("tensor", "array"):
        return [node["key"]]
    items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [key for item in items for key in keys_in(item)]


def decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if TAG not in node:
        return {key: decode(item, tensors) for key, item in node.items()}
    readers: dict[str, Callable[[], Any]] = {
        "tensor": lambda: _in_order(tensors[node["key"]], node.get("dim_order")),
        "array": lambda: tensors[node["key"]].numpy(),
        "sparse": lambda: _sparse(**decode(node["parts"], tensors)),
        "float": lambda: float(node["value"]),
        "bytes": lambda: base64.b64decode(node["value"]),
        "path": lambda: Path(node["value"]),
        "defaultdict": lambda: collections.defaultdict(_DEFAULTS[node["default"]], decode(node["items"], tensors)),
        "deque": lambda: collections.deque(decode(node["items"], tensors), node["maxlen"]),
    }
    kind = node[TAG]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(node["items"], tensors))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(node["items"], tensors)))
    if kind not in readers:
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {kind!r}.")
    return readers[kind]()


def storable(value: Any) -> bool:
    try:
        Encoder().encode(value, "")
    except UnstorableError:
        return False
    return True


def _sparse(indices: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
