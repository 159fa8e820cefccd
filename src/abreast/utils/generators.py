"""The random generators of torch, NumPy and `random`, behind one set of functions."""

import random
from typing import Any

import numpy as np
import torch

_TAG = "$generator"
_KINDS = {
    "torch": torch.Generator,
    "numpy": np.random.Generator,
    "legacy": np.random.RandomState,
    "random": random.Random,
}
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def is_generator(value: object) -> bool:
    return isinstance(value, tuple(_KINDS.values())) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def packed(generator: Any) -> tuple[str, str, str, Any]:
    """A generator's kind, device and state, as values that a checkpoint can hold."""
    kind = next(name for name, cls in _KINDS.items() if isinstance(generator, cls))
    return _TAG, kind, generator.device.type if kind == "torch" else "cpu", get_state(generator)


def is_packed(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and isinstance(value[0], str) and value[0] == _TAG


def unpacked(value: tuple[str, str, str, Any], into: Any = None) -> Any:
    """A generator in that state: `into` if that is one, since other objects may hold it too."""
    _, kind, device, state = value
    if not is_generator(into):
        if kind == "numpy":
            into = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
        else:
            into = torch.Generator(device) if kind == "torch" else _KINDS[kind]()
    set_state(into, state)
    return into
