"""Evaluation and prediction with a function, for a hand-written loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from abreast.data.loaders import list_loaders, shard_loader
from abreast.data.sharded_loader import ShardedLoader
from abreast.errors import ConfigurationError
from abreast.metrics.logger import MetricLogger
from abreast.session.core import SessionCore
from abreast.session.evaluation import Evaluator
from abreast.session.state import Stage
from abreast.session.steps import Step
from abreast.utils.randomness import preserved_random_state

_DEFAULT_OPTIONS = ("mean", None, None, False)
# A loader that is used again keeps its persistent workers.
_LOADERS_KEPT = 8


class ReturnedMetrics(Step):
    """Logs what the function returns."""

    def __init__(
        self, function: Callable[[Any, int], Any], weight: Callable[[Any], Any] | None, logger: MetricLogger
    ) -> None:
        super().__init__(function, weight)
        self._logger = logger

    def returns_weight(self, output: Any) -> bool:
        return isinstance(output, Mapping) and "weight" in output

    def on_end(self, output: Any, batch: Any, index: int) -> None:
        values = {"val_loss": output} if isinstance(output, Tensor | float) else {} if output is None else output
        if not isinstance(values, Mapping):
            raise ConfigurationError(
                f"The function for evaluate returned a {type(output).__name__}. Return a dict from names to numbers."
            )
        for name, value in values.items():
            if name != "weight":
                self._logger.log(name, value, _DEFAULT_OPTIONS, None)


def one_loader(given: Any, purpose: str) -> Iterable[Any]:
    loaders = list_loaders(given, purpose)
    if len(loaders) != 1:
        raise ConfigurationError(f"The {purpose} data must be one loader, and this is {len(loaders)}.")
    return loaders[0]


class OwnEvaluation:
    def __init__(self, session: SessionCore) -> None:
        self._session = session
        self._loaders: dict[tuple[int, str, int | None], tuple[Any, ShardedLoader]] = {}

    @contextmanager
    def over(self, given: Any, stage: Stage, purpose: str) -> Iterator[tuple[Evaluator, ShardedLoader]]:
        """The loop's random state is as before afterwards, so that adding an evaluation does not change the run."""
        session, outer_stage = self._session, self._session.state.stage
        with preserved_random_state(session.comm.device), session.evaluating(stage) as evaluator:
            yield evaluator, self._sharded(given, purpose)
        session.state.stage = outer_stage

    def close(self) -> None:
        while self._loaders:
            self._loaders.popitem()[1][1].close()

    def _sharded(self, given: Any, purpose: str) -> ShardedLoader:
        session = self._session
        key = id(given), purpose, session.state.seed
        if key not in self._loaders:
            if len(self._loaders) == _LOADERS_KEPT:
                self._loaders.pop(next(iter(self._loaders)))[1].close()
            seeds = session.seeds(f"{purpose}/0")
            loader, exact = one_loader(given, purpose), session.settings.exact
            self._loaders[key] = given, shard_loader(loader, purpose, session.comm, seeds, exact=exact)
        return self._loaders[key][1]
