"""The Lightning strategy of a replaced Trainer. It opens a Session for each call, and is Lightning's way to it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer

from abreast._compat.lightning import FinderInternals, PackageInternals, Trainer, TrainerInternals
from abreast.checkpoint.in_memory import InMemoryCheckpoint
from abreast.integrations.lightning.call import Call, is_pruning
from abreast.integrations.lightning.checkpoints import KEY, Checkpoints, Request
from abreast.integrations.lightning.collectives import Collectives
from abreast.integrations.lightning.evaluation import Evaluation
from abreast.integrations.lightning.fit_loop import FitLoop
from abreast.integrations.lightning.spawning import call_elsewhere
from abreast.integrations.messages import wait_for_save
from abreast.integrations.ranks import Purpose, Ranks
from abreast.integrations.replacement import Replacement
from abreast.integrations.run import Run
from abreast.parallel.layout import is_sharded
from abreast.session.checkpointing import portable
from abreast.session.checkpointing.weights import load_weights
from abreast.session.run_config import RunConfig
from abreast.session.state import RunState
from abreast.utils.patching import Patches

_NOT_PICKLED = ("call", "evaluation", "fit_loop", "checkpoints", "ranks", "_optimizer_states", "_final_state")
# The strategies whose calls are running, innermost last, for the objects of Lightning that do not know their Trainer.
running: list["AbreastStrategy"] = []


@functools.cache
def strategy_class(package: str) -> Any:
    """`AbreastStrategy`, as a strategy of `lightning.pytorch` or of `pytorch_lightning`."""
    pl = import_module(package)
    return type("AbreastStrategy", (AbreastStrategy, pl.strategies.ParallelStrategy), {"pl": pl})


def _blank(package: str) -> Any:
    return object.__new__(strategy_class(package))


class AbreastStrategy(Collectives):
    """It is also its own launcher, since that is what Lightning runs a whole call through."""

    pl: Any
    # What `ParallelStrategy` provides.
    lightning_module: Any
    optimizers: list[Optimizer]
    precision_plugin: Any
    strategy_name, is_interactive_compatible = "abreast", True
    # During a call. The last two only during a fit.
    evaluation: Evaluation | None = None
    fit_loop: FitLoop | None = None
    checkpoints: Checkpoints | None = None
    # What the latest fit has left, for a `save_checkpoint` after it.
    _optimizer_states: dict[Optimizer, dict[str, Any]] | None = None
    _final_state: dict[str, Any] | None = None

    def __init__(self, replacement: Replacement, config: RunConfig, *, is_data_split: bool) -> None:
        # With any other, Lightning would look for a cluster too.
        plain = import_module(f"{self.pl.__name__}.plugins.environments").LightningEnvironment()
        self._lightnings.__init__(cluster_environment=plain)
        self.replacement, self.config, self.is_data_split = replacement, config, is_data_split
        self.run_state = RunState(config.settings.seed)
        self._loaded_path = ""

    @property
    def _lightnings(self) -> Any:
        """Lightning's own methods, from behind these."""
        return super(Collectives, self)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in self._lightnings.__getstate__().items() if name not in _NOT_PICKLED}
        return _blank, (self.pl.__name__,), state

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        self.config.locate()
        # Here, since ranks that are started for one call know of no other.
        self._fit_number = self.replacement.next_fit() if trainer.state.fn == "fit" else 0
        self.run_state = RunState(self.config.settings.seed)
        work = functools.partial(self._run_call, trainer, functools.partial(function, *args, **kwargs))
        if (launcher := self.config.remote_launcher()) is not None:
            result = call_elsewhere(launcher, trainer, work)
        else:
            result = work()
        if isinstance(result, BaseException):
            raise result
        # The Session has put the generator back. The next call must not draw the same numbers from it.
        torch.default_generator.manual_seed(int(torch.randint(1 << 32, ())))
        return result

    def _run_call(self, trainer: Trainer, function: Callable[[], Any]) -> Any:
        """The Tuner and Optuna end a call with an exception on every rank. That is no failure, so it is returned."""
        is_fit = trainer.state.fn == "fit"
        run = Run(self.replacement, self.config, self.run_state, trainer.state.fn.value, type(trainer))
        run.is_search = any(getattr(FinderInternals(each), "ends_the_call", False) for each in trainer.callbacks)
        self.pl.utilities.rank_zero_only.rank = self.global_rank
        with run.opened(trains=is_fit), self._in_call(trainer, run, is_fit=is_fit):
            try:
                return function()
            except Exception as end:
                if not (isinstance(end, PackageInternals(self.pl).TunerExit) or is_pruning(end)):
                    raise
                self._release_model()
                return end

    @contextmanager
    def _in_call(self, trainer: Trainer, run: Run, *, is_fit: bool) -> Iterator[None]:
        session = run.session

        def rejoin() -> None:
            if session.has_model:
                session.engine.rejoin()

        save = functools.partial(self._save_together, trainer)
        self.ranks = Ranks(session.comm, rejoin, save)
        call = self.call = Call(self.pl, trainer, run, self.ranks)
        self.evaluation = Evaluation(call)
        if is_fit:
            self.checkpoints, self._optimizer_states, self._final_state = (
                Checkpoints(call, save, self._fit_number),
                None,
                None,
            )
        running.append(self)
        try:
            yield
        except BaseException:
            # The other ranks are not there for the hooks that follow a failure.
            self.ranks = None
            raise
        finally:
            running.pop()
            self.is_starting_fit = False
            if self.fit_loop is not None:
                self.fit_loop.close()
            self.call = self.evaluation = self.fit_loop = self.checkpoints = None

    def loop_for_fit(self) -> FitLoop:
        assert self.call is not None and self.evaluation is not None and self.checkpoints is not None
        if self.fit_loop is None:
            self.fit_loop = FitLoop(self.call, self.evaluation, self.checkpoints)
            self.checkpoints.loop_state = self.fit_loop.state_dict
        return self.fit_loop

    def setup(self, trainer: Trainer) -> None:
        assert self.call is not None
        trainer.accelerator.setup(trainer)
        self.call.use_model()
        if self.checkpoints is None:
            self.call.session.engine.start_evaluating()
        else:
            self.call.refuse_callbacks_for_whole_weights()
            self.setup_optimizers(trainer)
            self.is_starting_fit = True

    def setup_optimizers(self, trainer: Trainer) -> None:
        has_engine = self.call is not None and self.call.session.has_model
        with self.call.session.engine.optimizer_construction() if self.call and has_engine else nullcontext():
            self._lightnings.setup_optimizers(trainer)

    def model_to_device(self) -> None:
        self.lightning_module.to(self.root_device)

    def teardown(self) -> None:
        if self.call is not None:
            self._release_model()
        if self.lightning_module is not None and not is_sharded(self.lightning_module):
            self.lightning_module.cpu()
        self._lightnings.checkpoint_io.teardown()

    def _release_model(self) -> None:
        assert self.call is not None
        if self.checkpoints is not None and self.call.session.has_model:
            self._final_state = self.checkpoints.state_dict()
            if not portable.is_replicated(self.call.session.engine):
                # Now, since the script may save on one rank alone.
                self._optimizer_states = {each: self.optimizer_state(each) for each in self.optimizers}
        self.call.run.release_model(self.lightning_module, to_host=True)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        if self.fit_loop is None:
            return optimizer.step(closure=closure, **options)
        return self.fit_loop.optimization.step(optimizer, closure, **options)

    def request_save(self, trainer: Trainer, request: Request, storage_options: Any) -> None:
        """What `Trainer.save_checkpoint` leads to, on any of the ranks."""
        self._storage_options = storage_options
        if self.ranks is None or self.world_size == 1:
            self._save_together(trainer, request)
        elif self.call is None:
            with closing(Patches()) as patches:
                patches.set(self, "ranks", None)
                self._save_together(trainer, request)
            wait_for_save(self.config, str(request.path))
        elif self.checkpoints is not None and self.is_in_step:
            self.checkpoints.request(request)
        else:
            self.ranks.meet(Purpose.SAVE, request)

    def _save_together(self, trainer: Trainer, request: Request) -> None:
        options, self._storage_options = getattr(self, "_storage_options", None), None
        self.pl.Trainer.save_checkpoint.__wrapped__(trainer, request.path, request.weights_only, options)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        call, own = self.call, self.lightning_module.state_dict()
        if call is None or not call.session.has_model or not is_sharded(self.lightning_module):
            return own  # type: ignore[no-any-return]
        # The other ranks' is not written, but their hooks look for the same keys in it.
        return call.session.gather_weights() or own

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        has_engine = self.call is not None and self.checkpoints is not None and self.call.session.has_model
        training = self.call.session.train_state if self.call and has_engine else None
        if training is None or optimizer not in training.optimization.optimizers:
            return (self._optimizer_states or {}).get(optimizer) or portable.own_state_of(optimizer)
        return portable.optimizer_state_of(optimizer, training)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str, storage_options: Any = None) -> None:
        is_training = self.checkpoints is not None and self.call is not None and self.call.session.has_model
        can_resume = "optimizer_states" in checkpoint
        if can_resume:
            state = self.checkpoints.state_dict() if self.checkpoints and is_training else self._final_state
            checkpoint = checkpoint if state is None else checkpoint | {KEY: state}
        self._lightnings.save_checkpoint(checkpoint, filepath, storage_options)
        if self.checkpoints is not None and KEY in checkpoint and self.global_rank == 0:
            self.checkpoints.record.note(str(filepath), is_leaving=self.checkpoints.is_leaving)

    def load_checkpoint(self, checkpoint_path: str, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._lightnings.load_checkpoint(checkpoint_path, weights_only)
        self._loaded_path, state = str(checkpoint_path), checkpoint.pop(KEY, None)
        if self.checkpoints is not None:
            self.checkpoints.note_loaded(self._loaded_path, state)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self.call is None or not is_sharded(self.lightning_module):
            self._lightnings.load_model_state_dict(checkpoint, strict)
            return
        weights = InMemoryCheckpoint.of_weights(self._loaded_path, checkpoint["state_dict"])
        way_out = "Build the model as that run did, or set strict_loading = False on it."
        load_weights(weights, self.call.session.engine, self.call.session.comm, strict=strict, way_out=way_out)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.checkpoints is None:
            self._lightnings.load_optimizer_state_dict(checkpoint)
        else:
            self.checkpoints.keep_optimizer_states(checkpoint["optimizer_states"])

    def attach(self, trainer: Trainer) -> None:
        """After the Trainer's `__init__`, which was told of one device."""
        internals = TrainerInternals(trainer)
        internals.launcher, internals.replaces_samplers = self, False
        if getattr(self.precision_plugin, "scaler", None) is not None:
            # The engine scales the loss.
            self.precision_plugin.scaler = None
