"""Stepping learning-rate schedulers."""

from abreast.core.errors import never_logged
from abreast.core.optimizers import Schedule
from abreast.loop.run import Run


class Schedules:
    def __init__(self, run: Run) -> None:
        self._book, self._module = run.book, run.module
        self._schedules = run.optimization.schedules
        # For each, how many values of its metric there had been when it last saw one.
        self.times_seen = [0] * len(self._schedules)
        for optimizer in run.optimization.optimizers:
            # A schedule also advances past a dropped first update, which torch would take for a mistake.
            optimizer._opt_called = True  # type: ignore[attr-defined]

    def step(self, interval: str, count: int) -> None:
        """Step those that follow the clock, after the `count`-th step or epoch."""
        for schedule in self._due(interval, count):
            if not schedule.on_plateau:
                self._module._step_scheduler(schedule.scheduler, None)

    def wants_metrics(self, interval: str, count: int) -> bool:
        return any(schedule.on_plateau for schedule in self._due(interval, count))

    def step_on_plateau(self, interval: str, count: int, *, validation_pending: bool) -> None:
        """Step those that follow a metric, if it has a value that they have not seen."""
        for schedule in self._due(interval, count):
            if not schedule.on_plateau or schedule.monitor is None:
                continue
            times = self._book.times_noted[schedule.monitor]
            if not times and not validation_pending and schedule.monitor not in self._book.names:
                raise never_logged(type(schedule.scheduler).__name__, schedule.monitor, self._book.latest)
            if times > self.times_seen[place := self._schedules.index(schedule)]:
                self.times_seen[place] = times
                self._module._step_scheduler(schedule.scheduler, self._book.latest[schedule.monitor])

    def _due(self, interval: str, count: int) -> list[Schedule]:
        return [s for s in self._schedules if s.interval == interval and count % s.frequency == 0]
