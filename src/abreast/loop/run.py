"""The state that the loops of one Trainer call share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from abreast.core.communicator import Communicator
from abreast.core.engine import Engine
from abreast.core.hooks import Hooks
from abreast.core.keeper import Keeper
from abreast.core.module import Module
from abreast.core.optimizers import Optimization
from abreast.core.progress import Progress
from abreast.core.pulse import pulse
from abreast.core.randomness import Seeds
from abreast.core.settings import Settings
from abreast.core.watcher import Span, Watcher
from abreast.metrics.book import MetricBook
from abreast.metrics.ledger import Ledger


@dataclass
class Run:
    engine: Engine
    comm: Communicator
    settings: Settings
    seed: int
    progress: Progress
    hooks: Hooks
    book: MetricBook
    watchers: list[Watcher] = field(default_factory=list)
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
    def module(self) -> Module:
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
            pulse.beats += 1
            with self.engine.hook_context():
                self.hooks(name, *args)
            pulse.beats += 1
            self.engine.rejoin()

    def report(self, span: Span, metrics: dict[str, float]) -> None:
        self.book.note(metrics)
        for watcher in self.watchers:
            watcher.reported(span, metrics)
        self.call_hooks("on_report", span, metrics)

    def tell(self, event: str, **details: Any) -> None:
        for watcher in self.watchers:
            watcher.happened(event, details)

    @contextmanager
    def logging_to(self, ledger: Ledger | None, *, has_steps: bool = False) -> Iterator[None]:
        before = self.book.ledger, self.book.has_steps
        self.book.ledger, self.book.has_steps = ledger, has_steps
        try:
            yield
        finally:
            self.book.ledger, self.book.has_steps = before
