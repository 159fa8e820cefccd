"""Environment variables for the length of a block."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# The network interface of ranks that are all on this machine.
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def environment(variables: Mapping[str, object]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
