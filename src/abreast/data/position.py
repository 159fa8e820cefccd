"""What decides a sampler's order apart from the run's seed: generators and state of its own."""

import copy
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def is_stateful(source: object) -> bool:
    return callable(getattr(source, "state_dict", None)) and callable(getattr(source, "load_state_dict", None))


def sampler_state(parts: Sequence[Any]) -> dict[str, Any]:
    """`parts` are a loader and its samplers."""
    state = {}
    for place, part in enumerate(parts):
        if place and is_stateful(part):
            state[f"{place}"] = copy.deepcopy(part.state_dict())
        for name, generator in _generators_of(part).items():
            if isinstance(generator, torch.Generator):
                state[f"{place}.{name}"] = generator.get_state()
            elif isinstance(generator, np.random.Generator):
                state[f"{place}.{name}"] = generator.bit_generator.state
            else:
                state[f"{place}.{name}"] = (getattr(generator, "getstate", None) or generator.get_state)()
    return state


def restore_samplers(parts: Sequence[Any], state: Mapping[str, Any]) -> None:
    for place, part in enumerate(parts):
        if f"{place}" in state and is_stateful(part):
            part.load_state_dict(state[f"{place}"])
        for name, generator in _generators_of(part).items():
            if (saved := state.get(f"{place}.{name}")) is None:
                continue
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = saved
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(saved)


def may_count_epochs(sampler: object) -> bool:
    """Whether its order may depend on how often it has been run through, in a way that no state tells."""
    known = type(sampler).__module__.startswith(("torch.", "builtins", "numpy"))
    return not (known or is_stateful(sampler) or hasattr(sampler, "set_epoch"))


def _generators_of(part: object) -> dict[str, Any]:
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    attributes = getattr(part, "__dict__", {}).items()
    return {n: v for n, v in attributes if isinstance(v, kinds) and not isinstance(v, random.SystemRandom)}
