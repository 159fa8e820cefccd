"""One pass over a loader with no gradients: validation, test or prediction."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from abreast.data.sharded_loader import ShardedLoader
from abreast.data.slices import join_slices
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.errors import warn
from abreast.metrics.logger import MetricLogger
from abreast.session.output.observer import Observers
from abreast.session.state import Stage
from abreast.session.steps import EvaluationRunner, Step
from abreast.utils.spans import span

# How many logged values may wait before they are added up, which keeps memory flat.
_BUFFERED_VALUES = 4096
_ROUNDS_BETWEEN_CHECKS = 16


@span("purpose", "the end of a step")
@dataclass
class Evaluator:
    """Its methods are collectives, and expect the model to be in eval mode."""

    engine: Engine
    comm: Communicator
    metrics: MetricLogger
    observers: Observers

    def evaluate(
        self, stage: Stage, loader: ShardedLoader, step: Step, check: Callable[[], None] | None = None
    ) -> tuple[dict[str, float], list[str]]:
        """What the steps have logged, and the torchmetrics objects among that. All ranks call `check` now and then."""
        buffer = self.metrics.new_buffer()
        with self.metrics.logging_to(buffer):
            _exhaust(
                self._rounds(stage, loader, step, EvaluationRunner(self.engine, self.metrics, loader.seeds), check)
            )
        return self.metrics.compute(buffer), list(buffer.metric_paths().values())

    def predict(self, loader: ShardedLoader, step: Step, *, keeps_outputs: bool = True) -> list[Any]:
        """Each batch's output in the loader's order, on every rank."""
        runner = EvaluationRunner(self.engine, self.metrics, loader.seeds, keeps_outputs=keeps_outputs)
        with self.metrics.logging_to(None):
            _exhaust(self._rounds("predict", loader, step, runner, None))
        return self._take_outputs(runner)

    def stream(
        self, loader: ShardedLoader, step: Step, check: Callable[[], None] | None = None
    ) -> Generator[Any, None, None]:
        """Like `predict`, but it holds only one round's outputs at a time, at the cost of a message for each."""
        runner = EvaluationRunner(self.engine, self.metrics, loader.seeds, keeps_outputs=True)
        with closing(self._rounds("predict", loader, step, runner, check)) as rounds:
            for _ in rounds:
                yield from self._take_outputs(runner)

    def _take_outputs(self, runner: EvaluationRunner) -> list[Any]:
        topology, own, runner.outputs = self.comm.topology, runner.outputs, []
        shares = self.comm.all_gather_object(own if topology.reports else [])
        outputs = sorted(itertools.chain(*shares), key=lambda output: output[:2])
        if topology.slice_count == 1:
            return [output for *_, output in outputs]
        batches = (list(slices) for _, slices in itertools.groupby(outputs, key=lambda output: output[0]))
        return [join_slices([s[3] for s in slices], [s[2] for s in slices]) for slices in batches]

    def _rounds(
        self,
        stage: Stage,
        loader: ShardedLoader,
        step: Step,
        runner: EvaluationRunner,
        check: Callable[[], None] | None,
    ) -> Generator[None, None, None]:
        size, buffer = self.comm.topology.data_size, self.metrics.buffer
        runner.step = step
        # Always epoch 0: two evaluations of the same weights then give the same figures.
        with closing(loader.updates(0, size)) as rounds:
            first = list(itertools.islice(rounds, 1))
            if not first:
                warn(
                    f"The {loader.name} loader gave no batches, so it has no results. A generator can be read only "
                    "once: use a DataLoader, or another object that starts again in __iter__."
                )
            total = loader.count_updates(size)
            for observer in self.observers:
                observer.pass_started(stage, total)
            runner.mark_in_step(True)
            try:
                for count, batch in enumerate(itertools.chain(first, rounds), start=1):
                    if check is not None and count % _ROUNDS_BETWEEN_CHECKS == 0:
                        check()
                    if buffer is not None:
                        runner.start(batch, step)
                        if len(buffer.entries) > _BUFFERED_VALUES:
                            buffer.accumulate()
                    self.engine.evaluate(batch, runner)
                    self.metrics.objects.join_passes()
                    for observer in self.observers:
                        observer.advanced(None)
                    yield
            finally:
                runner.mark_in_step(False)
        for observer in self.observers:
            observer.pass_ended()


def _exhaust(rounds: Iterator[None]) -> None:
    for _ in rounds:
        pass
