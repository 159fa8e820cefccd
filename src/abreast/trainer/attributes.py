"""The Trainer's public attributes."""

from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from abreast.errors import ConfigurationError
from abreast.loggers import Logger
from abreast.session import SessionCore
from abreast.session.run_config import RunConfig
from abreast.session.state import RunState
from abreast.strategies import Strategy
from abreast.trainer.callback import Callback
from abreast.trainer.lifetime import PastCalls
from abreast.trainer.link import TrainerLink
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module


class Attributes:
    """The Trainer's attributes. Most are views of `run_config` and `run_state`."""

    run_config: RunConfig
    run_state: RunState
    callbacks: list[Callback]
    model: Module | None = None
    # The Session of the call that is running.
    current_session: SessionCore | None = None
    past_calls: PastCalls
    trainer_link: TrainerLink | None = None
    _optimizers: list[Optimizer]

    def require_session(self) -> SessionCore:
        """Return the running call's Session, which gives a hook the engine, the communicator and the loaders.

        Raises:
            ConfigurationError: If no Trainer call is running.
        """
        if self.current_session is None:
            raise ConfigurationError("This works only during a Trainer call, in its steps and hooks.")
        return self.current_session

    @property
    def strategy(self) -> Strategy:
        """The strategy object, also where a name was given."""
        return self.run_config.strategy

    @strategy.setter
    def strategy(self, value: Strategy) -> None:
        self.run_config.strategy = value

    @property
    def loggers(self) -> list[Logger]:
        """The loggers of the next call."""
        return self.run_config.loggers

    @loggers.setter
    def loggers(self, value: list[Logger]) -> None:
        self.run_config.loggers = value

    @property
    def enable_progress_bar(self) -> bool:
        """Whether the next call shows its progress."""
        return self.run_config.shows_progress

    @enable_progress_bar.setter
    def enable_progress_bar(self, value: bool) -> None:
        self.run_config.shows_progress = value

    @property
    def seed(self) -> int | None:
        """The seed in use, once the ranks are connected."""
        return self.run_state.seed

    @seed.setter
    def seed(self, value: int | None) -> None:
        self.run_state.seed = value

    @property
    def digest(self) -> str | None:
        """A hash of the weights that an exact run has ended with, the same on any layout. Otherwise None."""
        return self.run_state.digest

    @property
    def metric_names(self) -> set[str]:
        """Every name that has been logged, with those that have no value until the epoch ends."""
        return self.run_state.metric_names

    @property
    def global_step(self) -> int:
        """The updates so far, dropped ones included."""
        return self.run_state.global_step

    @property
    def callback_metrics(self) -> dict[str, float]:
        """The latest global value of every logged name, the same on every rank."""
        return self.run_state.metrics

    @property
    def sanity_checking(self) -> bool:
        """Whether the validation that `num_sanity_val_steps` asks for is running."""
        return self.run_state.sanity_checking

    @property
    def current_epoch(self) -> int:
        """The index of the current epoch, from 0."""
        return self.run_state.epoch

    @property
    def max_epochs(self) -> int | None:
        """The number of epochs after which a fit stops, or None."""
        return self.run_config.settings.max_epochs

    @property
    def max_steps(self) -> int | None:
        """The number of updates after which a fit stops, or None."""
        return self.run_config.settings.max_steps

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The optimizers of the current or the latest fit."""
        return tuple(self._optimizers)

    @property
    def should_stop(self) -> bool:
        """Set it on any rank, and all stop at the next step boundary."""
        return self.run_state.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.run_state.should_stop = bool(value)

    @property
    def global_rank(self) -> int:
        """This process's rank in the job."""
        return self.run_config.job.rank

    @property
    def local_rank(self) -> int:
        """This process's rank on its node."""
        return self.run_config.job.local_rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.run_config.job.world_size

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different batches. Split data by this, if you split it yourself."""
        return self.strategy.topology(self.run_config.job).data_rank

    @property
    def data_world_size(self) -> int:
        """The number of data ranks. It is less than `world_size` where several ranks share a micro-batch."""
        return self.strategy.topology(self.run_config.job).data_size

    @property
    def num_nodes(self) -> int:
        """The number of machines in the job."""
        return self.run_config.job.num_nodes

    @property
    def is_global_zero(self) -> bool:
        """Whether this process is rank 0."""
        return self.run_config.job.rank == 0

    @property
    def model_wrapped(self) -> nn.Module | None:
        """The outermost object that runs the model: `model` itself unless the engine wraps it."""
        return self.model if self.past_calls.latest is None else self.past_calls.latest.engine.wrapped

    @property
    def is_model_parallel(self) -> bool:
        """Whether the model came already spread over devices, and so is left where it is."""
        return self.past_calls.latest is not None and self.past_calls.latest.engine.is_model_parallel

    @property
    def default_root_dir(self) -> Path | str:
        """The folder or URL in whose "runs" each run gets a folder."""
        return self.run_config.root.local or str(self.run_config.root)

    @property
    def log_dir(self) -> Path | str | None:
        """The latest run's folder: a path, or a URL."""
        return None if self.run_state.folder is None else self.run_state.folder.local or str(self.run_state.folder)

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        """The first `ModelCheckpoint` among the callbacks, or None."""
        return next((callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)), None)
