"""Logged values that are summed without rounding, so that their order and their ranks leave no trace."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor

from abreast.metrics.buffer import Accumulator, MetricBuffer, require_same_options
from abreast.utils.spans import span


class ExactAccumulator(Accumulator):
    """Holds fractions, until a value is infinite or NaN."""

    def __init__(self, reduce_fx: str, total: float = 0.0, weight: float = 0.0) -> None:
        super().__init__(reduce_fx, _exactly(total), _exactly(weight))

    def add(self, value: float, weight: float) -> None:
        super().add(_exactly(value), _exactly(weight))

    def merge(self, total: float, weight: float) -> None:
        super().merge(_exactly(total), _exactly(weight))

    @property
    def value(self) -> float:
        return float(super().value)


@span("purpose", "the reduction of metrics")
class ExactBuffer(MetricBuffer):
    accumulator_class = ExactAccumulator

    def add_on_all_ranks(self, name: str, value: float | Tensor, weight: float) -> None:
        """Together the ranks count as one process does, also in a mean over steps on several layouts."""
        topology = self._comm.topology
        if topology.rank == 0 or self.declared[name].reduce_fx != "sum":
            self.entries.append((name, value, _exactly(weight) / topology.world_size))

    def saved_sums(self, state: dict[str, Any], name: str, rounded: Sequence[float]) -> Sequence[Any]:
        return (
            [Fraction(number) for number in state["fractions"][name]] if name in state.get("fractions", {}) else rounded
        )

    def all_reduce(self) -> dict[str, Accumulator]:
        self.accumulate()
        own, self._accumulators = self._accumulators, {}
        joined: dict[str, Accumulator] = {}
        for declared, accumulators in self._comm.all_gather_object((self.declared, own)):
            for name, options in declared.items():
                require_same_options(name, self.options.setdefault(name, options), options)
            for name, each in accumulators.items():
                joined.setdefault(name, ExactAccumulator(each.reduce_fx)).merge(each.total, each.weight)
        return {name: joined[name] for name in self.options if name in joined and joined[name].weight}


def _exactly(number: float) -> Any:
    return Fraction(number) if math.isfinite(number) else number
