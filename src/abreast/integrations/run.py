"""One call of a replaced trainer: its Session, and the updates that the library's loop is made of."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from abreast.checkpoint.in_memory import InMemoryCheckpoint
from abreast.data.batch import GlobalBatch
from abreast.data.indexed import IndexedLoader
from abreast.data.loaders import batch_size_of
from abreast.engine.base import Status, StepResult
from abreast.engine.reduce.base import scale_gradients
from abreast.engine.torch_engine import TorchEngine
from abreast.errors import CheckpointError, ConfigurationError, inform, warn
from abreast.integrations.agreement import require_same_hyperparameters
from abreast.integrations.own_values import warning_of_partial_numbers
from abreast.integrations.replacement import Replacement
from abreast.parallel.full_state import unshard_model
from abreast.session import SessionCore, Step
from abreast.session.checkpointing import portable
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.restore import seed_to_resume
from abreast.session.evaluation import Evaluator
from abreast.session.exact import resume_exactly
from abreast.session.output.plan import describe_plan
from abreast.session.run_config import RunConfig
from abreast.session.signals import leave_on_signal
from abreast.session.state import RunState
from abreast.session.training_data import TrainingData
from abreast.utils.heartbeat import heartbeat
from abreast.utils.optimizers import Optimization, parameters_of

# The version of what `Run.state_dict` gives, which the libraries' checkpoints hold.
STATE_VERSION = 1
_STEPS_BETWEEN_DEVICE_READS = 50


class Run:
    """All ranks call its methods together.

    Args:
        replacement: The options in force.
        config: Where the call runs.
        state: Its counters, through which a launcher passes on signals.
        call: Its name, which the ranks must agree on.
        replaced: The class whose loop this is, for the first line.
    """

    def __init__(self, replacement: Replacement, config: RunConfig, state: RunState, call: str, replaced: type) -> None:
        self.replacement, self._replaced = replacement, replaced
        config.how_to_resume = "resume with --ckpt_path last, or replace_trainer(ckpt_path='last')"
        self.session = SessionCore(config, state, call)
        # The loader's batches that this epoch has trained on, over all ranks.
        self.batches_done = 0
        # Whether this fit only looks for a learning rate or a batch size.
        self.is_search = False
        self._passes: StepResult | None = None
        self._accumulation = 1
        self._position: InMemoryCheckpoint | None = None
        self._saved: Mapping[str, Any] = {}
        self._has_shown_plan = False

    @contextmanager
    def opened(self, *, trains: bool) -> Iterator[None]:
        session = self.session
        session.open()
        try:
            if trains:
                session.handle_signals(saves=True)
            yield
        except BaseException as error:
            session.close(error, error.__traceback__)
            raise
        session.close()
        if trains and not self.is_search:
            self.replacement.on_fit_end()

    @property
    def is_alone(self) -> bool:
        return self.session.comm.topology.world_size == 1

    @property
    def evaluator(self) -> Evaluator:
        session = self.session
        return Evaluator(session.engine, session.comm, session.metric_logger, session.output.observers)

    @contextmanager
    def on_all_ranks(self, purpose: str, *place: int) -> Iterator[None]:
        """For the script's code between passes. `engine.rejoin()` must follow, or a message that includes it."""
        session = self.session
        session.seeds("hooks").apply(purpose, session.state.global_step, *place, device=session.engine.device)
        heartbeat.beats += 1
        with session.engine.hook_context():
            yield
        heartbeat.beats += 1

    def continue_from(self, path: str, saved: Mapping[str, Any]) -> None:
        """Take the seed of a `state_dict`. `open_data` and `restore_position` use the rest."""
        session = self.session
        if saved["version"] > STATE_VERSION:
            raise CheckpointError(f"{path} was saved by a newer Abreast. Upgrade this one.")
        self._saved, self._position = saved, InMemoryCheckpoint(path, saved["manifest"], saved["tensors"])
        session.use_seed(seed_to_resume(self._position, self.replacement.options.get("seed")))
        resume_exactly(self._position, session.settings, session.comm.device)

    def update_size_for(self, batch_size: int | None, accumulation: int) -> int:
        """K. A resumed run keeps its own, unless the script's batch size or accumulation has been changed."""
        settings, ranks = self.session.settings, self.session.comm.topology.data_size
        self._accumulation = accumulation
        if settings.global_batch_size or settings.micro_batches_per_step:
            return settings.micro_batches_per_update(batch_size, ranks)
        saved = self._saved.get("manifest", {}).get("settings", {})
        is_same = saved and (saved["batch_size"], self._saved["accumulation"]) == (batch_size, accumulation)
        return int(saved["update_size"]) if is_same else accumulation * ranks

    def open_data(self, loader: Iterable[Any], update_size: int, limit: int | None = None) -> None:
        """Also in place of an earlier loader. `limit` counts the batches that one process would read."""
        session = self.session
        for earlier in session.loaders.get("training", ()):
            earlier.close()
        (sharded,) = session.open_loaders([loader], "training")
        sharded.limit = None if limit is None else limit * (session.comm.topology.data_size if sharded.split else 1)
        session.data = TrainingData(sharded, batch_size_of(loader), update_size, session.state, session.position)
        if session.train_state is not None:
            session.train_state.data = session.data

    def use_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Start training, or go on with other optimizers. The library steps its schedulers itself."""
        session = self.session
        if session.train_state is None:
            require_same_hyperparameters(session.engine.module, optimizers, session.comm)
            session.exit_stack.enter_context(warning_of_partial_numbers())
            session.use_optimizers(Optimization(list(optimizers)))
            session.start_training(LoopState())
        elif list(optimizers) != session.optimization.optimizers:
            # In place, since the step runner and the saved state refer to the list.
            session.optimization.optimizers[:] = optimizers
            session.use_optimizers(session.optimization)

    def restore_position(self) -> bool:
        """False if the data or the batch sizes have changed, so that the saved place in the data does not apply."""
        session, position, saved = self.session, self._position, self._saved
        assert position is not None and session.train_state is not None
        self._position, self._saved, settings = None, {}, position.manifest["settings"]
        session.state.global_step = position.manifest["step"]
        try:
            if (settings["batch_size"], settings["update_size"]) != (session.data.batch_size, session.data.update_size):
                raise CheckpointError("The global batch is not the saved run's.")
            portable.restore_position(position, session.train_state)
        except CheckpointError as error:
            if saved["batches_done"]:
                cause = str(error).partition(" Change it back.")[0].rpartition("cannot be resumed: ")[2].rstrip(".")
                warn(
                    f"{position.folder} is resumed by its count of steps, and rows may be repeated or missed: {cause}."
                )
            return False
        self.batches_done = saved["batches_done"]
        return True

    def skip_to(self, epoch: int, updates: int) -> None:
        """Find the place in the data from counts alone, as for a checkpoint that the library's own loop wrote."""
        data, ranks = self.session.data, self.session.comm.topology.data_size
        self.session.state.epoch, self.batches_done = epoch, updates * data.update_size
        own = self.batches_done // ranks if data.loader.split else self.batches_done
        if epoch or updates:
            place = data.loader.state_dict() | {"updates": updates, "own": own}
            data.loader.load_state_dict(place, epoch, data.update_size)

    def state_dict(self) -> dict[str, Any]:
        """On rank 0, what an exact resume needs beyond the library's own checkpoint. Only plain values and tensors."""
        assert self.session.train_state is not None
        counts = {"version": STATE_VERSION, "batches_done": self.batches_done, "accumulation": self._accumulation}
        return portable.position_of(self.session.train_state) | counts

    def rest_of_epoch(self, *, max_steps: int | None, max_epochs: int | None) -> Generator[GlobalBatch, None, None]:
        """The limits are for the first line."""
        session, data = self.session, self.session.data

        def started(steps: int | None) -> None:
            if not self._has_shown_plan:
                self._has_shown_plan, limits = (
                    True,
                    replace(session.settings, max_steps=max_steps, max_epochs=max_epochs),
                )
                layout = session.config.strategy, session.comm.topology
                plan = describe_plan(*layout, limits, data.batch_size, data.update_size, steps).partition(" ")[2]
                name = f"{self._replaced.__module__.partition('.')[0]}.{self._replaced.__name__}".removeprefix(
                    "__main__."
                )
                inform(f"abreast: replacing the loop of {name} | {plan}")
                if not self.is_search:
                    self.replacement.on_fit_start(self)

        with closing(data.rest_of_epoch(started)) as batches:
            yield from batches

    def end_epoch(self) -> None:
        self.session.training_metrics.guard.catch_up()
        self.session.data.end_epoch()
        self.batches_done = 0

    def count_micro_batches(self, batch: GlobalBatch) -> int:
        """How many the global batch has on all ranks together. It takes a message only where the data may end."""
        comm, data = self.session.comm, self.session.data
        if comm.topology.data_size == 1:
            return len(batch.slots)
        if isinstance(data.loader, IndexedLoader) and not data.loader.split and not data.is_at_end_of_epoch:
            return data.update_size
        return int(comm.reduce_values([len(batch.micro_batches) * comm.topology.reports])[0])

    def forward_backward(self, batch: GlobalBatch, step: Step, *, repeat: int = 0) -> StepResult:
        """Leave the global batch's gradient in `.grad`, in place of the last one."""
        for parameter in parameters_of(*self.session.optimization.optimizers):
            parameter.grad = None
        self._passes = self.session.stepper.forward_backward(batch, step, repeat=repeat, accumulate=False)
        return self._passes

    def clip_now(self, optimizer: Optimizer, max_norm: float) -> float:
        """Gives the norm. It is for code that looks at the clipped gradient: `optimizer_step` clips with less work."""
        engine, parameters = self.session.engine, parameters_of(optimizer)
        assert isinstance(engine, TorchEngine)
        norm = engine.gradients.norm(parameters)
        if norm > max_norm - 1e-6:
            scale_gradients(parameters, max_norm / (norm + 1e-6))
        return norm

    def optimizer_step(self, optimizer: Optimizer, max_norm: float | None) -> Status:
        """Clip and step, unless the gradient is not finite. It stays in `.grad`, where the libraries' hooks read it."""
        session, passes = self.session, self._passes
        if passes is None:
            raise ConfigurationError("Under automatic optimization, only the Trainer steps the optimizer.")
        if passes.loss is None:
            return Status.EMPTY
        gradients = [(parameter, parameter.grad) for parameter in parameters_of(optimizer)]
        result = session.stepper.optimizer_step([optimizer], passes.loss, max_norm)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        result.local_losses = passes.local_losses
        session.training_metrics.guard.record(result, session.state.global_step, session.state.epoch, 0)
        return result.status

    def count_update(self) -> None:
        session, passes, self._passes = self.session, self._passes, None
        session.stepper.count_step(None if passes is None else passes.loss)
        if session.state.global_step % _STEPS_BETWEEN_DEVICE_READS == 0:
            session.training_metrics.guard.catch_up()

    def notify(self) -> None:
        if not self.is_search:
            self.replacement.on_update_end(self)

    def is_signalled(self, *, ask: bool = False) -> bool:
        """Signals travel with the gradients. `ask` sends a message for those that have come since."""
        if ask or (self.is_alone and self.session.state.signals):
            self.session.stepper.sync_signals()
        return self.session.state.agreed_signal is not None

    def leave(self, saved: str) -> NoReturn:
        session = self.session
        leave_on_signal(session.state, session.comm, saved, session.config.how_to_resume)

    def release_model(self, module: nn.Module, *, to_host: bool) -> None:
        """End the engine, and leave every rank a plain, whole model, since that is what the script goes on with."""
        session = self.session
        if not session.has_model:
            return
        session.engine.settle()
        if session.train_state is not None:
            session.show_summary()
        session.drop_engine()
        if not self.is_alone:
            unshard_model(module, session.comm, to_host=to_host)
