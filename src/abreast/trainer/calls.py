"""One Trainer call: opening a Session for it, and setting up its data and model in the order that hooks expect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torch.utils.data import DataLoader, Dataset

from abreast._compat.modules import unwrap_compiled
from abreast.checkpoint.folder import Location
from abreast.engine.spec import specified
from abreast.errors import ConfigurationError
from abreast.launch.launcher import Launcher
from abreast.launch.payload import Received
from abreast.loggers import Logger
from abreast.session import SessionCore
from abreast.session.checkpointing.weights import load_weights
from abreast.session.remote_call import RemoteCall, call_remotely
from abreast.session.run_config import require_flags, require_location
from abreast.trainer import arguments, lifetime
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.dispatch import listeners_of, warn_of_unknown_hooks
from abreast.trainer.helpers import Helpers
from abreast.trainer.hooks import Hooks
from abreast.trainer.lifetime import PastCalls
from abreast.trainer.link import link_to
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module
from abreast.trainer.task import ModuleTask, Task
from abreast.trainer.worker_result import WorkerResult
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer


@span("purpose", "the start of a Trainer call")
class Calls(Helpers):
    """What `fit`, `validate`, `test` and `predict` have in common."""

    _hooks: Hooks
    # Another number gives prediction other noise.
    _prediction_draw = 0

    def task_for(self, model: Any) -> Task:
        """The adapter through which the loops run a model. A subclass for another library's models overrides it.

        Args:
            model: What a call was given, which may be the result of `torch.compile`.
        """
        module, compiler = unwrap_compiled(model)
        if not isinstance(module, Module):
            raise ConfigurationError(
                f"The Trainer needs an abreast.Module, not a {type(module).__name__}. Subclass abreast.Module, "
                "hold your network in it, and define training_step and configure_optimizers."
            )
        if module.required_trainer is not None:
            raise ConfigurationError(f"{type(module).__name__} needs another Trainer. Use {module.required_trainer}.")
        return ModuleTask(module, compiler)

    def call_hooks(self, name: str, *args: Any) -> None:
        """During a call, run a hook of all callbacks and of the model on this rank.

        Args:
            name: The hook's.
            args: Its arguments after the Trainer and the module.
        """
        self._hooks(name, *args)

    def _loggers_for_call(self) -> list[Logger]:
        return self.loggers

    def _check_call(self, model: Any, ckpt_path: Location | None) -> Task:
        """All that can be refused before any rank is started."""
        task = self.task_for(model)
        if self.current_session is not None or getattr(task.module, "current_session", None) is not None:
            raise arguments.refuse_nested_call()
        require_flags(find_unused_parameters=task.spec.find_unused_parameters)
        require_location("ckpt_path", ckpt_path)
        with specified(task.module, task.spec):
            self.run_config.locate(task.module)
            self.strategy.is_strict(task.module)
        return task

    @contextmanager
    def _session_for(self, task: Task, call: str) -> Iterator[SessionCore]:
        module, config = task.module, replace(self.run_config, loggers=self._loggers_for_call())
        policies = [callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)]
        with specified(module, task.spec):
            details = {"find_unused_parameters": not self.strategy.is_strict(module)}
        session = SessionCore(config, self.run_state, call, policies, details)
        session.open()
        if module is not self.model:
            self.model, self.past_calls = cast(Module, module), PastCalls()
        self.current_session, self._hooks = session, Hooks(session)
        session.exit_stack.callback(lifetime.note_model, module)
        session.exit_stack.callback(self._forget_call)
        try:
            lifetime.collect_earlier_models(module)
            yield session
        except BaseException as error:
            session.exit_stack.callback(self._hooks, "on_exception", error)
            session.close(error, error.__traceback__)
            raise
        session.exit_stack.callback(self._hooks, "teardown", call)
        session.close()

    def _forget_call(self) -> None:
        self.current_session = link_to(cast("Trainer", self)).session = None
        del self._hooks

    def _collect_hooks(self, session: SessionCore, task: Task) -> Hooks:
        of_callbacks = [listeners_of(callback, Callback, self, task.module) for callback in self.callbacks]
        return Hooks(session, [*of_callbacks, task.listeners()])

    def _set_up(self, session: SessionCore, task: Task, *data: object) -> None:
        """Call the `setup` hooks, and those of any DataModule among `data`. Then seed the making of loaders."""
        if isinstance(task.module, Module):
            task.module.trainer = cast("Trainer", self)
        self._hooks = self._collect_hooks(session, task)
        session.reseed("setup")
        self._hooks("setup", session.call)
        for datamodule in {id(item): item for item in data if isinstance(item, DataModule)}.values():
            warn_of_unknown_hooks(datamodule, ["prepare_data", "setup"])
            if self.local_rank == 0 or self.world_size == 1:
                with heartbeat.busy("in prepare_data"):
                    datamodule.prepare_data()
            session.comm.reduce_values([0])
            session.reseed("data setup")
            datamodule.setup(session.call)
        session.reseed("data")

    def _use_model(self, session: SessionCore, task: Task) -> None:
        session.reseed("configure_model")
        session.use_model(task.module, task.spec)
        self.past_calls = replace(self.past_calls, latest=session)
        link_to(cast("Trainer", self)).session = session

    def _set_up_evaluation(
        self, session: SessionCore, task: Task, given: Any, method: str, purpose: str, ckpt_path: Location | None
    ) -> None:
        checkpoint = None if ckpt_path is None else session.open_checkpoint(ckpt_path)
        self._set_up(session, task, given)
        loaders = arguments.loaders_from(given, task.module, method, purpose, required=True)
        session.open_loaders(loaders, purpose, draw=self._prediction_draw if purpose == "prediction" else 0)
        self._use_model(session, task)
        session.engine.start_evaluating()
        if checkpoint is not None:
            way_out = "Build the model as that run did."
            load_weights(checkpoint, session.engine, session.comm, strict=True, way_out=way_out)
            # The weights are no longer those that the latest fit's optimizers belong to.
            self.past_calls = PastCalls(session)
            if self._hooks.has("on_load_checkpoint") and "user" in checkpoint.manifest:
                self._hooks("on_load_checkpoint", checkpoint.decode(checkpoint.manifest["user"]))

    def _call_remotely(self, launcher: Launcher, method: Callable[..., Any], task: Task, **given: Any) -> Any:
        """Make the call on ranks of its own, and bring back what it has changed on rank 0."""
        trainer, module = cast("Trainer", self), cast(Module, task.module)
        collect = partial(_collect, trainer) if launcher.brings_back else None
        call = RemoteCall(self.run_config, self.run_state, partial(method, trainer, **given), collect)
        own = {id(each) for each in (self, *self.callbacks, *self.loggers, *module.modules(), *module.parameters())}

        def stays(value: object) -> bool:
            return id(value) in own or isinstance(value, Dataset | DataLoader | DataModule)

        def take_back(result: WorkerResult) -> None:
            vars(self).update(kept)
            kept.clear()
            trainer.model, trainer.past_calls, module.trainer = module, PastCalls(), trainer
            result.apply_to(module)

        # These belong to this process.
        kept = {"model": self.model, "past_calls": self.past_calls, "_optimizers": self._optimizers}
        self.model, self.past_calls, self._optimizers = None, PastCalls(), []
        try:
            return call_remotely(launcher, call, self._parts_to_send(module, given), stays, take_back)
        finally:
            vars(self).update(kept)

    def _parts_to_send(self, module: Module, given: dict[str, Any]) -> dict[str, Any]:
        parts = {f"the argument {name}": value for name, value in given.items() if name != "model"}
        for owner in module, *self.callbacks, *self.loggers, self.strategy:
            state = owner.__getstate__() if "__getstate__" in dir(type(owner)) else vars(owner)
            attributes = state if isinstance(state, dict) else {"state": state}
            parts |= {f"{type(owner).__name__}.{name}": value for name, value in attributes.items()}
        return parts


def _collect(trainer: "Trainer", received: Received) -> WorkerResult | None:
    """A collective."""
    weights = trainer.full_state_dict()
    if not trainer.is_global_zero:
        return None
    assert trainer.model is not None
    result = WorkerResult.of(trainer.model, weights, [*trainer.callbacks, *trainer.loggers], received)
    result.attributes.append((trainer, {n: getattr(trainer, n) for n in ("run_state", "estimated_stepping_batches")}))
    return result
