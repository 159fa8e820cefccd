"""The state that the loops of one Trainer call share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.loggers.base import Span
from abreast.metrics.buffer import MetricBuffer
from abreast.metrics.logger import MetricLogger
from abreast.session.keeper import Keeper
from abreast.session.output.observer import Observer
from abreast.session.state import RunState
from abreast.trainer.hooks import Hooks
from abreast.utils.heartbeat import heartbeat
from abreast.utils.optimizers import Optimization
from abreast.utils.randomness import Seeds


@dataclass
class Run:
    engine: Engine
    comm: Communicator
    settings: Settings
    seed: int
    progress: RunState
    hooks: Hooks
    book: MetricLogger
    watchers: list[Observer] = field(default_factory=list)
    optimization: Optimization = field(default_factory=Optimization)
    keeper: Keeper = field(default_factory=Keeper)
    steps_per_epoch: int | None = None
    # While a stage of evaluation runs: each layer's mode before it.
    training_modes: dict[str, bool] | None = None

    def __post_init__(self) -> None:
        self.log = self.book.log

    def close(self) -> None:
        """A fit outlasts its call, to be saved afterwards. It must not then refer to the Trainer, or to itself."""
        self.hooks, self.keeper, self.watchers = Hooks({}), Keeper(), []

    @property
    def module(self) -> Any:
        return self.engine.module

    @property
    def in_step(self) -> bool:
        return self.book.objects.in_step

    def call_hooks(self, name: str, *args: Any) -> None:
        """Call a hook that all ranks run, with the same random state on each."""
        if self.hooks.has(name):
            Seeds(self.seed, "hooks").apply(
                name, self.progress.epoch, self.progress.global_step, device=self.engine.device
            )
            self.book.weight = 1.0
            heartbeat.beats += 1
            with self.engine.hook_context():
                self.hooks(name, *args)
            heartbeat.beats += 1
            self.engine.rejoin()

    def report(self, span: Span, metrics: dict[str, float]) -> None:
        self.book.note(metrics)
        for watcher in self.watchers:
            watcher.reported(span, metrics)
        self.call_hooks("on_report", span, metrics)

    def tell(self, event: str, **details: Any) -> None:
        for watcher in self.watchers:
            watcher.on_event(event, details)

    @contextmanager
    def logging_to(self, buffer: MetricBuffer | None, *, has_steps: bool = False) -> Iterator[None]:
        before = self.book.buffer, self.book.has_steps
        self.book.buffer, self.book.has_steps = buffer, has_steps
        try:
            yield
        finally:
            self.book.buffer, self.book.has_steps = before
