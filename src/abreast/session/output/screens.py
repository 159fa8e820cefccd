"""Where progress is drawn: a terminal, a file or pipe, or a notebook's cell."""

import html
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from abreast.launch.command import in_a_notebook


class Bar(NamedTuple):
    label: str
    done: int
    total: int | None
    figures: str


class Screen:
    """Plain lines, for output that is kept and not watched."""

    seconds_between_frames = 10.0

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)

    def draw(self, bars: Sequence[Bar]) -> None:
        self.line(f"{bars[-1].label}: {bars[-1].figures}")

    def line(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD if self._console.is_terminal else box.MARKDOWN, show_edge=False)
        table.add_column(headings[0], overflow="fold")
        for heading in headings[1:]:
            table.add_column(heading, justify="right")
        for row in rows:
            table.add_row(*map(Text, row))
        self._console.print(table)

    def close(self) -> None:
        """No more bars follow."""


class _Terminal(Screen):
    """Has no thread, so that loader workers can be forked safely."""

    seconds_between_frames = 0.1
    _live: Live | None = None

    def draw(self, bars: Sequence[Bar]) -> None:
        if self._live is None:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stderr=sys.stderr.isatty()
            )
            self._live.start()
            # A rank that is killed could not bring it back.
            self._console.show_cursor(True)
        rows = [Table.grid(padding=(0, 1)) for _ in bars]
        for row, bar in zip(rows, bars, strict=True):
            row.add_row(Text(bar.label), ProgressBar(total=bar.total, completed=bar.done, width=20), Text(bar.figures))
        self._live.update(Group(*rows), refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None


class _Cell(Screen):
    """One output that is updated in place, which needs no widget library."""

    seconds_between_frames = 0.25
    _output: Any = None

    def draw(self, bars: Sequence[Bar]) -> None:
        rows = []
        for bar in bars:
            fill = f' value="{bar.done}" max="{bar.total}"' if bar.total else ""
            rows.append(f"<div>{html.escape(bar.label)} <progress{fill}></progress> {html.escape(bar.figures)}</div>")
        forms = {"text/html": "".join(rows), "text/plain": "\n".join(f"{bar.label}: {bar.figures}" for bar in bars)}
        if self._output is None:
            self._output = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


class RelayedScreen(Screen):
    """Stands in a rank for the screen of the process that has started it."""

    def __init__(self, seconds_between_frames: float, send: Callable[[str, tuple[Any, ...]], None]) -> None:
        self.seconds_between_frames = seconds_between_frames
        self._send = send

    def draw(self, bars: Sequence[Bar]) -> None:
        self._send("draw", (bars,))

    def line(self, text: str) -> None:
        self._send("line", (text,))

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self._send("table", (headings, rows))

    def close(self) -> None:
        self._send("close", ())


def screen_here() -> Screen:
    if in_a_notebook():
        return _Cell()
    console = Console(force_jupyter=False)
    return _Terminal() if console.is_terminal and not console.is_dumb_terminal else Screen()
