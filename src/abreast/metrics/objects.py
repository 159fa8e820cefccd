"""torchmetrics objects: synchronised through the run's communicator, and reset between passes."""

import copy
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.torchmetrics import (
    UPDATE_COUNT,
    clear_cached_result,
    reductions_of,
    replace_sync,
    set_update_count,
)
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.utils.nested import moved, on_host
from abreast.utils.patching import PatchedMethod, Patches
from abreast.utils.spans import span


def is_metric(value: object) -> bool:
    # Nothing can be a metric before the user has imported the package.
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, package.Metric)


@span("purpose", "the reduction of metrics")
class MetricObjects:
    """The torchmetrics objects that a module holds."""

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        self._module = weakref.proxy(module)
        self._comm = comm
        self._metrics: dict[str, Any] = {}
        # Metrics that the module does not hold, by a path that no layer has.
        self.outside: dict[str, Any] = {}
        self._adopted: list[Any] = []
        self._patches = Patches()
        # Inside a step, other ranks may be idle, so `compute()` gives this rank's own value there.
        self.in_step = False

    def find(self) -> None:
        """Adopt the module's metrics, including any that its hooks have added since the last call."""
        if "torchmetrics" not in sys.modules:
            return
        self._metrics = {path: layer for path, layer in self._module.named_modules() if is_metric(layer)}
        self._metrics |= self.outside
        for metric in self._metrics.values():
            if not any(metric is known for known in self._adopted):
                self._adopt(metric)

    def next_pass(self) -> None:
        """A step is about to run on a micro-batch."""

    def join_passes(self) -> None:
        """All ranks call this after an update or a round of evaluation, once its steps and batch hooks have run."""

    def close(self) -> None:
        self._patches.close()

    def path_of(self, name: str, metric: Any) -> str:
        for path, known in self._metrics.items():
            if known is metric:
                return path
        raise ConfigurationError(
            f"The {type(metric).__name__} logged as {name!r} is not an attribute of the Module. Make it one in "
            "__init__ (in a ModuleList or ModuleDict if there are several), so that idle ranks have it too. In "
            "a loop of your own, pass it to track()."
        )

    def compute(self, name: str, path: str) -> dict[str, float]:
        """The metric's value over all ranks, or nothing if none has updated it. A collective."""
        metric = self._metrics[path]
        if not self._comm.reduce_values([metric.update_count])[0]:
            return {}
        result = metric.compute()
        values = (
            {f"{name}/{key}": item for key, item in result.items()} if isinstance(result, Mapping) else {name: result}
        )
        numbers = {key: float(item) for key, item in values.items() if torch.as_tensor(item).numel() == 1}
        if not numbers:
            raise ConfigurationError(
                f"The {type(metric).__name__} logged as {name!r} gives more than one number. Call its "
                "compute() in an epoch-end hook and log the parts."
            )
        return numbers

    def counts(self) -> dict[str, int]:
        return {path: metric.update_count for path, metric in self._metrics.items()}

    def updated_since(self, counts: dict[str, int]) -> list[str]:
        return [path for path, count in self.counts().items() if count != counts.get(path, 0)]

    def reset(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._metrics[path].reset()

    def save(self, paths: Iterable[str]) -> dict[str, dict[str, Any]]:
        return {
            path: {
                name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
                for name, value in {
                    **self._metrics[path].metric_state,
                    UPDATE_COUNT: self._metrics[path].update_count,
                }.items()
            }
            for path in paths
        }

    def restore(self, saved: dict[str, dict[str, Any]]) -> None:
        for path, state in saved.items():
            for name, value in state.items():
                setattr(self._metrics[path], name, value)

    def load_states(self, saved: list[dict[str, dict[str, Any]]]) -> None:
        """Merge the states that `save` returned on any number of ranks."""
        for path, metric in self._metrics.items():
            states = [moved(each[path], metric.device) for each in saved if path in each]
            states = [state for state in states if state[UPDATE_COUNT] and set(metric.metric_state) < set(state)]
            if len(states) == 1:
                self.restore({path: states[0]})
            elif states:
                _merge(metric, states, for_good=True)
                set_update_count(metric, sum(state[UPDATE_COUNT] for state in states))
            else:
                metric.reset()

    def _adopt(self, metric: Any) -> None:
        self._adopted.append(metric)
        if self._comm.topology.world_size > 1 and metric.dist_sync_on_step:
            raise ConfigurationError(
                f"{type(metric).__name__} has dist_sync_on_step=True, which would hang whenever a rank has no "
                "batch. Remove it: logged metrics are joined over all ranks anyway."
            )
        # A rank that has a cached value would not come to the collective.
        self._patches.set(metric, "compute_with_cache", False)
        clear_cached_result(metric)
        joins = PatchedMethod(
            lambda: self._comm.topology.world_size > 1 and not self.in_step, metric.distributed_available_fn
        )
        self._patches.set(metric, "distributed_available_fn", joins)
        # A composite metric has no state to sync, and a user's own sync function is kept.
        if metric.metric_state and metric.dist_sync_fn is None:
            # Not through `dist_sync_fn`, which is called once for each tensor: ranks with different numbers of
            # batches in a list state would hang in it.
            replace_sync(self._patches.wrap, metric, lambda: self._join(metric))

    def _join(self, metric: Any) -> None:
        own = on_host(metric.metric_state) if self._comm.topology.reports else None
        states = [moved(state, metric.device) for state in self._comm.all_gather_object(own) if state is not None]
        _merge(metric, states)


def _merge(metric: Any, states: list[dict[str, Any]], *, for_good: bool = False) -> None:
    for name, reduce in reductions_of(metric).items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            joined: Any = [item for value in values for item in value]
        elif all(value.shape == values[0].shape for value in values):
            joined = torch.stack(values)
        else:
            # A state may take its shape from the first update, which an idle rank has not had.
            joined = torch.stack(torch.broadcast_tensors(*values))
        # A list that is to be added to must stay one.
        stays = reduce is None or not len(joined) or (for_good and isinstance(joined, list))
        setattr(metric, name, joined if stays else reduce(joined))
