"""A Session as a `with` block: its lifetime, its attributes, and the calls that any script may use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from abreast.errors import ConfigurationError
from abreast.session import collectives
from abreast.session.core import SessionCore
from abreast.session.models import Models
from abreast.session.own_evaluation import OwnEvaluation
from abreast.session.own_guards import refuse_saving_shards
from abreast.session.own_loop import OwnLoop
from abreast.session.own_setup import OwnSetup
from abreast.session.tracked import Tracked
from abreast.utils.patching import Patches
from abreast.utils.spans import span

T = TypeVar("T")
S = TypeVar("S", bound="SessionBlock")


@span("entry")
class SessionBlock(SessionCore):
    """The part of `Session` that does not train."""

    # In a step function: the place of its micro-batch in the epoch, as one process would count it.
    batch_index = 0
    _loop: tuple[OwnLoop, OwnSetup] | None = None
    _has_been_entered = False

    def __enter__(self: S) -> S:
        if self._has_been_entered:
            raise ConfigurationError("A Session is one run, and this one has been entered before. Make a new one.")
        self.config.locate()
        if self.config.remote_launcher() is not None:
            raise ConfigurationError(
                "Other ranks cannot run this `with` block, since it is not in a script or the launcher starts them "
                "for one function. Put the loop in a function of the Session: Session(...).launch(function)."
            )
        self._has_been_entered = True
        self.open()
        self._models, self._tracked = Models(self.config.strategy, self.comm), Tracked()
        self._evaluation = self.exit_stack.enter_context(closing(OwnEvaluation(self)))
        self._guards = self.exit_stack.enter_context(closing(Patches()))
        refuse_saving_shards(self._guards)
        loop = OwnLoop(self, self._tracked)
        self._loop = loop, OwnSetup(self, loop, self._models, self._tracked)
        # A model that is built next gets the weights that a Module's `configure_model` would.
        self.reseed("configure_model")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        loop, setup = self._parts("close")
        try:
            if error is None:
                loop.finish()
        except BaseException as late:
            error, trace = late, late.__traceback__
            raise
        finally:
            loop.close()
            # These would make reference cycles, which keep the model in memory.
            del self._loop, self._evaluation
            setup.batches = None
            self.close(error, trace)

    @property
    def step(self) -> int:
        """The updates so far, dropped ones included."""
        return self.state.global_step

    @property
    def epoch(self) -> int:
        """The epochs that are complete, which is the number of the current one."""
        return self.state.epoch

    @property
    def seed(self) -> int | None:
        """The seed in use, from the start of the `with` block on."""
        return self.state.seed

    @property
    def digest(self) -> str | None:
        """A hash of the weights that an exact run has ended with, the same on any layout. Otherwise None."""
        return self.state.digest

    @property
    def metrics(self) -> dict[str, float]:
        """The latest reported value of every name, the same on every rank."""
        return self.state.metrics

    @property
    def should_stop(self) -> bool:
        """Set it on any rank, and the loop ends on all at the same step."""
        return self.state.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.state.should_stop = bool(value)
        self.state.is_stopping = self.state.is_stopping and bool(value)

    @property
    def global_rank(self) -> int:
        return self.config.job.rank

    @property
    def local_rank(self) -> int:
        return self.config.job.local_rank

    @property
    def world_size(self) -> int:
        return self.config.job.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.config.job.rank == 0

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different batches. Split data by this, if you split it yourself."""
        return self.config.strategy.topology(self.config.job).data_rank

    @property
    def data_world_size(self) -> int:
        return self.config.strategy.topology(self.config.job).data_size

    @property
    def device(self) -> torch.device:
        """Where this rank's batches arrive."""
        if not self.has_model:
            self._parts("device")
        return self.engine.device if self.has_model else self.comm.device

    @property
    def log_dir(self) -> Path | str | None:
        """The run's folder, a path or a URL, once the run has begun."""
        return None if self.state.folder is None else self.state.folder.local or str(self.state.folder)

    def log(
        self,
        name: str,
        value: Any,
        *,
        reduce_fx: Literal["mean", "sum", "min", "max"] = "mean",
        weight: float | None = None,
        prog_bar: bool = False,
    ) -> None:
        """Record a value, in the loop or in a step function. It is reported every `log_every_n_steps`, over all ranks.

        Args:
            name: Values are joined by name, so ranks may log different names.
            value: A number, a tensor of one element, or a torchmetrics object that is tracked. None is left out.
            reduce_fx: How values combine. In the loop, which all ranks run, a sum counts only rank 0's.
            weight: For a mean. By default the micro-batch's weight in a step function, and 1 in the loop.
            prog_bar: Show it beside the progress bar.
        """
        loop, _ = self._parts("log")
        self._require_model("log")
        if value is not None and (reduce_fx != "sum" or loop.current_call is not None or self.is_global_zero):
            self.metric_logger.log(name, value, (reduce_fx, None, None, prog_bar), weight)

    def log_text(self, name: str, text: str) -> None:
        """Send rank 0's text to the loggers, once the run has begun.

        Args:
            name: What it is filed under.
            text: The text.
        """
        self._require_started("log_text")
        self.output.log_text(name, text)

    def log_image(self, name: str, image: Any) -> None:
        """Send rank 0's image to the loggers, once the run has begun.

        Args:
            name: What it is filed under.
            image: A tensor or an array with 1, 3 or 4 channels or none, of bytes or of values from 0 to 1.
        """
        self._require_started("log_image")
        self.output.log_image(name, image)

    def all_gather(self, rows: Tensor) -> Tensor:
        """In a step function: the rows of all micro-batches that run side by side. Gradients flow back to their ranks.

        Args:
            rows: Joined along the first dimension, in rank order.
        """
        self._require_model("all_gather")
        return self.engine.all_gather(torch.atleast_1d(rows))

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        with self._calling("barrier"):
            pass

    def broadcast(self, value: T, src: int = 0) -> T:
        """One rank's value, on all ranks.

        Args:
            value: Anything that can be pickled.
            src: The rank whose value it is.
        """
        with self._calling("broadcast"):
            return collectives.broadcast(self.comm, value, src, self.world_size)

    @contextmanager
    def one_rank_first(self, *, on_each_node: bool = False) -> Iterator[None]:
        """Rank 0 runs the block, however long it takes, and then the others do. For downloads and caches.

        Args:
            on_each_node: One rank of each node goes first, for files on a disk that the nodes do not share.
        """
        with self._calling("one_rank_first"):
            is_first = (self.local_rank if on_each_node else self.global_rank) == 0
        with collectives.in_two_turns(self.comm, goes_first=is_first):
            yield

    def _parts(self, name: str) -> tuple[OwnLoop, OwnSetup]:
        if self._loop is None:
            raise ConfigurationError(f"{name} works only in the Session's block: `with abreast.Session(...) as run:`.")
        return self._loop

    def _open_setup(self, name: str) -> OwnSetup:
        _, setup = self._parts(name)
        setup.require_open(name)
        return setup

    def _calling(self, name: str, *, needs_model: bool = False) -> AbstractContextManager[None]:
        loop, _ = self._parts(name)
        if needs_model:
            self._require_model(name)
        return loop.call(name)

    def _require_model(self, name: str) -> None:
        if not self.has_model:
            raise ConfigurationError(f"{name} needs setup_model to have been called before it.")

    def _require_started(self, name: str) -> None:
        if not self._parts(name)[0].has_started:
            raise ConfigurationError(f"{name} needs the run's folder, which it has from its first batch or resume on.")

    def _indexed(
        self, function: Callable[[Any], T], context: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Callable[[Any, int], T]:
        if not callable(function):
            raise ConfigurationError(
                f"A function of one micro-batch is needed here, not a {type(function).__name__}: a rank may have "
                "several micro-batches, or none. Write `lambda micro: loss_of(micro)`."
            )

        def call(batch: Any, index: int) -> T:
            self.batch_index = index
            with context():
                return function(batch)

        return call
