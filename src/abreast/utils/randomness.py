"""Seeds that depend on a place in the run, never on a rank or a worker."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Seeds:
    """The random streams of one use of one loader. `scope` keeps different loaders' streams apart."""

    seed: int
    scope: str

    def value(self, purpose: str, *place: int) -> int:
        key = f"{self.seed}/{self.scope}/{purpose}/{place}".encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1

    def apply(self, purpose: str, *place: int, device: torch.device = CPU) -> None:
        """Seed torch, NumPy and `random`."""
        value = self.value(purpose, *place)
        seed_torch(value, device)
        # torch's CPU generator reads the low 32 bits and is, like NumPy's, a Mersenne Twister.
        # With the same bits, the two would draw the same numbers.
        np.random.seed(value >> 31)
        random.seed(value)


def seed_torch(value: int, device: torch.device) -> None:
    # `torch.manual_seed` visits every back end and costs a hundred times as much.
    torch.default_generator.manual_seed(value)
    for generator in _cuda_generators():
        generator.manual_seed(value)
    if device.type not in ("cpu", "cuda"):
        _generator_of(device).manual_seed(value)


def _generator_of(device: torch.device) -> Any:
    if device.type != "xla":
        return torch.get_device_module(device)
    from torch_xla.core import xla_model

    # XLA's entire state is its seed.
    return SimpleNamespace(
        manual_seed=xla_model.set_rng_state,
        get_rng_state=lambda _: xla_model.get_rng_state(),
        set_rng_state=lambda state, _: xla_model.set_rng_state(state),
    )


def _cuda_generators() -> tuple[torch.Generator, ...]:
    # All of them, since a model may be spread over several. Touching one does not wake its GPU.
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def random_state() -> tuple[bytes, bytes, int, object]:
    """A value that changes whenever one of the CPU's global generators is drawn from."""
    _, words, position, *_ = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        np.asarray(words).tobytes(),
        int(position),
        random.getstate(),
    )


class RandomState:
    """The state of every global generator that a step on `device` may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._host = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._cuda = [generator.get_state() for generator in _cuda_generators()]
        self._index = device.index
        other = device.type not in ("cpu", "cuda")
        self._other = _generator_of(device).get_rng_state(device) if other else None

    def has_been_drawn_from(self, device: torch.device) -> bool:
        """Whether any of the generators has moved on since."""
        now = RandomState(device)
        torchs = zip([self._host[0], *self._cuda], [now._host[0], *now._cuda], strict=False)
        numpys = zip(self._host[1], now._host[1], strict=True)
        same = all(torch.equal(*pair) for pair in torchs) and all(np.array_equal(*pair) for pair in numpys)
        return not same or self._host[2] != now._host[2]

    def state_dict(self, device: torch.device) -> dict[str, Any]:
        """The host's generators and that of `device`, in a form that a checkpoint can hold."""
        version, words, spare = self._host[2]
        own = self._cuda[self._index] if device.type == "cuda" and self._cuda else self._other
        host = {
            "torch": self._host[0],
            "numpy": self._host[1],
            "python": [version, torch.tensor(words, device="cpu"), spare],
        }
        return host if own is None else host | {device.type: own}

    @staticmethod
    def load(state: dict[str, Any], device: torch.device) -> None:
        """Set the generators from a `state_dict`. That of another kind of device stays as it is."""
        version, words, spare = state["python"]
        torch.set_rng_state(state["torch"])
        np.random.set_state(tuple(state["numpy"]))
        random.setstate((version, tuple(words.tolist()), spare))
        if device.type in state:
            _generator_of(device).set_rng_state(state[device.type], device)

    def restore(self, device: torch.device) -> None:
        """Restore the generators. If the state was taken on another GPU, `device` continues that GPU's stream."""
        torch.set_rng_state(self._host[0])
        np.random.set_state(self._host[1])
        random.setstate(self._host[2])
        for generator, state in zip(_cuda_generators(), self._cuda, strict=False):
            generator.set_state(state)
        if device.type == "cuda" and self._cuda:
            torch.cuda.set_rng_state(self._cuda[self._index], device)
        if self._other is not None:
            _generator_of(device).set_rng_state(self._other, device)


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore(device)
