"""torchmetrics objects in an exact run, whose states are joined in the order of the micro-batches."""

import itertools
from typing import Any

import torch
from torch import Tensor

from abreast._compat.torchmetrics import UPDATE_COUNT, reductions_of, set_update_count
from abreast.distributed.communicator import Communicator
from abreast.errors import inexact
from abreast.metrics.objects import MetricObjects
from abreast.utils.nested import moved, on_host
from abreast.utils.spans import span

States = dict[str, dict[str, Any]]


@span("purpose", "the reduction of metrics")
class OrderedMetricObjects(MetricObjects):
    """A state of floats or a list depends on the order of its updates, and a state of integers does not.

    So each micro-batch updates a blank state, and rank 0 adds those to its own in order. Other ranks keep nothing.
    """

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        self._ordered: list[str] = []
        # From the first micro-batch until `join_passes`: the states before it, and those that each has left.
        self._before: States | None = None
        self._passes: list[States] = []

    def find(self) -> None:
        super().find()
        self._ordered = [path for path, metric in self._metrics.items() if _depends_on_order(metric)]

    def next_pass(self) -> None:
        if not self._ordered:
            return
        if self._before is None:
            self._before = self.save(self._ordered)
        else:
            self._passes.append(self.save(path for path in self._ordered if self._metrics[path].update_count))
        self.reset(self._ordered)

    def join_passes(self) -> None:
        if not self._ordered:
            return
        if self._before is not None:
            self.next_pass()
            self.restore(self._before)
        own, self._before, self._passes = on_host(self._passes), None, []
        shares = self._comm.gather_object(own)
        for states in itertools.chain(*itertools.zip_longest(*shares)) if self._comm.topology.rank == 0 else ():
            for path, state in (states or {}).items():
                _add(self._metrics[path], moved(state, self._metrics[path].device))


def _depends_on_order(metric: Any) -> bool:
    from torchmetrics.utilities import data

    states = {name: getattr(metric, name) for name in reductions_of(metric)}
    if all(isinstance(state, Tensor) and not state.is_floating_point() for state in states.values()):
        return False
    for name, reduce in reductions_of(metric).items():
        if isinstance(states[name], Tensor) and reduce not in (data.dim_zero_sum, data.dim_zero_max, data.dim_zero_min):
            raise inexact(
                f"torchmetrics' {type(metric).__name__}",
                f"its state {name!r} is no sum, extreme or list, so its value depends on how the ranks share the data",
                "Compute it from the outputs of predict",
            )
    return True


def _add(metric: Any, state: dict[str, Any]) -> None:
    for name, reduce in reductions_of(metric).items():
        if isinstance(total := getattr(metric, name), list):
            total.extend(state[name])
        else:
            setattr(metric, name, reduce(torch.stack(torch.broadcast_tensors(total, state[name]))))
    set_update_count(metric, metric.update_count + state[UPDATE_COUNT])
