"""Dispatch modes, which see each operator below autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode

# A pointwise kernel on the CPU gives no thread fewer elements than this, and splits them evenly among its threads.
GRAIN_SIZE = 32768
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_FOREACH_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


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


class InnermostMode(TorchDispatchMode):
    """Goes beneath the modes that are active, since one hook may enter a FlopCounterMode that another exits."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __enter__(self) -> None:
        with without_modes_above(None):
            super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        with without_modes_above(self):
            super().__exit__(*error)  # type: ignore[no-untyped-call]


def is_multi_tensor_pointwise(operator: Any) -> bool:
    """Whether it is a fused optimizer's kernel, or a foreach operator that does not reduce."""
    name = operator.__name__.partition(".")[0]
    return name in _FUSED_OPTIMIZERS or (name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS)


def written_tensors(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The arguments that the operator writes to, with lists flattened."""
    written = [
        args[place] if place < len(args) else kwargs.get(each.name)
        for place, each in enumerate(operator._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    return [
        tensor for value in written if value is not None for tensor in ([value] if torch.is_tensor(value) else value)
    ]


def is_mutating(operator: Any) -> bool:
    """Whether the operator writes to one of its arguments."""
    return bool(operator._schema.is_mutable)


def reads_scalar(operator: Any) -> bool:
    """Whether it is what `item()`, `float()` and `bool()` of a tensor dispatch to."""
    return operator is torch.ops.aten._local_scalar_dense.default
