"""What training logs, from the step that logs it to the end of its epoch."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abreast.metrics.buffer import Accumulator, MetricBuffer, fractions_of
from abreast.metrics.logger import MetricLogger
from abreast.session.non_finite import NonFiniteGuard
from abreast.session.state import LoopPosition


class TrainingMetrics:
    """Each value is reported twice: with the latest steps, and with its epoch."""

    def __init__(
        self, logger: MetricLogger, step_buffer: MetricBuffer, guard: NonFiniteGuard, position: LoopPosition
    ) -> None:
        self._logger, self._position = logger, position
        self.guard = guard
        # What is logged in an update, and what is logged between updates.
        self.step_buffer, self.loop_buffer = step_buffer, logger.new_buffer()
        self._reported_by_step = [step_buffer]
        self._epoch: dict[str, Accumulator] = {}
        self._dropped_seen = 0
        # How often each torchmetrics object had been updated before training fed it in this epoch.
        self._object_counts: dict[str, int] = {}
        # While a validation runs: the state of the torchmetrics objects before it.
        self._set_aside: dict[str, Any] | None = None

    def report_loop_values_by_step(self) -> None:
        """For a hand-written loop, which logs its loss after the update and on any rank."""
        self.loop_buffer.counts_here = True
        self._reported_by_step.append(self.loop_buffer)

    def start_epoch(self) -> None:
        self._object_counts = self._logger.objects.counts()

    def reduce_steps(self) -> dict[str, float]:
        """The values of the steps since the last call. A collective."""
        self._catch_up()
        metrics = {}
        for buffer in self._reported_by_step:
            for name, reduced in self._logger.all_reduce(buffer).items():
                if buffer.options[name].on_step is not False:
                    metrics[name] = reduced.value
                if buffer.options[name].on_epoch is not False:
                    epoch = self._epoch.setdefault(name, buffer.accumulator_class(reduced.reduce_fx))
                    epoch.merge(reduced.total, reduced.weight)
        return metrics

    def compute_epoch(self) -> dict[str, float]:
        """The values of the epoch's steps, once `reduce_steps` has had the last of them. A collective."""
        return {name: each.value for name, each in self._epoch.items()} | self._logger.compute(self.step_buffer)

    def fed_objects(self) -> list[str]:
        """The torchmetrics objects that training has updated in this epoch."""
        return self._logger.objects.updated_since(self._object_counts)

    def end_epoch(self, objects_to_reset: list[str]) -> None:
        self._logger.objects.reset(objects_to_reset)
        self._epoch = {}

    @contextmanager
    def objects_set_aside(self) -> Iterator[None]:
        """For a validation, which may share a torchmetrics object with training and must not share its samples."""
        objects = self._logger.objects
        self._set_aside = self._object_states()
        before, fed = self._set_aside["objects"], self._set_aside["fed"]
        objects.reset(fed)
        try:
            yield
        except Exception:
            objects.reset(objects.counts())
            objects.restore(before)
            raise
        finally:
            self._set_aside = None
        objects.restore({path: state for path, state in before.items() if path in fed})
        self._object_counts = {path: count for path, count in objects.counts().items() if path not in fed}

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What all ranks share, and what this rank has logged and not yet sent. A collective."""
        self._catch_up()
        shared = {
            "tallies": {name: (a.reduce_fx, float(a.total), float(a.weight)) for name, a in self._epoch.items()},
            **fractions_of(self._epoch),
            "dropped": (self.guard.in_a_row, self.guard.dropped),
            "times_noted": dict(self._logger.times_noted),
        }
        own = {"steps": self.step_buffer.state_dict(), "hooks": self.loop_buffer.state_dict()}
        return shared, own | (self._set_aside or self._object_states())

    def load_state_dict(self, shared: dict[str, Any], own: list[dict[str, Any]]) -> None:
        """`own` holds the parts of those ranks whose place this rank takes."""
        logger, buffer = self._logger, self.step_buffer
        self._epoch = {
            name: buffer.accumulator_class(reduce_fx, *buffer.saved_sums(shared, name, rounded))
            for name, (reduce_fx, *rounded) in shared["tallies"].items()
        }
        self.guard.in_a_row, self.guard.dropped = shared["dropped"]
        self._dropped_seen = self.guard.dropped
        logger.times_noted = Counter(shared["times_noted"])
        logger.names.update(logger.latest)
        self.step_buffer.load_state_dicts([part["steps"] for part in own])
        self.loop_buffer.load_state_dicts([part["hooks"] for part in own])
        logger.objects.find()
        logger.objects.load_states([part["objects"] for part in own])
        fed = {path for part in own for path in part["fed"]}
        self._object_counts = {path: count for path, count in logger.objects.counts().items() if path not in fed}

    def _catch_up(self) -> None:
        self.guard.catch_up()
        if self.guard.dropped > self._dropped_seen and self.loop_buffer in self._reported_by_step:
            # The loss of a dropped update must not turn the means to NaN.
            self.loop_buffer.entries[:] = [entry for entry in self.loop_buffer.entries if math.isfinite(entry[1])]
        self._dropped_seen = self.guard.dropped

    def _object_states(self) -> dict[str, Any]:
        objects = self._logger.objects
        return {
            "objects": objects.save(path for path, count in objects.counts().items() if count),
            "fed": self.fed_objects() if self._position.in_epoch else [],
        }
