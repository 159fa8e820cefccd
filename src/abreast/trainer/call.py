"""One call of `fit`, `validate`, `test` or `predict`: all that it sets up, and takes down again."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from abreast.callbacks.dispatch import collect_hooks, warn_of_unknown_hooks
from abreast.callbacks.progress import ProgressDisplay
from abreast.core.communicator import Communicator
from abreast.core.datamodule import DataModule
from abreast.core.errors import ConfigurationError
from abreast.core.module import Module
from abreast.core.progress import Progress
from abreast.core.randomness import Seeds, preserved_random_state
from abreast.core.settings import Settings
from abreast.data.feed import Feed
from abreast.data.loaders import open_feed
from abreast.launch import own
from abreast.loggers.folder import new_run_folder
from abreast.loggers.watcher import LoggerWatcher
from abreast.loop.run import Run
from abreast.metrics.book import MetricBook
from abreast.trainer.arguments import require_agreement
from abreast.trainer.out_of_memory import explain_out_of_memory, is_out_of_memory
from abreast.trainer.terminal import notices_shown, warnings_shown_once

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer


class Call:
    def __init__(
        self,
        trainer: "Trainer",
        module: Module,
        name: str,
        comm: Communicator,
        settings: Settings,
        progress: Progress,
    ) -> None:
        assert settings.seed is not None
        self._trainer = trainer
        self._module = module
        self._name = name
        self._comm = comm
        self._settings = settings
        self._seed = settings.seed
        self._progress = progress
        self._speaks = comm.topology.rank == 0 and not own.is_catching_up()
        self.stack = ExitStack()
        self.display: ProgressDisplay | None = None

    def __enter__(self) -> "Call":
        with self.stack:
            self.stack.push(self._after_error)
            self.stack.enter_context(notices_shown(self._speaks))
            self.stack.enter_context(warnings_shown_once(self._comm, not own.is_catching_up()))
            self.stack.enter_context(preserved_random_state(self._comm.device))
            require_agreement({"the call": self._name, **self._description()}, self._comm)
            self.stack.enter_context(self._trainer.strategy.session(self._comm, self._settings))
            self._module._trainer = self._trainer
            self._hooks = collect_hooks(self._trainer, self._module, self._trainer.callbacks)
            self.reseed("setup")
            self._hooks("setup", self._name)
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.stack.callback(self._hooks, "teardown", self._name)
        else:
            if isinstance(error, SystemExit):
                own.note_exit(error.code)
            self.stack.callback(self._hooks, "on_exception", error)
        self.stack.__exit__(kind, error, trace)

    def _after_error(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Runs last. The script may catch the error and go on, so the other ranks cannot wait for this one to exit."""
        if error is None:
            return
        lost = self._comm.explain(error)
        self._comm.abandon(f"{type(error).__name__}: {error}")
        if lost is not None:
            raise lost from error
        if is_out_of_memory(error):
            raise explain_out_of_memory(error, self._trainer.strategy.name, self._comm, self._settings) from error

    def reseed(self, purpose: str) -> None:
        """Give every rank the same random state."""
        Seeds(self._seed, "call").apply(purpose, device=self._comm.device)

    def set_up_data(self, *given: object) -> None:
        """Call the hooks of those among `given` that are DataModules, and seed the making of loaders."""
        for data in {id(item): item for item in given if isinstance(item, DataModule)}.values():
            warn_of_unknown_hooks(data, ["prepare_data", "setup"])
            if self._trainer.local_rank == 0 or self._comm.topology.world_size == 1:
                data.prepare_data()
            self._comm.reduce_values([0])
            self.reseed("data setup")
            data.setup(self._name)
        self.reseed("data")

    def open_feeds(self, loaders: Sequence[Iterable[Any]], name: str) -> list[Feed]:
        feeds = []
        for index, loader in enumerate(loaders):
            label = name if len(loaders) == 1 else f"{name} {index}"
            feed = open_feed(loader, label, self._comm, Seeds(self._seed, f"{name}/{index}"))
            feeds.append(self.stack.enter_context(closing(feed)))
        return feeds

    def build_run(self) -> Run:
        """Call `configure_model`, and hand the module to an engine."""
        module, strategy = self._module, self._trainer.strategy
        self.reseed("configure_model")
        with strategy.construction(module, self._comm, self._settings):
            strategy.configure_model(module, self._comm, self._settings)
            engine = self.stack.enter_context(closing(strategy.build_engine(module, self._comm, self._settings)))
        if self._name != "fit":
            engine.start_evaluating()
        book = MetricBook(module, self._comm, self._trainer.callback_metrics, self._trainer.metric_names)
        self.stack.enter_context(closing(book.objects)).find()
        run = Run(module, engine, self._comm, self._settings, self._seed, self._progress, self._hooks, book)
        module._services = run
        self.stack.callback(setattr, module, "_services", None)
        if self._speaks and self._trainer.enable_progress_bar:
            self.display = self.stack.enter_context(
                closing(ProgressDisplay(self._progress, self._settings, book.bar_names))
            )
            run.watchers.append(self.display)
        return run

    def start_loggers(self, run: Run, folder: Path | None, **extras: object) -> Path | None:
        """Returns the run's folder, which is made unless one is given or there are no loggers."""
        loggers = self._trainer.loggers
        if not loggers or own.is_catching_up():
            return None
        made: Path | ConfigurationError | None = folder
        if folder is None and self._speaks:
            try:
                made = new_run_folder(self._trainer.default_root_dir)
            except ConfigurationError as error:
                made = error
        made = self._comm.broadcast_object(made)
        if isinstance(made, ConfigurationError):
            raise made
        if self._speaks and made is not None:
            watcher = LoggerWatcher(loggers, self._progress)
            watcher.start(made, {**self._description(), **extras})
            self.stack.callback(watcher.finish)
            run.watchers.append(watcher)
        return made

    def _description(self) -> dict[str, Any]:
        strategy = self._trainer.strategy
        return {
            "strategy": strategy.name,
            "world_size": self._comm.topology.world_size,
            "sync_batchnorm": strategy.sync_batchnorm,
            "find_unused_parameters": not strategy.is_strict(self._module),
            **dataclasses.asdict(self._settings),
        }
