"""Stepping learning-rate schedulers."""

from abreast.config import Settings
from abreast.errors import ScheduleWarning, never_logged, warn
from abreast.session import SessionCore
from abreast.trainer.task import Task
from abreast.utils.optimizers import Schedule

# A first rate below this share of the optimizer's own is the start of a warm-up.
_WARM_UP_SHARE = 0.02


class Schedules:
    def __init__(self, session: SessionCore, task: Task) -> None:
        self._task, self._state, self._position = task, session.state, session.position
        self._metrics, self._schedules = session.metric_logger, session.optimization.schedules
        self._warn_of_per_step_schedules(session.settings, session.data.steps_per_epoch)

    def _warn_of_per_step_schedules(self, settings: Settings, steps_per_epoch: int | None) -> None:
        """A scheduler with no `interval` is stepped after each epoch, though most are written for steps."""
        for schedule in self._schedules:
            if schedule.interval == "epoch" and not schedule.on_plateau:
                sign = _sign_of_steps(schedule, settings.total_steps(steps_per_epoch), steps_per_epoch)
                if sign is not None:
                    warn(
                        f"{type(schedule.scheduler).__name__} is stepped once for each epoch, and {sign}. If it is "
                        "meant for every update, return {'optimizer': optimizer, 'lr_scheduler': {'scheduler': "
                        "scheduler, 'interval': 'step'}}.",
                        ScheduleWarning,
                    )

    def step(self, interval: str, count: int) -> None:
        """Step the schedulers that follow the clock, after the `count`-th step or epoch."""
        for schedule in self._due(interval, count):
            if not schedule.on_plateau:
                self._task.step_scheduler(schedule, None, self._state)

    def step_after_update(self) -> None:
        if self._schedules:
            self.step("step", self._state.global_step)

    def needs_metrics(self, interval: str, count: int) -> bool:
        return bool(self._schedules) and any(schedule.on_plateau for schedule in self._due(interval, count))

    def step_on_plateau(self, interval: str, count: int, *, validation_pending: bool) -> None:
        """Step the schedulers that follow a metric, if it has a value that they have not seen."""
        for schedule in self._due(interval, count):
            if not schedule.on_plateau or schedule.monitor is None:
                continue
            times = self._metrics.times_noted[schedule.monitor]
            if not times and not validation_pending and schedule.monitor not in self._metrics.names:
                raise never_logged(type(schedule.scheduler).__name__, schedule.monitor, self._metrics.latest)
            if times > self._position.values_seen[place := self._schedules.index(schedule)]:
                self._position.values_seen[place] = times
                self._task.step_scheduler(schedule, self._metrics.latest[schedule.monitor], self._state)

    def _due(self, interval: str, count: int) -> list[Schedule]:
        return [s for s in self._schedules if s.interval == interval and count % s.frequency == 0]


def _sign_of_steps(schedule: Schedule, total_steps: int | None, steps_per_epoch: int | None) -> str | None:
    scheduler = schedule.scheduler
    if not getattr(scheduler, "t_in_epochs", True):
        return "counts updates"
    if schedule.names_interval or steps_per_epoch == 1:
        return None
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    rates = [(float(group["lr"]), float(group["initial_lr"])) for group in groups if "initial_lr" in group]
    if rates and all(rate <= _WARM_UP_SHARE * initial for rate, initial in rates):
        return f"so the whole first epoch trains at a learning rate of {max(rate for rate, _ in rates):.3g}"
    if total_steps is None or steps_per_epoch is None:
        return None
    epochs = -(-total_steps // steps_per_epoch)
    lengths = [getattr(scheduler, name, None) for name in ("total_steps", "T_max", "total_iters")]
    if any(length == total_steps > epochs for length in lengths):
        return f"is built for {total_steps} steps, where this run has {epochs} epoch(s)"
    return None
