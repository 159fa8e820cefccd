"""What is shown of a run's progress, and how often."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

import torch
from torch import Tensor

from abreast.config import Settings
from abreast.loggers.base import Span
from abreast.session.output.observer import Observer
from abreast.session.output.screens import Bar, Screen
from abreast.session.state import RunState, Stage


@dataclass
class _Pass:
    stage: Stage
    total: int | None
    done: int = 0
    # How many had been done when this process took over.
    resumed: int = 0
    started: float = field(default_factory=time.monotonic)

    def pace(self) -> str:
        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        elapsed = time.monotonic() - self.started
        if self.done == self.resumed or not elapsed:
            return count
        rate = (self.done - self.resumed) / elapsed
        left = f"  {timedelta(seconds=round(max(0, self.total - self.done) / rate))} left" if self.total else ""
        unit = "steps" if self.stage == "train" else "rounds"
        return f"{count}  {rate:{'.3g' if rate < 100 else '.0f'}} {unit}/s{left}"


class ProgressDisplay(Observer):
    def __init__(self, screen: Screen, state: RunState, settings: Settings, bar_names: Collection[str]) -> None:
        self._screen = screen
        self._state = state
        self._limits = settings
        self._steps_per_epoch: int | None = None
        self.bar_names = bar_names
        self._training: _Pass | None = None
        self._evaluation: _Pass | None = None
        self._loss: Tensor | float | None = None
        self._on_its_way: tuple[Tensor, torch.Event] | None = None
        self._arrived: float | None = None
        self._latest: dict[str, float] = {}
        self._next_showing = 0.0

    def pass_started(self, stage: Stage, total: int | None) -> None:
        if stage != "train":
            self._evaluation = _Pass(stage, total)
        elif self._training is None:
            step, self._steps_per_epoch = self._state.global_step, total
            self._training = _Pass(stage, self._limits.total_steps(total), step, step)

    def set_limits(self, limits: Settings) -> None:
        self._limits = limits
        if self._training is not None:
            self._training.total = limits.total_steps(self._steps_per_epoch)

    def advanced(self, loss: Tensor | float | None) -> None:
        current = self._evaluation or self._training
        assert current is not None
        current.done += 1
        if loss is not None:
            self._loss = loss
        # A bar that stays on the screen must not end short of its goal.
        ends = current.done == current.total and self._screen.seconds_between_frames < 1
        starts = current.done == current.resumed + 1
        if time.monotonic() >= self._next_showing or (current is self._training and (starts or ends)):
            self._show()

    def pass_ended(self) -> None:
        self._evaluation = None

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None:
        self._latest.update(metrics)
        if self._training is not None and span != "steps" and metrics:
            what = "validation" if span == "validation" else "training"
            place = f"epoch {self._state.epoch}, step {self._state.global_step}"
            self._screen.line(f"{place}, {what}: {_pairs(metrics)}")

    def show_table(self, title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
        self._screen.close()
        self._screen.line(title)
        names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
        rows = [[_printable(n), *(f"{m[n]:.6g}" if n in m else "" for m in columns.values())] for n in names]
        if rows:
            self._screen.table(["metric", *columns], rows)

    def _show(self) -> None:
        passes = [current for current in (self._training, self._evaluation) if current is not None]
        self._screen.draw([Bar(self._label(each), each.done, each.total, self._figures(each)) for each in passes])
        self._next_showing = time.monotonic() + self._screen.seconds_between_frames

    def _label(self, current: _Pass) -> str:
        return f"epoch {self._state.epoch}" if current.stage == "train" else current.stage

    def _figures(self, current: _Pass) -> str:
        shown = {}
        if current.stage == "train":
            shown = {name: value for name, value in self._latest.items() if name in self.bar_names}
            if (loss := self._loss_at_hand()) is not None:
                shown = {"loss": loss} | {name: v for name, v in shown.items() if name != "loss"}
        return f"{current.pace()}  {_pairs(shown)}".rstrip()

    def _loss_at_hand(self) -> float | None:
        """From a GPU, an earlier frame's: reading the latest would make the host wait."""
        loss = self._loss
        if not (isinstance(loss, Tensor) and loss.is_cuda):
            return None if loss is None else float(loss)
        if self._on_its_way is None or self._on_its_way[1].query():
            self._arrived = self._on_its_way and float(self._on_its_way[0])
            copy = torch.empty_like(loss, device="cpu", pin_memory=True).copy_(loss, non_blocking=True)
            self._on_its_way = copy, torch.cuda.current_stream(loss.device).record_event()
        return self._arrived


def _pairs(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{_printable(name)} {value:.4g}" for name, value in metrics.items())


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
