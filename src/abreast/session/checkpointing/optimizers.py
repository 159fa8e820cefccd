"""Optimizers, into a checkpoint and out of it.

An optimizer is saved through its `state_dict`. The part of that which is by parameter is stored by name, so that any
layout can take it over. What the run has changed in its other attributes is saved too, since many keep state there.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards, OptimizerState
from abreast.engine.base import EngineState
from abreast.errors import AbreastError, CheckpointError, listed, warn
from abreast.session.checkpointing.references import References, tensors_in
from abreast.session.checkpointing.weights import WEIGHTS_ONLY
from abreast.utils.attributes import Attributes
from abreast.utils.optimizers import Schedule, inner_optimizers, parameters_of, split_state_dict
from abreast.utils.patching import PatchedMethod
from abreast.utils.tensors import has_inner_tensors

# These choose an implementation for the hardware at hand, and so are not taken from a checkpoint.
NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# State that is one scalar for each parameter. It is never sharded, even if it has the shape of a scalar parameter.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# The prefixes of the attributes in which torch keeps an optimizer's hooks, flags and default options.
_TORCHS_ATTRIBUTES = ("_optimizer_", "_opt_called", "_warned_", "defaults")


class SavedOptimizer:
    """Saves and loads an optimizer. Create it before the first step, so that it can tell which attributes change."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._name = type(optimizer).__name__
        self._attributes = Attributes(
            optimizer, skips=lambda value: value is optimizer or isinstance(value, PatchedMethod | functools.partial)
        )

    def encode(
        self, engine: EngineState, names: Mapping[Tensor, str], encoder: tree.Encoder, path: str, complaints: list[str]
    ) -> dict[str, Any]:
        """Return the optimizer's manifest entry. Its "state" has only the parameters whose state is on this rank."""
        optimizer = self._optimizer
        with engine.state_of(optimizer) as layout:
            named = _named(optimizer, layout, names)
            packed, keys = self._state_dict()
            references, own = References(optimizer, named), {}
            for parameter, key in keys.items():
                if (entries := packed["state"].get(key)) and layout.holds_state_of(parameter):
                    own[named[parameter]] = {
                        k: _as_local_shards(layout, parameter, k, value) for k, value in entries.items()
                    }
            state = {
                name: self._encode_each(values, encoder, f"{path}/{name}", complaints)
                for name, values in references.by_name(own).items()
            }
            groups = [
                {
                    "parameters": [named[parameter] for parameter in group["params"]],
                    "options": encoder.encode(storable_part(group, NOT_RESTORED), f"{path}/group {place}"),
                }
                for place, group in enumerate(optimizer.param_groups)
            ]
            rest = references.by_name(_other_than_by_parameter(packed, keys))
            attributes = without_unstorable(references.by_name(self._other_attributes(packed, keys)), self._name)
        outside = {name: p.detach() for p, name in _named(optimizer, engine, names).items() if p not in names}
        return {
            "class": self._name,
            "lr": _first_rate(optimizer),
            "groups": groups,
            "state": state,
            "state_dict": self._encode_each(rest, encoder, f"{path}/state_dict", complaints),
            "attributes": encoder.encode(attributes, f"{path}/attributes"),
            "outside": encoder.encode(outside, path),
        }

    def load(self, checkpoint: Checkpoint, entry: Mapping[str, Any], engine: EngineState) -> None:
        optimizer, names = self._optimizer, engine.names()
        _match_groups(checkpoint, entry, optimizer, engine, names)
        outside = checkpoint.decode(entry["outside"])
        for parameter, name in _named(optimizer, engine, names).items():
            if name in outside:
                parameter.detach().copy_(outside[name])
        with engine.state_of(optimizer) as layout:
            named = _named(optimizer, layout, names)
            saved = checkpoint.decode([entry.get("state_dict", {}), entry.get("attributes", {})])
            rest, attributes = References(optimizer, named).resolved(saved)
            try:
                with _containers_kept(optimizer):
                    load_options(checkpoint, entry, optimizer)
                    self._load_state_dict(checkpoint, entry, layout, named, rest)
            except AbreastError:
                raise
            except Exception as error:
                raise CheckpointError(
                    f"{self._name} does not take back the state that it gave for {checkpoint.folder}: {error!r}. "
                    f"{WEIGHTS_ONLY}"
                ) from error
            load_options(checkpoint, entry, optimizer)
            self._attributes.restore(attributes)

    def _state_dict(self) -> tuple[dict[str, Any], dict[Tensor, int]]:
        """Return the `state_dict`, and each parameter's key in it. There are no keys if it is not by parameter.

        A wrapper that has no `state_dict` is saved by its attributes.
        """
        try:
            return split_state_dict(self._optimizer) or ({"whole": self._optimizer.state_dict()}, {})
        except (AttributeError, NotImplementedError):
            return {}, {}

    def _other_attributes(self, packed: Mapping[str, Any], keys: Mapping[Tensor, int]) -> dict[str, Any]:
        optimizer, changed = self._optimizer, self._attributes.changed()
        parameters, groups = set(parameters_of(optimizer)), {id(group) for group in optimizer.param_groups}
        saved = {id(tensor) for tensor in tensors_in(packed)}
        # Under sharding, `optimizer.state` differs between the ranks, so it is not saved as an attribute.
        own_state = optimizer.state if keys and not inner_optimizers(optimizer) else None
        found = {}
        for path, field in self._attributes.fields().items():
            value = field.value
            is_groups = isinstance(value, list) and bool(value) and all(id(item) in groups for item in value)
            is_torchs = any(part.startswith(_TORCHS_ATTRIBUTES) for part in path.split("."))
            if is_groups or is_torchs or (own_state is not None and value is own_state):
                continue
            # A tensor is saved whether or not its signature has changed, since that reads only a sample.
            tensors = [tensor for tensor in tensors_in(value) if tensor not in parameters]
            if any(id(tensor) not in saved for tensor in tensors) or (path in changed and not tensors):
                found[path] = value
        return found

    def _encode_each(self, state: Mapping[Any, Any], encoder: tree.Encoder, path: str, complaints: list[str]) -> Any:
        for key in (key for key, value in state.items() if not tree.storable(value)):
            kind = type(next(leaf for leaf in _leaves(state[key]) if not tree.storable(leaf))).__name__
            complaints.append(
                f"{self._name} keeps a {kind} in its state ({path}/{key}), which a checkpoint cannot hold: loading "
                "it would have to run code. So this run could not be resumed. Use another optimizer, or set "
                "enable_checkpointing=False."
            )
        return encoder.encode(storable_part(state), path)

    def _load_state_dict(
        self,
        checkpoint: Checkpoint,
        entry: Mapping[str, Any],
        layout: OptimizerState,
        named: Mapping[Tensor, str],
        rest: dict[str, Any],
    ) -> None:
        optimizer = self._optimizer
        stateful = [parameter for parameter, name in named.items() if name in entry["state"]]
        own = layout.claim(stateful)
        places: dict[str, tuple[Tensor, LocalShards]] = {}
        for parameter in own:
            places |= _allocate_state(checkpoint, entry["state"][named[parameter]], named[parameter], parameter, layout)
        values = checkpoint.decode([entry["state"][named[parameter]] for parameter in own], places)
        loaded = dict(zip(own, References(optimizer, named).resolved(values), strict=True))
        packed, keys = self._state_dict()
        if "whole" in rest:
            optimizer.load_state_dict(rest["whole"])
            _undo_casts(self._state_dict()[0].get("whole"), rest["whole"])
        elif not keys and "state_dict" not in entry:
            # The first release stored `optimizer.state`, whatever the `state_dict` was.
            optimizer.state.update(loaded)
        elif keys:
            # For a parameter whose state is on another rank, keep only the entries that are not tensors.
            state = {k: dict(v) if isinstance(v, dict) else v for k, v in packed["state"].items()}
            for key in (keys[parameter] for parameter in stateful if keys[parameter] in state):
                if flags := {k: v for k, v in state.pop(key).items() if not isinstance(v, Tensor)}:
                    state[key] = flags
            state |= rest.pop("state", {}) | {keys[parameter]: values for parameter, values in loaded.items()}
            # Through the optimizer's own method, which knows where each of its tensors belongs.
            given = {key: dict(value) if isinstance(value, dict) else value for key, value in state.items()}
            optimizer.load_state_dict(packed | rest | {"state": given})
            _undo_casts(optimizer.state_dict()["state"], state)


def _named(optimizer: Optimizer, layout: OptimizerState, names: Mapping[Tensor, str]) -> dict[Tensor, str]:
    parameters = enumerate(parameters_of(optimizer))
    return {p: names.get(layout.original(p), f"(parameter {place})") for place, p in parameters}


def _first_rate(optimizer: Optimizer) -> float | None:
    return rate if isinstance(rate := getattr(optimizer, "defaults", {}).get("lr"), float) else None


def _other_than_by_parameter(packed: Mapping[str, Any], keys: Mapping[Tensor, int]) -> dict[str, Any]:
    if not keys:
        return dict(packed)
    own = set(keys.values())
    shared = {key: value for key, value in packed["state"].items() if type(key) is not int or key not in own}
    rest = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    return rest | ({"state": shared} if shared else {})


@contextmanager
def _containers_kept(optimizer: Optimizer) -> Iterator[None]:
    """Keep the same `state` and `param_groups` objects across `load_state_dict`, since a wrapper may share them."""
    owners = [vars(each) for each in (optimizer, *inner_optimizers(optimizer))]
    before = [(owner, owner.get("state"), owner.get("param_groups")) for owner in owners]
    yield
    for owner, state, groups in before:
        if isinstance(state, dict) and owner["state"] is not state:
            state.clear()
            state.update(owner["state"])
            owner["state"] = state
        if isinstance(groups, list) and len(groups) == len(owner["param_groups"]):
            for group, loaded in zip(groups, owner["param_groups"], strict=True):
                group.update(loaded)
            owner["param_groups"] = groups


def _undo_casts(live: Any, saved: Any) -> None:
    """torch casts all state to its parameter's type, which rounds a wider one, and garbles texts and deques."""
    if not (isinstance(live, dict | list) and type(saved) in (type(live), dict, list)):
        return
    for key in live.keys() & saved.keys() if isinstance(live, dict) else range(min(len(live), len(saved))):
        now, then = live[key], saved[key]
        if isinstance(now, Tensor) and isinstance(then, Tensor):
            live[key] = now if now.dtype == then.dtype and type(now) is type(then) else then.to(now.device)
        elif isinstance(now, dict | list):
            _undo_casts(now, then)
        elif type(now) is type(then) and all(tensor.is_cpu for tensor in tensors_in(now)):
            live[key] = then


def _leaves(value: Any) -> Iterator[Any]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    yield from [value] if items is None else (leaf for item in items for leaf in _leaves(item))


def _as_local_shards(layout: OptimizerState, parameter: Tensor, key: str, value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and not value.is_sparse and not has_inner_tensors(value)
    if is_dense and value.shape == parameter.shape and key not in _COUNTERS:
        shards = layout.held(value, parameter)
        shards.replicated = True
        return shards
    # Any other dense tensor is saved in full. `load_state_dict` moves it to the right device.
    return LocalShards.full(value) if is_dense else value


def storable_part(state: Mapping[Any, Any], without: Sequence[str] = ()) -> dict[str, Any]:
    """Return the items that a checkpoint can hold. Functions and objects are settings, which the script rebuilds."""
    return {key: value for key, value in state.items() if key not in without and tree.storable(value)}


def without_unstorable(changed: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Drop the changed attributes that a checkpoint cannot hold. They may be only caches, so warn and do not raise."""
    kept = storable_part(changed)
    if lost := [path for path in changed if path not in kept]:
        warn(
            f"The run has changed {listed(f'{owner}.{path}' for path in lost)}, which a checkpoint cannot hold. If "
            "that is state, a resumed run will differ. Keep it as tensors, numbers, strings, lists and dicts."
        )
    return kept


def require_same_optimizers(checkpoint: Checkpoint, optimizers: list[Optimizer], schedules: list[Schedule]) -> None:
    for what, objects in ("optimizers", optimizers), ("schedulers", [entry.scheduler for entry in schedules]):
        saved, now = [entry["class"] for entry in checkpoint.manifest[what]], [type(each).__name__ for each in objects]
        if saved != now:
            raise CheckpointError(
                f"{checkpoint.folder} has the {what} {saved}, and configure_optimizers gives {now}. {WEIGHTS_ONLY}"
            )
    for optimizer, entry in zip(optimizers, checkpoint.manifest["optimizers"], strict=True):
        if entry["lr"] not in (None, rate := _first_rate(optimizer)):
            warn(
                f"The optimizer is built with lr={rate}, but a resumed run goes on with its own schedule, which "
                f"began at lr={entry['lr']}. {WEIGHTS_ONLY}"
            )


def load_options(checkpoint: Checkpoint, entry: Mapping[str, Any], optimizer: Optimizer) -> None:
    for group, saved in zip(optimizer.param_groups, entry["groups"], strict=False):
        for key, value in checkpoint.decode(saved["options"]).items():
            if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                value = value.to(group[key].device)
            group[key] = value


def _allocate_state(
    checkpoint: Checkpoint, node: Mapping[str, Any], name: str, parameter: Tensor, layout: OptimizerState
) -> dict[str, tuple[Tensor, LocalShards]]:
    """Allocate tensors for the saved state that has the parameter's shape, sharded as the parameter is."""
    shape = layout.held(parameter, parameter).shape
    weight = tree.key_of(checkpoint.manifest["model"].get(name))
    places = {}
    for entry, item in node.items():
        if (key := tree.key_of(item)) is not None and entry not in _COUNTERS and checkpoint.kind_of(key)[1] == shape:
            dtype = checkpoint.kind_of(key)[0]
            # State that had its parameter's dtype takes the parameter's new dtype if the precision has changed.
            follows = weight is not None and checkpoint.kind_of(weight)[0] == dtype
            tensor = layout.blank(parameter, parameter.dtype if follows else dtype)
            places[key] = tensor, layout.held(tensor, parameter)
    return places


def _match_groups(
    checkpoint: Checkpoint,
    entry: Mapping[str, Any],
    optimizer: Optimizer,
    engine: EngineState,
    names: Mapping[Tensor, str],
) -> None:
    """Add the groups that the run had added since its start, as staged fine-tuning does."""
    by_name = {name: parameter for parameter, name in names.items()}
    for saved in entry["groups"][len(optimizer.param_groups) :]:
        wanted = [by_name.get(name) for name in saved["parameters"]]
        if all(p is not None for p in wanted) and set(wanted).isdisjoint(parameters_of(optimizer)):
            optimizer.add_param_group({"params": wanted})
    named = _named(optimizer, engine, names)
    here = {named[p]: place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}
    there = {name: place for place, group in enumerate(entry["groups"]) for name in group["parameters"]}
    moved = [name for name in here | there if here.get(name) != there.get(name)]
    if not moved and entry.get("state_dict"):
        # The rest of the `state_dict` may refer to parameters by position, so their order must match too.
        moved = [name for name, saved in zip(here, there, strict=True) if name != saved]
    if moved:
        raise CheckpointError(
            f"In {checkpoint.folder}, {entry['class']} has other parameters, or has them in other groups or places: "
            f"{listed(moved, 5)}. {WEIGHTS_ONLY}"
        )
