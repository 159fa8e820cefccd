"""Logged values: buffered on each rank, then reduced together by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.utils.spans import span


class Options(NamedTuple):
    reduce_fx: str
    on_step: bool | None
    on_epoch: bool | None
    prog_bar: bool
    # For a torchmetrics object, where the module holds it.
    metric_path: str | None = None


@dataclass
class Accumulator:
    """Values combined so far: a weighted sum for a mean, a sum, or an extreme."""

    reduce_fx: str
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, weight: float) -> None:
        if self.reduce_fx != "mean":
            self.merge(value, 1.0)
        elif weight:
            self.merge(value * weight, weight)

    def merge(self, total: float, weight: float) -> None:
        if not weight:
            return
        if self.reduce_fx in ("mean", "sum"):
            self.total += total
        elif not self.weight or math.isnan(total):
            self.total = total
        else:
            self.total = (min if self.reduce_fx == "min" else max)(self.total, total)
        self.weight += weight

    @property
    def value(self) -> float:
        return self.total / self.weight if self.reduce_fx == "mean" else self.total


@span("purpose", "the reduction of metrics")
class MetricBuffer:
    """The values logged in one stage. Nothing is sent until `all_reduce`."""

    accumulator_class = Accumulator

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        # False where another rank has the same values, as a pipeline's stages do.
        self.counts_here = comm.topology.reports
        self.entries: list[tuple[str, float | Tensor, float]] = []
        # What this rank has logged with, and what all ranks have agreed on, in one order.
        self.declared: dict[str, Options] = {}
        self.options: dict[str, Options] = {}
        # The arguments with which each plain name has passed the checks, to compare those of a call with.
        self.checked: dict[str, tuple[Any, ...]] = {}
        self._accumulators: dict[str, Accumulator] = {}

    def add_on_all_ranks(self, name: str, value: float | Tensor, weight: float) -> None:
        """A value that is logged in code that all ranks run."""
        self.entries.append((name, value, weight))

    def accumulate(self) -> None:
        """Add up the entries, reading each device once."""
        pending: dict[torch.device, list[Any]] = {}
        for entry in self.entries:
            name, value, weight = entry
            if isinstance(value, Tensor):
                pending.setdefault(value.device, []).append(entry)
            else:
                self._accumulator(name).add(value, weight)
        for entries in pending.values():
            values = read_together([value for _, value, _ in entries])
            for (name, _, weight), value in zip(entries, values, strict=True):
                self._accumulator(name).add(value, weight)
        self.entries.clear()

    def all_reduce(self) -> dict[str, Accumulator]:
        """Everything that any rank logged since the last call. A collective whose size ignores the rank count."""
        self.accumulate()
        local = self._accumulators if self.counts_here else {}
        self._accumulators = {}
        has_news = any(self.options.get(name) != options for name, options in self.declared.items())
        news, *sums = self._comm.reduce_values([has_news, *self._summable(local)])
        if news:
            self._agree_on_names()
            sums = self._comm.reduce_values(self._summable(local)) if self.options else []
        accumulators = {
            name: Accumulator(options.reduce_fx, sums[2 * place], sums[2 * place + 1])
            for place, (name, options) in enumerate(self.options.items())
            if sums[2 * place + 1]
        }
        self._reduce_extremes(local, accumulators)
        return accumulators

    def state_dict(self) -> dict[str, Any]:
        """What this rank has logged and not yet sent."""
        self.accumulate()
        tallies = {name: (float(each.total), float(each.weight)) for name, each in self._accumulators.items()}
        declared = {
            name: (options.reduce_fx, options.on_step, options.on_epoch, options.prog_bar, options.metric_path)
            for name, options in self.declared.items()
        }
        return {"declared": declared, "tallies": tallies} | fractions_of(self._accumulators)

    def load_state_dicts(self, states: list[dict[str, Any]]) -> None:
        """Merge the saved states of any number of ranks into this buffer."""
        self.entries.clear()
        self._accumulators = {}
        for state in states:
            for name, options in state["declared"].items():
                # A name with no pending values is not restored, since the script may now log it with other options.
                if name in state["tallies"] or options[-1] is not None:
                    self.declared.setdefault(name, Options(*options))
            for name, tally in state["tallies"].items():
                self._accumulator(name).merge(*self.saved_sums(state, name, tally))

    def saved_sums(self, state: dict[str, Any], name: str, rounded: Sequence[float]) -> Sequence[float]:
        """A name's total and weight in a saved state, whose "tallies" have them `rounded`."""
        return rounded

    def metric_paths(self) -> dict[str, str]:
        return {name: options.metric_path for name, options in self.options.items() if options.metric_path}

    def _accumulator(self, name: str) -> Accumulator:
        if name not in self._accumulators:
            self._accumulators[name] = self.accumulator_class(self.declared[name].reduce_fx)
        return self._accumulators[name]

    def _summable(self, local: dict[str, Accumulator]) -> list[float]:
        numbers: list[float] = []
        for name, options in self.options.items():
            accumulator = local.get(name) or Accumulator(options.reduce_fx)
            # For a min or a max, the sum serves only to carry a NaN, which a back end's min and max may lose.
            summed = options.reduce_fx in ("mean", "sum") or math.isnan(accumulator.total)
            numbers += (accumulator.total if summed else 0.0, accumulator.weight)
        return numbers

    def _reduce_extremes(self, local: dict[str, Accumulator], accumulators: dict[str, Accumulator]) -> None:
        signs = {
            name: 1 if accumulator.reduce_fx == "max" else -1
            for name, accumulator in accumulators.items()
            if accumulator.reduce_fx in ("min", "max") and not math.isnan(accumulator.total)
        }
        if signs:
            own = [sign * local[name].total if name in local else -math.inf for name, sign in signs.items()]
            for (name, sign), best in zip(signs.items(), self._comm.reduce_values(own, "max"), strict=True):
                accumulators[name].total = sign * best

    def _agree_on_names(self) -> None:
        for declared in self._comm.all_gather_object(self.declared):
            for name, options in declared.items():
                require_same_options(name, self.options.setdefault(name, options), options)


def fractions_of(accumulators: dict[str, Accumulator]) -> dict[str, Any]:
    """What a checkpoint holds beside the rounded sums, if those of an exact run are among them."""
    exact = {n: (str(a.total), str(a.weight)) for n, a in accumulators.items() if isinstance(a.total, Fraction)}
    return {"fractions": exact} if exact else {}


@span("device")
def read_together(scalars: Sequence[Tensor]) -> list[Any]:
    """Read several tensors' values with one device sync."""
    # XLA would compile a graph for each number of them.
    return torch.stack([each.cpu() if each.device.type == "xla" else each for each in scalars]).tolist()


def require_same_options(name: str, first: Options, second: Options) -> None:
    for option, a, b in zip(Options._fields, first, second, strict=True):
        if a != b:
            what = "the metric object" if option == "metric_path" else option
            raise ConfigurationError(
                f"{name!r} is logged with {what} set to both {a!r} and {b!r}. Use one, or two names."
            )
