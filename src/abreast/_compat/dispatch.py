"""Dispatch modes, which see each operator below autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode


@contextmanager
def without_modes_above(mode: TorchDispatchMode | None) -> Iterator[None]:
    """Take the modes that were entered after `mode`, or all of them, off the stack for the length of the block."""
    above = []
    while _get_current_dispatch_mode() is not mode:
        above.append(_pop_mode())
    try:
        yield
    finally:
        for each in reversed(above):
            _push_mode(each)


def is_mutating(operator: Any) -> bool:
    """Whether the operator writes to one of its arguments."""
    return bool(operator._schema.is_mutable)


def reads_scalar(operator: Any) -> bool:
    """Whether it is what `item()`, `float()` and `bool()` of a tensor dispatch to."""
    return operator is torch.ops.aten._local_scalar_dense.default
