"""The structure of a manifest, checked before anything is read from it.

A matching checksum only shows that the file is as it was last written. Every object may have keys that are not listed
here. A rule is one of:

- a type, or `None`, which the value must be exactly
- a tuple of rules, of which one must hold
- a dict from required keys to rules
- a function of the value, which returns False or raises `SchemaError`
"""

import base64
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from abreast.checkpoint.format.tensor_file import DTYPE_CODES
from abreast.checkpoint.format.tree import TAG

FORMAT = "abreast-checkpoint"
TENSOR_FILE = re.compile(r"shard-[0-9]{5,9}-[0-9]{1,9}(-v[0-9]{1,9})?\.safetensors")
# The key under which a callback's state holds weights that stand for the model's.
AVERAGES = "averaged_weights"

Rule = Any


class SchemaError(Exception):
    def __init__(self, problem: str, *path: object) -> None:
        super().__init__(problem)
        self.path = list(path)

    def __str__(self) -> str:
        place = "/".join(map(str, self.path))[:200]
        return f"{place!r} {self.args[0]}" if place else f"it {self.args[0]}"


def matches(value: Any, rule: Rule) -> bool:
    try:
        _check(value, rule)
    except SchemaError:
        return False
    return True


def _check(value: Any, rule: Rule, *path: object) -> None:
    try:
        if isinstance(rule, dict):
            _check(value, dict)
            for key, inner in rule.items():
                if key in value:
                    _check(value[key], inner, key)
                elif not isinstance(inner, _Optional):
                    raise SchemaError("is missing", key)
        elif isinstance(rule, tuple):
            # An object's rule comes last, so that its more exact complaint is the one raised.
            if not any(matches(value, option) for option in rule[:-1]):
                _check(value, rule[-1])
        elif rule is None or isinstance(rule, type):
            if type(value) is not (rule or type(None)):
                raise SchemaError("has the wrong type")
        elif rule(value) is False:
            raise SchemaError("has an invalid value")
    except SchemaError as error:
        error.path[:0] = path
        raise


class _Optional:
    """For a key that may be absent."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule

    def __call__(self, value: Any) -> None:
        _check(value, self._rule)


def _list_of(rule: Rule) -> Rule:
    def check(value: Any) -> None:
        _check(value, list)
        for place, item in enumerate(value):
            _check(item, rule, place)

    return check


def object_of(rule: Rule) -> Rule:
    """An object whose keys are names."""

    def check(value: Any) -> None:
        _check(value, dict)
        for key, item in value.items():
            if key == TAG:
                raise SchemaError("has the wrong type")
            _check(item, rule, key)

    return check


def _mapping_of(rule: Rule) -> Rule:
    """A stored dict, which is a list of pairs unless all of its keys are names."""
    return {TAG: _one_of(*_MAPPINGS), "items": _list_of(_row(_anything, rule))}, object_of(rule)


def _row(*rules: Rule) -> Rule:
    def check(value: Any) -> bool:
        _check(value, list)
        for place, (item, rule) in enumerate(zip(value, rules, strict=False)):
            _check(item, rule, place)
        return len(value) == len(rules)

    return check


def _tuple(*rules: Rule) -> Rule:
    return {TAG: _one_of("tuple"), "items": _row(*rules)}


def _one_of(*names: str) -> Rule:
    return lambda value: type(value) is str and value in names


def _anything(value: Any) -> None:
    pass


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def is_positive(value: Any) -> bool:
    return is_count(value) and value > 0


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1.7976931348623157e308


def _is_shape(value: Any) -> bool:
    # Even a tensor with no elements has strides, which must fit in 64 bits.
    is_list = type(value) is list and len(value) <= 64 and all(map(is_count, value))
    return is_list and math.prod(filter(None, value)) < 1 << 59


def _is_permutation(value: Any) -> bool:
    return type(value) is list and all(map(is_count, value)) and sorted(value) == list(range(len(value)))


def _is_fraction(value: Any) -> bool:
    return type(value) is str and re.fullmatch(r"-?[0-9]{1,2000}(/[1-9][0-9]{0,1999})?", value) is not None


def _is_base64(value: Any) -> bool:
    try:
        base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        return False
    return True


def _is_hashable(node: Any) -> bool:
    if isinstance(node, dict) and node.get(TAG) == "tuple":
        return type(node.get("items")) is list and all(map(_is_hashable, node["items"]))
    if isinstance(node, dict):
        return node.get(TAG) in ("tensor", "sparse", "float", "bytes", "path", "frozenset")
    return not isinstance(node, list)


_MAPPINGS = ("dict", "OrderedDict", "Counter", "defaultdict")
_PAIRS = {"items": _list_of(_row(_is_hashable, _anything))}
_TENSOR = {TAG: _one_of("tensor"), "key": str}

# What a node with each "$" tag must have. A "key" must also be in the table of tensors.
TAGS: dict[str, dict[str, Rule]] = {
    "tensor": {"key": str, "dim_order": _Optional(_is_permutation)},
    "array": {"key": str},
    "sparse": {"parts": {"indices": _TENSOR, "values": _TENSOR, "shape": _is_shape}},
    "float": {"value": _one_of("nan", "inf", "-inf")},
    "bytes": {"value": _is_base64},
    "path": {"value": str},
    "tuple": {"items": list},
    "set": {"items": _list_of(_is_hashable)},
    "frozenset": {"items": _list_of(_is_hashable)},
    "deque": {"items": list, "maxlen": (None, is_count)},
    "dict": _PAIRS,
    "OrderedDict": _PAIRS,
    "Counter": _PAIRS,
    "defaultdict": _PAIRS | {"default": _one_of("int", "float", "list", "set", "dict")},
}

_NUMBER = (is_finite, {TAG: _one_of("float")})
_STATE = _mapping_of(_anything)
_NAMED = object_of(_anything)
_REDUCTION = _one_of("mean", "sum", "min", "max")

_CHECKPOINT = {
    "version": is_positive,
    "created": str,
    "torch": str,
    "module": str,
    "finite": bool,
    "files": object_of({"bytes": is_count, "sha256": str}),
    "tensors": object_of(
        {
            "dtype": _one_of(*DTYPE_CODES),
            "shape": _is_shape,
            "chunks": _list_of({"file": str, "offsets": _list_of(is_count), "sizes": _list_of(is_count)}),
        }
    ),
    "model": _NAMED,
    "kept_for": _list_of(
        {"by": str, "monitor": (None, str), "mode": _one_of("min", "max"), "score": (None, is_finite)}
    ),
    "arguments": _Optional(_STATE),
    "base": _Optional(
        {
            "source": {"name": str, "revision": (None, str), "class": str, "quantise": (None, str)},
            "weights": object_of({"dtype": _one_of(*DTYPE_CODES), "shape": _is_shape, "checksum": str}),
        }
    ),
    "exact": _Optional(
        {"digest": str, "hardware": str, "torch": str, "threads": lambda n: is_positive(n) and n < 1 << 16}
    ),
}
_FRACTIONS = _Optional(_mapping_of(_tuple(_is_fraction, _is_fraction)))
_LEDGER = {
    "declared": _mapping_of(_tuple(_REDUCTION, _anything, _anything, _anything, (None, str))),
    "tallies": _mapping_of(_tuple(_NUMBER, _NUMBER)),
    "fractions": _FRACTIONS,
}
_POSITION = {
    "samples": (None, int),
    "batches": (None, int),
    "rows": _list_of(str),
    "split": bool,
    "workers": _anything,
    "updates": is_count,
    "own": is_count,
    "order": (None, str),
    "samplers": _STATE,
    "cursors": _STATE,
    "first_lengths": _Optional(_row((None, int), (None, int))),
    "attributes": _Optional(_STATE),
    "replay": _Optional(bool),
}
_RANK = {
    "loop": {
        "steps": _LEDGER,
        "hooks": _LEDGER,
        "objects": _mapping_of({"_update_count": int}),
        "fed": _list_of(str),
    },
    "data": (None, _POSITION),
    "buffers": _NAMED,
    "data_rank": is_count,
    "reports": bool,
    "generators": _Optional(_STATE),
    "reshaped_buffers": _Optional(_list_of(str)),
}
# What a checkpoint that a fit saved has as well.
_FIT = {
    "step": is_count,
    "epoch": is_count,
    "settings": {
        "seed": int,
        "strategy": str,
        "precision": str,
        "world_size": is_positive,
        "data_size": is_positive,
        "update_size": is_positive,
        "batch_size": (None, is_count),
        "accumulate_grad_batches": (None, is_count),
        "total_steps": (None, int),
        "max_epochs": (None, int),
    },
    "metrics": _mapping_of(_NUMBER),
    "optimizers": _list_of(
        {
            "class": str,
            "lr": (None, float),
            "groups": _list_of({"parameters": _list_of(str), "options": _STATE}),
            "state": object_of(_STATE),
            "state_dict": _Optional(_STATE),
            "attributes": _Optional(_STATE),
            "outside": _mapping_of({TAG: _one_of("tensor", "sparse")}),
        }
    ),
    "schedulers": _list_of({"class": str, "state": _STATE, "attributes": _Optional(_STATE)}),
    "left_out": _Optional(_list_of(str)),
    "engine": _NAMED,
    "callbacks": object_of(_anything),
    "tracked": _Optional(object_of(_anything)),
    "random_state": _Optional(object_of(_anything)),
    "datamodule": _NAMED,
    "user": _NAMED,
    "switches": {"requires_grad": object_of(bool), "training": object_of(bool)},
    "loop": {
        "reported_at": int,
        "validated_at": (None, int),
        "paused_at": int,
        "in_epoch": bool,
        "epoch_closed": bool,
        "tallies": _mapping_of(_tuple(_REDUCTION, _NUMBER, _NUMBER)),
        "fractions": _FRACTIONS,
        "dropped": _tuple(is_count, is_count),
        "times_noted": _mapping_of(is_count),
        "times_seen": _list_of(is_count),
    },
    "ranks": _list_of(_RANK),
}
# A strategy's plug-in may keep other numbers than these.
_LOSS_SCALE = {"loss_scale": _NUMBER, "good_steps": is_count, "overflows": is_count, "weight_unit": (None, _NUMBER)}


def check_manifest(manifest: dict[str, Any]) -> None:
    """Raises `SchemaError`."""
    _check(manifest, _CHECKPOINT)
    if not all(map(TENSOR_FILE.fullmatch, manifest["files"])):
        raise SchemaError("names files that are not a checkpoint's")
    for key, entry in manifest["tensors"].items():
        _check(entry, lambda entry: _check_chunks(entry, manifest["files"]), "tensors", key)
    for key in manifest.keys() - {"tensors", "files"}:
        _check_nodes(manifest[key], manifest["tensors"], (key,))
    if manifest["kept_for"] or not manifest.keys().isdisjoint(_FIT):
        _check(manifest, _FIT)
        _check_fit(manifest)


def _check_chunks(entry: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    shape, chunks = entry["shape"], entry["chunks"]
    names = {chunk["file"] for chunk in chunks}
    if not names <= files.keys() or len(names) < len(chunks):
        raise SchemaError("names files that are not the checkpoint's, or one of them twice")
    shards = [(chunk["offsets"], chunk["sizes"]) for chunk in chunks]
    if not all(len(offsets) == len(sizes) == len(shape) for offsets, sizes in shards):
        raise SchemaError("has a chunk with another number of dimensions")
    for weight in _length, _scrambled_length:
        if _measure(shards, weight) != _measure([([0] * len(shape), shape)], weight):
            raise SchemaError("has chunks that do not cover it exactly")


def _measure(shards: Iterable[tuple[list[int], list[int]]], weight: Callable[[int, int, int], int]) -> int:
    return sum(math.prod(map(weight, range(len(sizes)), offsets, sizes)) for offsets, sizes in shards)


def _length(dim: int, offset: int, size: int) -> int:
    return size


def _scrambled_length(dim: int, offset: int, size: int) -> int:
    """Adds up as a length does, but differs from place to place, so an overlap cannot make up for a gap.

    That takes one pass over the chunks, where comparing each pair would be slow for thousands of ranks.
    """
    return hash((offset + size, dim, 0)) - hash((offset, dim, 0))


def _check_nodes(node: Any, tensors: Mapping[str, Any], path: tuple[object, ...]) -> None:
    if isinstance(node, dict) and TAG in node:
        if type(node[TAG]) is not str or node[TAG] not in TAGS:
            raise SchemaError("is a value of an unknown kind", *path)
        _check(node, TAGS[node[TAG]], *path)
        if "key" in TAGS[node[TAG]] and node["key"] not in tensors:
            raise SchemaError("names a tensor that the checkpoint does not have", *path)
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        _check_nodes(item, tensors, (*path, key))


def _check_fit(manifest: Mapping[str, Any]) -> None:
    settings, ranks = manifest["settings"], manifest["ranks"]
    if len(ranks) != settings["world_size"] or settings["data_size"] > len(ranks):
        raise SchemaError("does not have one entry for each rank", "ranks")
    placed = {rank["data_rank"] for rank in ranks if rank["data"]}
    if not ranks[0]["data"] or (ranks[0]["data"]["split"] and placed != set(range(settings["data_size"]))):
        raise SchemaError("lacks a place in the data", "ranks")
    if len(manifest["loop"]["times_seen"]) != len(manifest["schedulers"]):
        raise SchemaError("does not have one entry for each scheduler", "loop", "times_seen")
    for place, rank in enumerate(ranks):
        for part in "steps", "hooks":
            buffer = rank["loop"][part]
            if not _names_in(buffer["tallies"]) <= _names_in(buffer["declared"]):
                raise SchemaError("has a sum for a metric that was never logged", "ranks", place, "loop", part)
    if len(manifest["engine"].keys() & _LOSS_SCALE.keys()) >= len(_LOSS_SCALE) - 1:
        _check(manifest["engine"], _LOSS_SCALE, "engine")
    for key, state in manifest["callbacks"].items():
        if isinstance(state, dict) and AVERAGES in state and state.get("count"):
            _check(state, {AVERAGES: object_of(_TENSOR)}, "callbacks", key)
            if not state[AVERAGES].keys() <= manifest["model"].keys():
                raise SchemaError("has the average of a weight that the model lacks", "callbacks", key)


def _names_in(mapping: Mapping[str, Any]) -> set[str]:
    return {str(key) for key, _ in mapping["items"]} if TAG in mapping else set(mapping)
