"""Learning-rate schedulers, into a checkpoint and out of it."""

import copy
from collections.abc import Mapping
from typing import Any

from abreast.checkpoint.format import tree
from abreast.session.checkpointing.optimizers import NOT_RESTORED, storable_part, without_unstorable
from abreast.utils.attributes import Attributes
from abreast.utils.heartbeat import heartbeat
from abreast.utils.optimizers import is_optimizer

# The attributes in which schedulers keep the run's length. They differ on resume if the step limit has changed.
_LENGTHS = ("total_steps", "T_max", "total_iters", "total_num_steps", "_milestones")


class SchedulerState:
    """Saves and restores a scheduler. Create it before the first step, so that it can tell which attributes change.

    Its `state_dict` may hold objects, such as another scheduler. Their changed attributes are saved separately.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._attributes = Attributes(scheduler, skips=is_optimizer)
        self._fresh = copy.deepcopy(self._state_dict())
        fields = {path: field.value for path, field in self._attributes.fields().items() if path not in self._fresh}
        self._fresh_attributes = copy.deepcopy(storable_part(fields))
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
        self._fresh_options = [copy.deepcopy(storable_part(group, NOT_RESTORED)) for group in groups]

    def encode(self, encoder: tree.Encoder, path: str) -> dict[str, Any]:
        name, state = type(self._scheduler).__name__, self._state_dict()
        changed = {key: value for key, value in self._attributes.changed().items() if key not in state}
        return {
            "class": name,
            "state": encoder.encode(state, path),
            "attributes": encoder.encode(without_unstorable(changed, name), f"{path}/attributes"),
        }

    def restore(self, saved: dict[str, Any], attributes: Mapping[str, Any], *, limit_changed: bool) -> None:
        """Load the state. If the schedule's length has changed, replay it from step 0: most build on the last rate."""
        scheduler = self._scheduler
        steps = saved.get("last_epoch", saved.get("_schedulers", [{}])[0].get("last_epoch"))
        # A lambda may depend on the run's length, and there is no way to tell.
        reshaped = _lengths(self._fresh) != _lengths(saved) or (limit_changed and _has_function(saved))
        if not reshaped or steps is None:
            self._load(saved, attributes)
            return
        self._load(copy.deepcopy(self._fresh), copy.deepcopy(self._fresh_attributes))
        for group, options in zip(scheduler.optimizer.param_groups, self._fresh_options, strict=False):
            group.update(copy.deepcopy(options))
        for _ in range(steps):
            scheduler.step()
            heartbeat.beats += 1

    def _state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return storable_part(scheduler.state_dict() if hasattr(scheduler, "state_dict") else vars(scheduler))

    def _load(self, state: dict[str, Any], attributes: Mapping[str, Any]) -> None:
        if hasattr(self._scheduler, "load_state_dict"):
            self._scheduler.load_state_dict(self._scheduler.state_dict() | state)
        else:
            vars(self._scheduler).update(state)
        self._attributes.restore(attributes)


def _lengths(state: Mapping[str, Any]) -> list[Any]:
    return [state.get(key) for key in _LENGTHS] + [_lengths(inner) for inner in state.get("_schedulers", ())]


def _has_function(state: Mapping[str, Any]) -> bool:
    return "lr_lambdas" in state or any(map(_has_function, state.get("_schedulers", ())))
