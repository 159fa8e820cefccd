"""Seeds that depend on a place in the run, never on a rank or a worker."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Seeds:
    """The random streams of one use of one loader. `scope` keeps those of different loaders apart."""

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
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(value)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def random_state() -> tuple[bytes, bytes, int, object]:
    """A value that changes whenever one of the CPU's global generators is drawn from."""
    _, words, position, *_ = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        np.asarray(words).tobytes(),
        int(position),
        random.getstate(),
    )


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    on_device = backend.get_rng_state(device) if backend else None
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if backend:
            backend.set_rng_state(on_device, device)
