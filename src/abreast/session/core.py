"""The state of a run, and the calls that any loop over it is made of."""

import dataclasses
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast._compat.optimizers import mark_as_stepped
from abreast.checkpoint.folder import Folder, Location
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.writer import Writer
from abreast.config import LIMITS, Settings
from abreast.data.batch import GlobalBatch
from abreast.data.loaders import batch_size_of, shard_loader
from abreast.data.sharded_loader import ShardedLoader
from abreast.distributed.communicator import Communicator
from abreast.distributed.store import job_store
from abreast.engine.base import Engine
from abreast.engine.spec import ModelSpec, mark_trained, specified
from abreast.errors import inexact, inform
from abreast.launch import local_job
from abreast.loggers.base import Span
from abreast.metrics.logger import MetricLogger
from abreast.parallel.optimizers.agreement import require_same_optimization
from abreast.session.across_batch.passes import AcrossBatch, call_across_batch
from abreast.session.checkpointing.loop_state import LoopState
from abreast.session.checkpointing.manager import CheckpointManager, save_now
from abreast.session.checkpointing.policy import CheckpointPolicy
from abreast.session.checkpointing.restore import seed_to_resume, update_size_to_resume
from abreast.session.checkpointing.snapshot import TrainState
from abreast.session.digest import digest_of
from abreast.session.evaluation import Evaluator
from abreast.session.exact import exact_process, resume_exactly
from abreast.session.models import build_engine
from abreast.session.non_finite import NonFiniteGuard
from abreast.session.output.plan import describe_plan
from abreast.session.run_config import RunConfig
from abreast.session.run_finder import RunFinder
from abreast.session.run_output import RunOutput
from abreast.session.runtime import before_unwinding, enter_runtime, watched
from abreast.session.signals import leave_on_signal, signals_noted
from abreast.session.state import LoopPosition, RunState, Stage
from abreast.session.stepper import Stepper
from abreast.session.steps import TrainingRunner
from abreast.session.training_data import TrainingData
from abreast.session.training_metrics import TrainingMetrics
from abreast.utils.heartbeat import heartbeat
from abreast.utils.modes import evaluating
from abreast.utils.optimizers import Optimization
from abreast.utils.randomness import Seeds

# After an error, how long a checkpoint that is being written may wait for the other ranks' parts.
_WRITE_GRACE_SECONDS = 1.0


class SessionCore:
    """The half of `Session` that the Trainer is written against. The methods come in the order of a run.

    All ranks call them together. Each attribute that is only declared here exists from the call named beside it on.

    Args:
        config: The checked arguments.
        state: The counters, which may come from an earlier Session.
        call: "fit", "validate", "test" or "predict", for loggers and hooks.
        policies: When to save checkpoints.
        details: More settings that the ranks must agree on.

    Examples:
        >>> class Inspect(abreast.callbacks.Callback):
        ...     def on_train_start(self, trainer, module):
        ...         session = trainer.require_session()
        ...         print(session.call, session.comm.topology.world_size, session.engine.module is module)
        >>> trainer = abreast.Trainer(devices=1, max_steps=1, callbacks=[Inspect()], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        fit 1 True
    """

    comm: Communicator  # open
    output: RunOutput  # open
    run_finder: RunFinder  # open
    data: TrainingData  # open_training_data
    engine: Engine  # use_model
    metric_logger: MetricLogger  # use_model
    training_metrics: TrainingMetrics  # use_model
    checkpoints: CheckpointManager  # start_training
    stepper: Stepper  # start_training

    def __init__(
        self,
        config: RunConfig,
        state: RunState,
        call: str,
        policies: Sequence[CheckpointPolicy] = (),
        details: dict[str, Any] | None = None,
    ) -> None:
        self.config, self.state, self.call = config, state, call
        self.settings = config.settings
        self.position = LoopPosition()
        self.optimization = Optimization()
        # By purpose: "training", "validation", "test" or "prediction".
        self.loaders: dict[str, list[ShardedLoader]] = {}
        # What is put here is closed with the Session.
        self.exit_stack = ExitStack()
        self.is_open = self.has_model = False
        self.train_state: TrainState | None = None
        self._policies, self._details = policies, details or {}
        self._model_in_use: nn.Module | None = None
        self._engine_stack = ExitStack()
        self._resumed: Checkpoint | None = None
        self._has_shown_plan = False

    def open(self) -> None:
        """Start or join the ranks, start the watchdog, and agree on the seed."""
        config, stack = self.config, self.exit_stack
        self.comm, self._opened_at, own_seed = config.connect(), time.monotonic(), torch.initial_seed()
        # A rank that repeats what rank 0 did before it started the others shows and writes nothing.
        self.is_silent = local_job.is_replaying_script()
        monitors = [policy.monitor for policy in self._policies if policy.monitor][:1]
        self._policies = [] if self.is_silent else self._policies
        with stack:
            stack.callback(self._release)
            enter_runtime(stack, config, self.comm, self.state, self._describe("the call"), lambda: self._model_in_use)
            self.use_seed(self.comm.broadcast_object(own_seed) if self.state.seed is None else self.state.seed)
            if self.settings.exact:
                stack.enter_context(exact_process(self.comm, self.settings))
            stack.enter_context(config.strategy.session(self.comm, self.settings))
            self.exit_stack = stack = stack.pop_all()
        self.is_open = True
        self.output = RunOutput(config, self.state, stack, speaks=self.comm.topology.rank == 0 and not self.is_silent)
        writes = not self.is_silent and bool(self._policies or config.loggers)
        self.run_finder = RunFinder(
            config.root, self.state, self.comm, stack, writes=writes, is_monitored=lambda n: n in (monitors or [n])
        )

    def close(self, error: BaseException | None = None, trace: TracebackType | None = None) -> None:
        """Undo `open` and all that followed. No collectives: with an `error`, the other ranks are released."""
        if error is not None:
            self.exit_stack.callback(before_unwinding, error, trace)
        self.exit_stack.__exit__(None if error is None else type(error), error, trace)

    def handle_signals(self, *, saves: bool = False) -> None:
        """From now on SIGTERM and Ctrl-C stop training at a step boundary. `saves` says that the loop itself saves."""
        self.exit_stack.enter_context(signals_noted(self.state, self.comm, saves=saves or bool(self._policies)))

    def choose_checkpoint(self, path: Location | None) -> Checkpoint | None:
        """Find what `start_training` is to resume, and take its seed. A restarted job ignores `path`."""
        self._resumed = self.run_finder.find_restarted() or (None if path is None else self.run_finder.find(path))
        if self._resumed is not None:
            self.use_seed(seed_to_resume(self._resumed, self.config.settings.seed))
            resume_exactly(self._resumed, self.settings, self.comm.device)
        return self._resumed

    def open_checkpoint(self, path: Location) -> Checkpoint:
        """To evaluate. Unless a seed was given, its run's is taken, so that data is split as it was for training."""
        checkpoint = self.run_finder.open(path)
        if self.config.settings.seed is None and "settings" in checkpoint.manifest:
            self.use_seed(checkpoint.manifest["settings"]["seed"])
        return checkpoint

    def use_seed(self, seed: int) -> None:
        """Before any loader is opened, and with the same value on every rank."""
        self.state.seed, self.settings = seed, dataclasses.replace(self.settings, seed=seed)

    def seeds(self, scope: str) -> Seeds:
        assert self.state.seed is not None
        return Seeds(self.state.seed, scope)

    def reseed(self, purpose: str) -> None:
        """Give every rank the same random state."""
        self.seeds("call").apply(purpose, device=self.comm.device)

    def open_loaders(self, loaders: Sequence[Iterable[Any]], purpose: str, *, draw: int = 0) -> list[ShardedLoader]:
        """Share them out among the ranks. Another `draw` gives other noise."""
        self.loaders[purpose] = []
        for index, loader in enumerate(loaders):
            name = purpose if len(loaders) == 1 else f"{purpose} {index}"
            seeds = self.seeds(f"{purpose}/{index}" + "'" * draw)
            sharded = shard_loader(loader, name, self.comm, seeds, exact=self.settings.exact)
            self.loaders[purpose].append(self.exit_stack.enter_context(closing(sharded)))
            sharded.limit_to(getattr(self.settings, LIMITS[purpose]))
        return self.loaders[purpose]

    def update_size_for(self, batch_size: int | None) -> int:
        """K: how many of the loader's batches make an update. A run that is resumed or restarted keeps its own."""
        size = self.settings.micro_batches_per_update(batch_size, self.comm.topology.data_size)
        if self._resumed is not None:
            return update_size_to_resume(self._resumed, self.settings, batch_size, size)
        return self.run_finder.first_update_size or size

    def open_training_data(self, loader: Iterable[Any]) -> TrainingData:
        size = self.update_size_for(batch_size := batch_size_of(loader))
        (sharded,) = self.open_loaders([loader], "training")
        self.data = TrainingData(sharded, batch_size, size, self.state, self.position)
        return self.data

    def use_model(self, module: nn.Module, spec: ModelSpec) -> None:
        """Build the model's layers, and hand it to the strategy."""
        self._model_in_use = module
        self.use_engine(build_engine(self.config.strategy, self.comm, self.settings, module, spec))

    def use_engine(self, engine: Engine) -> None:
        stack = self.exit_stack.enter_context(self._engine_stack)
        self.engine, self.has_model, self._model_in_use = stack.enter_context(closing(engine)), True, engine.module
        if self.settings.exact and not engine.is_exact:
            raise inexact(type(engine).__name__, "it sums in an order of its own", "Use 'ddp' or 'fsdp'")
        logger = self.metric_logger = MetricLogger(
            engine.module, self.comm, self.state.metrics, self.state.metric_names, exact=self.settings.exact
        )
        stack.enter_context(closing(logger.objects)).find()
        buffer = logger.new_buffer()
        guard = NonFiniteGuard(self.comm, buffer, self.output.observers, self.settings.max_non_finite_steps)
        self.training_metrics = TrainingMetrics(logger, buffer, guard, self.position)
        self.output.start_display(self.settings, logger.bar_names)

    def drop_engine(self) -> None:
        """Before training, to lay the model out again."""
        self.has_model = False
        self._engine_stack.close()

    def build_optimizers(self, spec: ModelSpec) -> Optimization:
        """Call `spec.configure_optimizers`, now that the parameters are where they will stay."""
        module, data = self.engine.module, self.data
        spec = dataclasses.replace(spec, total_steps=self.settings.total_steps(data.steps_per_epoch))
        with specified(module, spec), self.engine.optimizer_construction():
            return self.config.strategy.optimization_for(module, data.batch_size, data.update_size)

    def use_optimizers(self, optimization: Optimization) -> None:
        self.optimization = optimization
        require_same_optimization(optimization, self.engine.state.names(), self.comm)
        self.engine.start_training(optimization, self.data.update_size)
        self.position.values_seen = [0] * len(optimization.schedules)
        for optimizer in optimization.optimizers:
            # A schedule also advances past a dropped first update, which torch would take for a mistake.
            mark_as_stepped(optimizer)

    def start_training(self, loop: LoopState) -> None:
        """Open the run's folder, restore the chosen checkpoint, and start the loggers."""
        engine, comm, state, metrics = self.engine, self.comm, self.state, self.training_metrics
        parts = self.position, self.data, metrics, self.optimization, self.config.strategy.name
        training = TrainState(engine, comm, self.settings, state, *parts)
        continues = self.run_finder.continued is not None
        folder = self.run_finder.folder_for_training(self.data.update_size, saves=bool(self._policies))
        self._writer = self._new_writer(comm, self.exit_stack)
        self.checkpoints = CheckpointManager(training, loop, self._writer, folder, self._policies)
        seeds, optimizers = self.data.loader.seeds, self.optimization.optimizers
        runner = TrainingRunner(engine, self.metric_logger, seeds, state, optimizers)
        across_batch = AcrossBatch(engine, comm, self.settings, runner, self.metric_logger)
        stepper = Stepper(engine, comm, state, runner, metrics, self.checkpoints, self.output.observers, across_batch)
        self.stepper = self.exit_stack.enter_context(closing(stepper))
        if (resumed := self._resumed) is not None:
            self.checkpoints.resume(resumed, in_the_same_folder=continues)
            inform(f"abreast: resuming at step {state.global_step} (epoch {state.epoch}) from {resumed.folder}")
        restart = {"resumed_at_step": state.global_step} if continues else {}
        self.output.start_loggers(folder, self._describe("call") | training.layout | restart)
        self.train_state = training
        mark_trained(engine.module)

    def start_evaluation_loggers(self) -> None:
        if self.config.loggers and not self.is_silent:
            self.output.start_loggers(self.run_finder.folder_for_evaluation(), self._describe("call"))

    def rest_of_epoch(self, limits: Settings) -> Generator[GlobalBatch, None, None]:
        """The current epoch's remaining global batches. `limits` says how long the run is, for the display."""

        def started(steps: int | None) -> None:
            if not self._has_shown_plan:
                self._has_shown_plan, data = True, self.data
                inform(
                    describe_plan(
                        self.config.strategy, self.comm.topology, limits, data.batch_size, data.update_size, steps
                    )
                )
            for observer in self.output.observers:
                observer.pass_started("train", steps)

        with closing(self.data.rest_of_epoch(started)) as batches:
            yield from self.stepper.timing.loading(batches)

    def across_batch(self, *rows: Tensor) -> Any:
        """In a training step: the rows of all micro-batches of the global batch, in order, with their gradients.

        The step runs up to this call once more for each micro-batch. In evaluation it returns the rows as they are.

        Args:
            *rows: Tensors that are each joined along their first dimension.

        Returns:
            One tensor for one, and a tuple for several.
        """
        is_training = self.is_open and self.train_state is not None
        return call_across_batch(self.stepper.across_batch.join if is_training else None, rows)

    def call_on_all_ranks(self, name: str, function: Callable[..., None], *args: Any) -> None:
        """Run the user's code between steps, from the same random state on every rank."""
        self.seeds("hooks").apply(name, self.state.epoch, self.state.global_step, device=self.engine.device)
        self.metric_logger.weight = None
        heartbeat.beats += 1
        with self.engine.hook_context():
            function(*args)
        heartbeat.beats += 1
        self.engine.rejoin()

    def reduce_step_metrics(self) -> dict[str, float] | None:
        """What training has logged since the last call. None if no step was taken since."""
        if self.position.reported_at == self.state.global_step:
            return None
        self.position.reported_at = self.state.global_step
        metrics = self.training_metrics.reduce_steps()
        self.stepper.timing.share_now_and_then()
        return metrics

    def report(self, span: Span, metrics: dict[str, float]) -> None:
        """Make global values the latest, and pass them to the display and the loggers. No collective."""
        self.metric_logger.note(metrics)
        self.output.report(span, metrics)

    @contextmanager
    def evaluating(self, stage: Stage) -> Iterator[Evaluator]:
        """Eval mode and no gradients, for passes over loaders."""
        self.state.stage = stage
        modes_kept = nullcontext() if self.train_state is None else self.train_state.modes_kept()
        with modes_kept, evaluating(self.engine.module), torch.no_grad():
            yield Evaluator(self.engine, self.comm, self.metric_logger, self.output.observers)

    def leave_on_signal(self) -> NoReturn:
        """Exit as a preempted job does, once the ranks have agreed on a signal and saved."""
        newest = self.checkpoints.newest
        leave_on_signal(self.state, self.comm, newest.path if newest else None, self.config.how_to_resume)

    def show_summary(self) -> None:
        """A collective."""
        dropped, state = self.training_metrics.guard.dropped, self.state
        self.output.show_table(
            f"Trained for {state.global_step} steps{f', {dropped} of them dropped' if dropped else ''} in "
            f"{time.monotonic() - self._opened_at:.1f} s.{f' The run is in {state.folder}.' if state.folder else ''}",
            {"value": state.metrics},
        )
        if self.settings.exact:
            state.digest = digest_of(self.engine.state, self.comm)
            inform(f"abreast: the weights' digest is {state.digest}")

    def save_to(self, path: Location, loop: LoopState) -> None:
        """Write a checkpoint into the folder `path`, and wait until it is durable. Works after `close` too."""
        if local_job.is_replaying_script():
            return
        with ExitStack() as stack:
            comm = self.comm if self.is_open else self.config.connect()
            if not self.is_open:
                description = self._describe("the call") | {"the call": "save_checkpoint"}
                enter_runtime(stack, self.config, comm, self.state, description, lambda: self.engine.module)
            if is_training := self.is_open and self.train_state is not None:
                self.checkpoints.wait()
            writer = self._writer if is_training else self._new_writer(comm, stack)
            save_now(Folder.at(path), writer, self.engine, comm, self.train_state, loop)

    def gather_weights(self) -> dict[str, Any]:
        """On rank 0 the model's full `state_dict` on the CPU, and `{}` elsewhere. Works after `close` too."""
        with nullcontext() if self.is_open else watched(self.comm, self.settings.hang_timeout, self.state):
            return self.engine.full_state_dict()

    def _describe(self, key_of_call: str) -> dict[str, Any]:
        return {key_of_call: self.call, **self.config.describe(self.settings), **self._details}

    def _release(self) -> None:
        """What is left can be saved, and refers to neither the loop nor itself, so `del` frees the model at once."""
        self.is_open, self._model_in_use, self._resumed, self._policies = False, None, None, []
        self.loaders.clear()
        for name in "checkpoints", "stepper", "run_finder", "output", "_writer":
            vars(self).pop(name, None)

    @staticmethod
    def _new_writer(comm: Communicator, stack: ExitStack) -> Writer:
        writer = Writer(comm, job_store() if comm.topology.world_size > 1 else None)
        stack.callback(writer.close, _WRITE_GRACE_SECONDS)
        return writer
