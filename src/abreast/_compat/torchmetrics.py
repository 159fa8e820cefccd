"""A torchmetrics `Metric`'s counters, cache and synchronisation. Nothing here imports the package."""

from collections.abc import Callable
from typing import Any

from abreast._compat import Wrap

# The attribute behind the read-only `update_count`. Checkpoints hold the count under this key too.
UPDATE_COUNT = "_update_count"


def set_update_count(metric: Any, count: int) -> None:
    metric._update_count = count


def clear_cached_result(metric: Any) -> None:
    metric._computed = None


def reductions_of(metric: Any) -> dict[str, Any]:
    """For each state, None or the function that combines the ranks' values, which come stacked or in a list."""
    reductions: dict[str, Any] = metric._reductions
    return reductions


def replace_sync(wrap: Wrap, metric: Any, sync: Callable[[], None]) -> None:
    """Have `compute` call `sync` once, to set all the states to their values over the ranks."""
    wrap(metric, "_sync_dist", lambda *_, **__: sync())


def latest_batch_value(metric: Any) -> Any:
    """What calling the metric last returned, or None if it has only been updated."""
    return metric._forward_cache
