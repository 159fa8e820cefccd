"""Progress on standard output: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from torch import Tensor

from abreast.core.progress import Progress, Stage
from abreast.core.settings import Settings
from abreast.core.watcher import Span, Watcher

_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BETWEEN_LINES = 10.0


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


class ProgressDisplay(Watcher):
    """Draws between steps and has no thread, so that loader workers can be forked safely."""

    def __init__(self, progress: Progress, settings: Settings, bar_names: Collection[str]) -> None:
        self._progress = progress
        self._settings = settings
        self._bar_names = bar_names
        self._console = Console(markup=False, emoji=False, highlight=False)
        self._live: Live | None = None
        self._training: _Pass | None = None
        self._evaluation: _Pass | None = None
        self._loss: Tensor | float | None = None
        self._latest: dict[str, float] = {}
        self._next_showing = 0.0

    def pass_started(self, stage: Stage, total: int | None) -> None:
        if stage != "train":
            self._evaluation = _Pass(stage, total)
        elif self._training is None:
            step = self._progress.global_step
            self._training = _Pass(stage, self._settings.total_steps(total), step, step)
        if self._live is None and self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
            )
            self._live.start()
            # A rank that is killed could not bring it back.
            self._console.show_cursor(True)
            self._show()

    def advanced(self, loss: Tensor | float | None) -> None:
        current = self._evaluation or self._training
        assert current is not None
        current.done += 1
        if loss is not None:
            self._loss = loss
        if time.monotonic() >= self._next_showing or (
            current.done == current.resumed + 1 and current is self._training
        ):
            self._show()

    def pass_ended(self) -> None:
        self._evaluation = None

    def reported(self, span: Span, metrics: Mapping[str, float]) -> None:
        self._latest.update(metrics)
        if self._training is not None and span != "steps" and metrics:
            what = "validation" if span == "validation" else "training"
            place = f"epoch {self._progress.epoch}, step {self._progress.global_step}"
            self._print(f"{place}, {what}: {_pairs(metrics)}")

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def show_table(self, title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
        self.close()
        names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
        self._print(title)
        if not names:
            return
        table = Table(box=box.SIMPLE_HEAD if self._console.is_terminal else box.MARKDOWN, show_edge=False)
        table.add_column("metric", overflow="fold")
        for heading in columns:
            table.add_column(heading, justify="right")
        for name in names:
            table.add_row(Text(_printable(name)), *(f"{m[name]:.6g}" if name in m else "" for m in columns.values()))
        self._console.print(table)

    def _show(self) -> None:
        passes = [current for current in (self._training, self._evaluation) if current is not None]
        if self._live is None:
            self._print(f"{self._label(passes[-1])}: {self._figures(passes[-1])}")
        else:
            self._live.update(Group(*map(self._row, passes)), refresh=True)
        self._next_showing = time.monotonic() + (_SECONDS_BETWEEN_FRAMES if self._live else _SECONDS_BETWEEN_LINES)

    def _row(self, current: _Pass) -> Table:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=current.total, completed=current.done, width=20)
        row.add_row(Text(self._label(current)), bar, Text(self._figures(current)))
        return row

    def _label(self, current: _Pass) -> str:
        return f"epoch {self._progress.epoch}" if current.stage == "train" else current.stage

    def _figures(self, current: _Pass) -> str:
        shown = {}
        if current.stage == "train":
            shown = {name: value for name, value in self._latest.items() if name in self._bar_names}
            if self._loss is not None:
                shown = {"loss": float(self._loss)} | {name: v for name, v in shown.items() if name != "loss"}
        return f"{current.pace()}  {_pairs(shown)}".rstrip()

    def _print(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)


def _pairs(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{_printable(name)} {value:.4g}" for name, value in metrics.items())


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
