"""What a Trainer tells of itself."""

from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from abreast.checkpoint.folder import Folder
from abreast.config import Job, Settings
from abreast.engine.base import Engine
from abreast.loggers import Logger
from abreast.session.state import RunState
from abreast.strategies import Strategy
from abreast.trainer.callback import Callback
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module


class Attributes:
    strategy: Strategy
    callbacks: list[Callback]
    loggers: list[Logger]
    model: Module | None = None

    _settings: Settings
    _progress: RunState
    _job: Job
    _root: Folder
    _optimizers: list[Optimizer]
    _metrics: dict[str, float]
    _shows_results = True
    # Joins the seed of prediction's noise.
    _prediction_round = 0
    _how_to_resume = "resume with ckpt_path='last'"
    _engine: Engine | None = None
    _run_folder: Folder | None = None

    @property
    def global_step(self) -> int:
        """The updates so far, dropped ones included."""
        return self._progress.global_step

    @property
    def callback_metrics(self) -> dict[str, float]:
        """The latest global value of every logged name, the same on every rank."""
        return self._metrics

    @property
    def sanity_checking(self) -> bool:
        return self._progress.sanity_checking

    @property
    def current_epoch(self) -> int:
        return self._progress.epoch

    @property
    def max_epochs(self) -> int | None:
        return self._settings.max_epochs

    @property
    def max_steps(self) -> int | None:
        return self._settings.max_steps

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """Those of the current or the latest fit."""
        return tuple(self._optimizers)

    @property
    def should_stop(self) -> bool:
        """Set it on any rank, and all stop at the next step boundary."""
        return self._progress.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._progress.should_stop = bool(value)

    @property
    def global_rank(self) -> int:
        return self._job.rank

    @property
    def local_rank(self) -> int:
        return self._job.local_rank

    @property
    def world_size(self) -> int:
        return self._job.world_size

    @property
    def data_rank(self) -> int:
        """This rank's place among those that get different batches. Split data by this, if you split it yourself."""
        return self.strategy.topology(self._job).data_rank

    @property
    def data_world_size(self) -> int:
        return self.strategy.topology(self._job).data_size

    @property
    def num_nodes(self) -> int:
        return self._job.num_nodes

    @property
    def is_global_zero(self) -> bool:
        return self._job.rank == 0

    @property
    def model_wrapped(self) -> nn.Module | None:
        """The outermost object that runs the model: `model` itself unless the engine wraps it."""
        return self.model if self._engine is None else self._engine.wrapped

    @property
    def is_model_parallel(self) -> bool:
        """Whether the model came already spread over devices, and so is left where it is."""
        return self._engine is not None and self._engine.is_model_parallel

    @property
    def default_root_dir(self) -> Path | str:
        return self._root.local or str(self._root)

    @property
    def log_dir(self) -> Path | str | None:
        """The latest run's folder: a path, or a URL."""
        return None if self._run_folder is None else self._run_folder.local or str(self._run_folder)

    @property
    def _keeps_logs(self) -> bool:
        return bool(self.loggers)

    @property
    def _loggers_in_use(self) -> list[Logger]:
        return self.loggers

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return next((callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)), None)
