"""Optimizers by parameter name, and schedulers."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast.checkpoint import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.core.engine import EngineState
from abreast.core.errors import CheckpointError, listed, warn
from abreast.core.held import Held
from abreast.core.optimizers import Schedule, parameters_of
from abreast.core.pulse import pulse
from abreast.trainer.saving.weights import WEIGHTS_ONLY

# These choose an implementation for the hardware at hand, and so are not taken from a checkpoint.
NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# One number for a whole parameter, even where that is one number too.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# A scheduler's idea of the run's length, which follows a step limit that has been changed.
_LENGTHS = ("total_steps", "T_max", "total_iters", "total_num_steps", "_milestones")


def _named(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[Tensor, str]:
    return {p: names.get(p, f"(parameter {place})") for place, p in enumerate(parameters_of(optimizer))}


def encode_optimizer(
    optimizer: Optimizer, engine: EngineState, names: Mapping[Tensor, str], encoder: tree.Encoder, path: str
) -> dict[str, Any]:
    """ "state" has only the parameters whose state is on this rank."""
    named = _named(optimizer, names)
    state = {}
    for parameter, name in named.items():
        if (entries := optimizer.state.get(parameter)) and not parameter.is_meta:
            values = {key: _held(engine, parameter, key, value) for key, value in entries.items()}
            state[name] = encoder.encode(values, f"{path}/{name}")
    groups = [
        {
            "parameters": [named[parameter] for parameter in group["params"]],
            "options": encoder.encode(_storable_part(group, NOT_RESTORED), f"{path}/group {place}"),
        }
        for place, group in enumerate(optimizer.param_groups)
    ]
    outside = {name: parameter.detach() for parameter, name in named.items() if parameter not in names}
    return {
        "class": type(optimizer).__name__,
        "lr": rate if isinstance(rate := optimizer.defaults.get("lr"), float) else None,
        "groups": groups,
        "state": state,
        "outside": encoder.encode(outside, path),
    }


def _held(engine: EngineState, parameter: Tensor, key: str, value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_sparse and value.shape == parameter.shape and key not in _COUNTERS:
        held = engine.held(value, parameter)
        held.alike = True
        return held
    return value


def _storable_part(state: Mapping[str, Any], without: Sequence[str] = ()) -> dict[str, Any]:
    """A function or an object is configuration, which the resumed script builds again."""
    return {key: value for key, value in state.items() if key not in without and tree.storable(value)}


def require_same_optimizers(checkpoint: Checkpoint, optimizers: list[Optimizer], schedules: list[Schedule]) -> None:
    for what, objects in ("optimizers", optimizers), ("schedulers", [entry.scheduler for entry in schedules]):
        saved, now = [entry["class"] for entry in checkpoint.manifest[what]], [type(each).__name__ for each in objects]
        if saved != now:
            raise CheckpointError(
                f"{checkpoint.folder} has the {what} {saved}, and configure_optimizers gives {now}. {WEIGHTS_ONLY}"
            )
    for optimizer, entry in zip(optimizers, checkpoint.manifest["optimizers"], strict=True):
        if entry["lr"] not in (None, rate := optimizer.defaults.get("lr")):
            warn(
                f"configure_optimizers asks for lr={rate}, but a resumed run goes on with its own schedule, which "
                f"began at lr={entry['lr']}. {WEIGHTS_ONLY}"
            )


def load_options(checkpoint: Checkpoint, entry: Mapping[str, Any], optimizer: Optimizer) -> None:
    for group, saved in zip(optimizer.param_groups, entry["groups"], strict=False):
        for key, value in checkpoint.decode(saved["options"]).items():
            if isinstance(group.get(key), Tensor) and isinstance(value, Tensor):
                value = value.to(group[key].device)
            group[key] = value


def load_optimizer(checkpoint: Checkpoint, entry: Mapping[str, Any], optimizer: Optimizer, engine: EngineState) -> None:
    names = engine.names()
    _match_groups(checkpoint, entry, optimizer, names)
    load_options(checkpoint, entry, optimizer)
    named = _named(optimizer, names)
    outside = checkpoint.decode(entry["outside"])
    for parameter, name in named.items():
        if name in outside:
            parameter.detach().copy_(outside[name])
    stateful = [parameter for parameter, name in named.items() if name in entry["state"]]
    own = engine.claim(stateful)
    places: dict[str, tuple[Tensor, Held]] = {}
    for parameter in own:
        places |= _places_for(checkpoint, entry["state"][named[parameter]], named[parameter], parameter, engine)
    loaded = dict(zip(own, checkpoint.decode([entry["state"][named[p]] for p in own], places), strict=True))
    # Through the optimizer's own method, which knows where each of its tensors belongs.
    for parameter in stateful:
        optimizer.state.pop(parameter, None)
    packed = optimizer.state_dict()
    numbers = [number for group in packed["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    packed["state"] |= {n: dict(loaded[p]) for n, p in zip(numbers, parameters, strict=True) if p in loaded}
    optimizer.load_state_dict(packed)
    for parameter, values in loaded.items():
        for key, value in values.items():
            # It casts all to the parameter's type, which would round state that was kept in a wider one.
            if isinstance(value, Tensor) and (now := optimizer.state[parameter][key]).dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(now.device)


def _places_for(
    checkpoint: Checkpoint, node: Mapping[str, Any], name: str, parameter: Tensor, engine: EngineState
) -> dict[str, tuple[Tensor, Held]]:
    """Room for the state that has the parameter's shape, divided as the parameter is."""
    shape = engine.held(parameter, parameter).shape
    weight = tree.key_of(checkpoint.manifest["model"].get(name))
    places = {}
    for entry, item in node.items():
        if (key := tree.key_of(item)) is not None and entry not in _COUNTERS and checkpoint.kind_of(key)[1] == shape:
            dtype = checkpoint.kind_of(key)[0]
            # State in its parameter's type follows that into another precision.
            follows = weight is not None and checkpoint.kind_of(weight)[0] == dtype
            tensor = engine.blank(parameter, parameter.dtype if follows else dtype)
            places[key] = tensor, engine.held(tensor, parameter)
    return places


def _match_groups(
    checkpoint: Checkpoint, entry: Mapping[str, Any], optimizer: Optimizer, names: Mapping[Tensor, str]
) -> None:
    """Add the groups that the run had added since its start, as staged fine-tuning does."""
    by_name = {name: parameter for parameter, name in names.items()}
    for saved in entry["groups"][len(optimizer.param_groups) :]:
        wanted = [by_name.get(name) for name in saved["parameters"]]
        if all(p is not None for p in wanted) and set(wanted).isdisjoint(parameters_of(optimizer)):
            optimizer.add_param_group({"params": wanted})
    named = _named(optimizer, names)
    here = {named[p]: place for place, group in enumerate(optimizer.param_groups) for p in group["params"]}
    there = {name: place for place, group in enumerate(entry["groups"]) for name in group["parameters"]}
    if here != there:
        moved = [name for name in here | there if here.get(name) != there.get(name)]
        raise CheckpointError(
            f"In {checkpoint.folder}, {entry['class']} has other parameters, or has them in other groups: "
            f"{listed(moved, 5)}. {WEIGHTS_ONLY}"
        )


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else vars(scheduler)
    return _storable_part(state)


class SchedulerRestorer:
    """Made while the scheduler is still as `configure_optimizers` built it."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._fresh = copy.deepcopy(scheduler_state(scheduler))
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        self._fresh_options = [copy.deepcopy(_storable_part(group, NOT_RESTORED)) for group in groups]

    def restore(self, saved: dict[str, Any], *, limit_changed: bool) -> None:
        """A schedule whose length has changed is followed anew from its start, since most build on their last rate."""
        scheduler = self._scheduler
        steps = saved.get("last_epoch", saved.get("_schedulers", [{}])[0].get("last_epoch"))
        # A function does not show what it knows of the run's length.
        reshaped = _lengths(self._fresh) != _lengths(saved) or (limit_changed and _has_function(saved))
        if not reshaped or steps is None:
            self._load(saved)
            return
        self._load(copy.deepcopy(self._fresh))
        for group, options in zip(scheduler.optimizer.param_groups, self._fresh_options, strict=False):
            group.update(copy.deepcopy(options))
        for _ in range(steps):
            scheduler.step()
            pulse.beats += 1

    def _load(self, state: dict[str, Any]) -> None:
        if hasattr(self._scheduler, "load_state_dict"):
            self._scheduler.load_state_dict(self._scheduler.state_dict() | state)
        else:
            vars(self._scheduler).update(state)


def _lengths(state: Mapping[str, Any]) -> list[Any]:
    return [state.get(key) for key in _LENGTHS] + [_lengths(inner) for inner in state.get("_schedulers", ())]


def _has_function(state: Mapping[str, Any]) -> bool:
    return "lr_lambdas" in state or any(map(_has_function, state.get("_schedulers", ())))
