"""One call of `fit`, `validate`, `test` or `predict`: all that it sets up, and takes down again."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from abreast._compat.versions import warn_of_untested_torch
from abreast.checkpoint.choice import open_meant
from abreast.checkpoint.folder import Location
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.writer import Writer
from abreast.config import LIMITS
from abreast.data.loaders import shard_loader
from abreast.data.sharded_loader import ShardedLoader
from abreast.data.workers import end_stuck_workers, sockets_off_the_disk
from abreast.distributed.communicator import Communicator
from abreast.distributed.store import ensure_job_store, job_store
from abreast.distributed.watchdog.watch import Watchdog
from abreast.engine.construction import gradient_hooks_kept
from abreast.errors import TrainingError
from abreast.launch import local_job
from abreast.launch.output import guard_output
from abreast.metrics.logger import MetricLogger
from abreast.session.checkpointing.manager import CheckpointManager
from abreast.session.checkpointing.weights import load_weights
from abreast.session.explanations import explain_divided_weights, explain_out_of_memory, is_out_of_memory
from abreast.session.output.loggers import LoggerObserver
from abreast.session.output.progress import ProgressDisplay
from abreast.session.output.screens import screen_here
from abreast.session.output.terminal import notices_shown, warnings_shown_once
from abreast.session.run import Run
from abreast.session.run_folder import RunFolder
from abreast.session.signals import Interrupted, Preempted
from abreast.session.state import RunState
from abreast.trainer.arguments import require_agreement
from abreast.trainer.datamodule import DataModule
from abreast.trainer.dispatch import collect_hooks, warn_of_unknown_hooks
from abreast.trainer.hooks import Hooks
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module
from abreast.utils.heartbeat import heartbeat
from abreast.utils.randomness import Seeds, preserved_random_state

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

# After an error, how long a checkpoint that is being written may wait for the other ranks' parts.
_WRITE_GRACE_SECONDS = 1.0


@contextmanager
def watched(comm: Communicator, timeout: float, progress: RunState) -> Iterator[None]:
    ensure_job_store(comm)
    with closing(Watchdog(comm.topology, comm.device, timeout, lambda: progress.global_step)) as watchdog:
        try:
            yield
        except KeyboardInterrupt:
            if watchdog.report is None:
                raise
            raise TrainingError(watchdog.report) from None


class Call:
    def __init__(self, trainer: "Trainer", module: Module, name: str, comm: Communicator) -> None:
        self._trainer = trainer
        self.module = module
        self.name = name
        self.comm = comm
        self.settings = trainer._settings
        self._progress = trainer._progress
        self._speaks = comm.topology.rank == 0 and not local_job.is_replaying_script()
        self._hooks = Hooks({})
        self._initial_seed = torch.initial_seed()
        self.stack = ExitStack()
        self.display: ProgressDisplay | None = None
        self.loggers: LoggerObserver | None = None
        self.keeper: CheckpointManager | None = None

    def __enter__(self) -> "Call":
        with self.stack:
            self.stack.enter_context(guard_output())
            self.stack.enter_context(sockets_off_the_disk())
            self.stack.push(self._after_error)
            self.stack.enter_context(notices_shown(self._speaks))
            self.stack.enter_context(warnings_shown_once(self.comm, not local_job.is_replaying_script()))
            self.stack.enter_context(watched(self.comm, self.settings.hang_timeout, self._progress))
            self.stack.enter_context(preserved_random_state(self.comm.device))
            warn_of_untested_torch()
            require_agreement({"the call": self.name, **self._description()}, self.comm)
            self.stack = self.stack.pop_all()
        return self

    def begin(self, seed: int | None = None) -> None:
        """Settle the seed, and call the `setup` hooks."""
        trainer = self._trainer
        if seed is not None or trainer.seed is None:
            trainer.seed = self.comm.broadcast_object(self._initial_seed) if seed is None else seed
        self._seed = trainer.seed
        self.settings = dataclasses.replace(self.settings, seed=self._seed)
        self.stack.enter_context(trainer.strategy.session(self.comm, self.settings))
        self.module._trainer = trainer
        self._hooks = collect_hooks(trainer, self.module, trainer.callbacks)
        self.reseed("setup")
        self._hooks("setup", self.name)

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.stack.callback(self._hooks, "teardown", self.name)
        else:
            if isinstance(error, SystemExit):
                local_job.note_exit(error.code)
            self.stack.callback(self._hooks, "on_exception", error)
            if heartbeat.hung:
                self.stack.callback(end_stuck_workers, trace)
        self.stack.__exit__(kind, error, trace)

    def _after_error(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Runs last. The script may catch the error and go on, so the other ranks cannot wait for this one to exit."""
        if error is None or isinstance(error, Preempted | Interrupted):
            return
        strategy = self._trainer.strategy.name
        if is_out_of_memory(error):
            cause: BaseException = explain_out_of_memory(error, strategy, self.comm, self.settings)
        else:
            cause = explain_divided_weights(error, strategy, self.module) or error
        shown = self.comm.explain(error) or cause
        self.comm.abandon(f"{type(cause).__name__}: {cause}")
        if shown is not error:
            raise shown from error

    @cached_property
    def writer(self) -> Writer:
        writer = Writer(self.comm, job_store() if self.comm.topology.world_size > 1 else None)
        self.stack.callback(writer.close, _WRITE_GRACE_SECONDS)
        return writer

    def open_checkpoint(self, given: Location) -> Checkpoint:
        trainer = self._trainer
        return open_meant(given, trainer._root, trainer._run_folder, self.comm, self.is_monitored)

    def is_monitored(self, name: str) -> bool:
        """Whether "best" may go by this metric: the first ModelCheckpoint's, or any if none names one."""
        monitors = [c.monitor for c in self._trainer.callbacks if isinstance(c, ModelCheckpoint) and c.monitor]
        return name in monitors[:1] or not monitors

    def load_for_evaluation(self, checkpoint: Checkpoint, run: Run) -> None:
        load_weights(checkpoint, run.engine, strict=True, way_out="Build the model as that run did.")
        # The weights are no longer those that the latest fit's optimizers belong to.
        self._trainer._fit = None
        if self._hooks.has("on_load_checkpoint") and "user" in checkpoint.manifest:
            self._hooks("on_load_checkpoint", checkpoint.decode(checkpoint.manifest["user"]))

    def lend_hooks_to(self, run: Run) -> None:
        """To an earlier fit that is being saved."""
        run.hooks = collect_hooks(self._trainer, self.module, self._trainer.callbacks)
        self.stack.callback(run.close)

    def reseed(self, purpose: str) -> None:
        """Give every rank the same random state."""
        Seeds(self._seed, "call").apply(purpose, device=self.comm.device)

    def set_up_data(self, *given: object) -> None:
        """Call the hooks of those among `given` that are DataModules, and seed the making of loaders."""
        for data in {id(item): item for item in given if isinstance(item, DataModule)}.values():
            warn_of_unknown_hooks(data, ["prepare_data", "setup"])
            if self._trainer.local_rank == 0 or self.comm.topology.world_size == 1:
                with heartbeat.busy("in prepare_data"):
                    data.prepare_data()
            self.comm.reduce_values([0])
            self.reseed("data setup")
            data.setup(self.name)
        self.reseed("data")

    def open_feeds(self, loaders: Sequence[Iterable[Any]], name: str) -> list[ShardedLoader]:
        feeds = []
        for index, loader in enumerate(loaders):
            label = name if len(loaders) == 1 else f"{name} {index}"
            again = "'" * self._trainer._prediction_round if name == "prediction" else ""
            feed = shard_loader(loader, label, self.comm, Seeds(self._seed, f"{name}/{index}{again}"))
            feeds.append(self.stack.enter_context(closing(feed)))
            feed.limit_to(getattr(self.settings, LIMITS[name]))
        self._trainer._feeds[name] = feeds
        self.stack.callback(self._trainer._feeds.pop, name, None)
        return feeds

    def build_run(self) -> Run:
        """Call `configure_model`, and hand the module to an engine."""
        module, strategy = self.module, self._trainer.strategy
        self.reseed("configure_model")
        with strategy.construction(module, self.comm, self.settings):
            strategy.configure_model(module, self.comm, self.settings)
            with gradient_hooks_kept(module):
                engine = self.stack.enter_context(closing(strategy.build_engine(module, self.comm, self.settings)))
        if self.name != "fit":
            engine.start_evaluating()
        book = MetricLogger(module, self.comm, self._trainer._metrics, self._trainer.metric_names)
        self.stack.enter_context(closing(book.objects)).find()
        run = Run(engine, self.comm, self.settings, self._seed, self._progress, self._hooks, book)
        module._services, self._trainer._engine = run, engine
        self.stack.callback(setattr, module, "_services", None)
        self.stack.callback(run.close)
        if self._speaks and self._trainer.enable_progress_bar:
            screen = self.stack.enter_context(closing(self._trainer._screen or screen_here()))
            self.display = ProgressDisplay(screen, self._progress, self.settings, book.bar_names)
            run.watchers.append(self.display)
        return run

    def start_loggers(self, run: Run, folder: RunFolder | None, **extras: object) -> None:
        if self._speaks and folder is not None and self._trainer._keeps_logs:
            watcher = self.loggers = LoggerObserver(self._trainer._loggers_in_use, self._progress)
            watcher.start(folder.for_loggers(), {"call": self.name, **self._description(), **extras})
            self.stack.push(lambda _, error, __: watcher.finish(error))
            run.watchers.append(watcher)

    def _description(self) -> dict[str, Any]:
        strategy = self._trainer.strategy
        return {
            "strategy": strategy.name,
            "world_size": self.comm.topology.world_size,
            "sync_batchnorm": strategy.sync_batchnorm,
            "find_unused_parameters": not strategy.is_strict(self.module),
            **dataclasses.asdict(self.settings),
        }
