"""A Session's display and loggers. Only rank 0 has any."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from typing import Any

from abreast.config import Settings
from abreast.loggers.base import Span
from abreast.loggers.images import as_pixels
from abreast.session.output.loggers import LoggerObserver
from abreast.session.output.observer import Observers
from abreast.session.output.progress import ProgressDisplay
from abreast.session.output.screens import screen_here
from abreast.session.run_config import RunConfig
from abreast.session.run_folder import RunFolder
from abreast.session.state import RunState


class RunOutput:
    def __init__(self, config: RunConfig, state: RunState, stack: ExitStack, *, speaks: bool) -> None:
        self._config, self._state, self._stack, self._speaks = config, state, stack, speaks
        self.observers = Observers()
        self._display: ProgressDisplay | None = None
        self._loggers: LoggerObserver | None = None
        stack.callback(self.observers.clear)

    def start_display(self, settings: Settings, bar_names: Collection[str]) -> None:
        if self._display is not None:
            self._display.bar_names = bar_names
        elif self._speaks and self._config.shows_progress:
            screen = self._stack.enter_context(closing(self._config.screen or screen_here()))
            self._display = ProgressDisplay(screen, self._state, settings, bar_names)
            self.observers.append(self._display)

    def start_loggers(self, folder: RunFolder | None, description: Mapping[str, Any]) -> None:
        if self._speaks and folder is not None and self._config.loggers:
            loggers = self._loggers = LoggerObserver(self._config.loggers, self._state)
            loggers.start(folder.for_loggers(), description)
            self._stack.push(lambda _, error, __: loggers.finish(error))
            self.observers.append(loggers)

    def set_limits(self, limits: Settings) -> None:
        if self._display is not None:
            self._display.set_limits(limits)

    def report(self, span: Span, metrics: Mapping[str, float]) -> None:
        for observer in self.observers:
            observer.reported(span, metrics)

    def show_table(self, title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
        if self._display is not None:
            self._display.show_table(title, columns)

    def log_text(self, name: str, text: str) -> None:
        self._emit("log_text", name, str(text))

    def log_image(self, name: str, image: Any) -> None:
        self._emit("log_image", name, as_pixels(image))

    def _emit(self, method: str, name: str, value: Any) -> None:
        if self._loggers is not None and not self._state.sanity_checking:
            self._loggers.emit(method, name, value, step=self._state.global_step)
