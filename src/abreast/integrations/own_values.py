"""Warning of a script's values that cover only one rank, such as a running count or a shard's norm."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from abreast._compat.dtensor import is_partial
from abreast.errors import warn

# A hook that names one of these is taken to reduce its values itself.
_OF_TORCH = {"all_gather_object", "gather_object", "all_reduce"}
_REDUCING = {"all_gather", "reduce", *_OF_TORCH}


def gathers_by_itself(owner: object, hook: str) -> bool:
    """Whether the hook calls torch's collectives, which would count each item of a joined list once for each rank."""
    return not _OF_TORCH.isdisjoint(_names_in(owner, hook))


def summaries(owners: Sequence[object], hook: str) -> dict[str, str]:
    """Of each attribute that its owner's `hook` names. Values that differ almost always have different summaries."""
    found = {}
    for owner in owners:
        names = _names_in(owner, hook)
        for name in () if _REDUCING.intersection(names) else vars(owner).keys() & set(names):
            found[f"{type(owner).__name__}.{name}"] = repr(_summary(vars(owner)[name]))
    return found


def warn_of_own_values(everyones: Sequence[tuple[Mapping[str, str], Mapping[str, str]]], hook: str) -> bool:
    """Given each rank's summaries before and after its batches. Returns whether there are any such values."""
    changed = {name for before, after in everyones for name in after if before.get(name) != after[name]}
    own = sorted(name for name in changed if len({after.get(name) for _, after in everyones}) > 1)
    for name in own:
        warn(
            f"Steps change {name}, so in {hook} it covers only this rank's batches. Append to a list, which Abreast "
            "joins, or use a torchmetrics object, or reduce it with self.all_gather."
        )
    return bool(own)


@contextmanager
def warning_of_partial_numbers() -> Iterator[None]:
    """`item` gives this rank's part of a sharded tensor's norm or sum. Reducing it would hang where one rank asks."""
    if (module := sys.modules.get("torch.distributed.tensor")) is None:
        yield
        return

    def item(tensor: Tensor) -> float:
        if is_partial(tensor):
            warn(
                "The script reads a norm or a sum of a sharded weight or gradient, which covers only this rank's part. "
                "Call .full_tensor() on it first, on all ranks, or use 'ddp'."
            )
        return Tensor.item(tensor)

    with patch.multiple(module.DTensor, item=item, __float__=lambda tensor: float(item(tensor))):
        yield


def _names_in(owner: object, hook: str) -> tuple[str, ...]:
    return getattr(getattr(getattr(owner, hook, None), "__code__", None), "co_names", ())


def _summary(value: Any) -> Any:
    if type(value) is Tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        values = torch.as_tensor(value).detach()
        return values.shape, values.sum().item()
    if isinstance(value, Mapping):
        return len(value), [_summary(each) for each in list(value.values())[:8]]
    return len(value) if isinstance(value, set) else value if isinstance(value, int | float | np.number) else None
