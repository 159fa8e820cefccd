"""The Trainer."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from abreast.checkpoint.folder import Folder, Location
from abreast.config import Settings
from abreast.data.loaders import batch_size_of
from abreast.distributed.local import LocalCommunicator
from abreast.engine.spec import specified
from abreast.errors import ConfigurationError
from abreast.launch.launcher import Launcher
from abreast.loggers import Logger
from abreast.parallel.full_state import full_state_dict_of
from abreast.session import SessionCore
from abreast.session.checkpointing.outside import save_from_outside
from abreast.session.checkpointing.weights import load_weights
from abreast.session.run_config import RunConfig, instances, require_flags, require_location
from abreast.session.state import RunState
from abreast.strategies import Strategy
from abreast.trainer import arguments, lifetime
from abreast.trainer.callback import Callback
from abreast.trainer.calls import Calls
from abreast.trainer.datamodule import DataModule
from abreast.trainer.evaluation_loop import evaluate, predict
from abreast.trainer.fit_loop import FitLoop
from abreast.trainer.lifetime import PastCalls
from abreast.trainer.module import Module
from abreast.trainer.saved_state import TrainerLoopState
from abreast.trainer.schedules import Schedules
from abreast.trainer.task import Task
from abreast.utils.modes import enter_training
from abreast.utils.spans import span

Loaders = Iterable[Any] | DataModule | None


@span("entry")
class Trainer(Calls):
    """Runs a `Module` on one device or many, with the same result.

    Args:
        accelerator: "auto", "cpu", "cuda", "mps", "tpu", or "xla" for any of XLA's devices.
        devices: How many on each node, or a list of GPU indices. "auto" is every GPU, or one CPU process.
        num_nodes: How many machines the job must have. By default, as many as it has.
        strategy: A name such as "ddp", or a Strategy object.
        launcher: "spawn" gives each call ranks of its own, as in a notebook; "ray" or a RayLauncher, on Ray.
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true" or "16-mixed".
        max_epochs: Stop after this many epochs.
        max_steps: Stop after this many updates.
        global_batch_size: The samples in one update, whatever the number of devices.
        micro_batches_per_step: The loader's batches in one update, for loaders with no fixed batch size.
        accumulate_grad_batches: The loader's batches in one update on each rank.
        gradient_clip_val: The largest 2-norm of an update's whole gradient.
        seed: Decides shuffling and all noise. By default, rank 0's torch.initial_seed().
        sync_batchnorm: Compute BatchNorm's statistics over all ranks' micro-batches.
        find_unused_parameters: False makes a parameter that a whole update left unused an error.
        activation_checkpointing: Recompute each repeated block in backward, to save memory.
        compile: Compile each repeated block with torch.compile. A string names its back end.
        exact: Compute the same bits on any number of devices, under single, ddp, ddp_sharded, fsdp and hsdp.
        exact_threads: The CPU threads of each rank in an exact run. By default 1, or a resumed run's own.
        val_check_interval: Validate every this many updates, or this share of an epoch, and not after each epoch.
        check_val_every_n_epoch: Validate after every this many epochs.
        num_sanity_val_steps: Validate this many batches before training, and keep nothing of it.
        limit_train_batches: Only this many of the loader's batches in each epoch, or this share of them.
        limit_val_batches: The same for validation. 0 leaves it out of a fit.
        limit_test_batches: The same for test.
        limit_predict_batches: The same for predict.
        fast_dev_run: A quick trial that writes nothing: this many updates, and as many batches of the rest.
        log_every_n_steps: How many updates each report of training metrics covers.
        max_non_finite_steps: How many updates in a row may be dropped before the run ends in an error.
        hang_timeout: How many seconds the job may stand still before it ends with a report of why.
        callbacks: Callback objects.
        logger: True writes metrics.jsonl in the run's folder, False writes nothing; or Logger objects.
        default_root_dir: A folder or an fsspec URL, in whose "runs" each run gets a folder. By default, ".".
        enable_progress_bar: Show progress and a closing table.
        enable_checkpointing: False saves none. Otherwise a default ModelCheckpoint is added unless you give one.

    Examples:
        >>> trainer = abreast.Trainer(global_batch_size=16, max_epochs=2, seed=0, enable_progress_bar=False)
        >>> trainer.fit(Regression(), DataLoader(dataset, batch_size=4, shuffle=True))
        >>> trainer.global_step
        8
    """

    _shows_results = True

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int | None = None,
        strategy: str | Strategy = "auto",
        launcher: str | Launcher = "auto",
        precision: str = Settings.precision,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        global_batch_size: int | None = None,
        micro_batches_per_step: int | None = None,
        accumulate_grad_batches: int | None = None,
        gradient_clip_val: float | None = None,
        seed: int | None = None,
        sync_batchnorm: bool | None = None,
        find_unused_parameters: bool | None = None,
        activation_checkpointing: bool = False,
        compile: bool | str = False,
        exact: bool = False,
        exact_threads: int | None = None,
        val_check_interval: int | float | None = None,
        check_val_every_n_epoch: int | None = None,
        num_sanity_val_steps: int = 0,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        fast_dev_run: bool | int = False,
        log_every_n_steps: int = Settings.log_every_n_steps,
        max_non_finite_steps: int = Settings.max_non_finite_steps,
        hang_timeout: float = Settings.hang_timeout,
        callbacks: Callback | Sequence[Callback] | None = None,
        logger: bool | Logger | Sequence[Logger] | None = True,
        default_root_dir: str | os.PathLike[str] | None = None,
        enable_progress_bar: bool = True,
        enable_checkpointing: bool | None = None,
    ) -> None:
        require_flags(enable_checkpointing=enable_checkpointing)
        self.run_config = config = RunConfig.from_arguments(
            max_epochs=None if max_epochs == -1 else max_epochs,
            max_steps=None if max_steps == -1 else max_steps,
            accelerator=accelerator,
            devices=devices,
            num_nodes=num_nodes,
            strategy=strategy,
            launcher=launcher,
            precision=precision,
            global_batch_size=global_batch_size,
            micro_batches_per_step=micro_batches_per_step,
            accumulate_grad_batches=accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val,
            seed=seed,
            sync_batchnorm=sync_batchnorm,
            find_unused_parameters=find_unused_parameters,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            exact=exact,
            exact_threads=exact_threads,
            val_check_interval=val_check_interval,
            check_val_every_n_epoch=check_val_every_n_epoch,
            num_sanity_val_steps=num_sanity_val_steps,
            limit_train_batches=limit_train_batches,
            limit_val_batches=limit_val_batches,
            limit_test_batches=limit_test_batches,
            limit_predict_batches=limit_predict_batches,
            log_every_n_steps=log_every_n_steps,
            max_non_finite_steps=max_non_finite_steps,
            hang_timeout=hang_timeout,
            logger=logger,
            default_root_dir=default_root_dir,
            enable_progress_bar=enable_progress_bar,
        )
        self.run_state, self.past_calls = RunState(seed), PastCalls()
        self.callbacks = arguments.with_checkpointing(instances("callbacks", callbacks, Callback), enable_checkpointing)
        if fast_dev_run:
            config.settings = arguments.for_a_quick_trial(config.settings, fast_dev_run)
            self.callbacks, self.loggers = arguments.without_side_effects(self.callbacks), []
        self._optimizers = []
        self.val_dataloaders: list[Iterable[Any]] = []
        # How many updates the current fit will take, for schedules. None where the data has no length.
        self.estimated_stepping_batches: int | None = None

    __del__ = lifetime.leave_state_with_module

    def fit(
        self,
        model: Module,
        train_dataloaders: Loaders = None,
        val_dataloaders: Loaders = None,
        ckpt_path: Location | None = None,
        *,
        weights_only: bool = False,
    ) -> None:
        """Start a run from the model's current weights, or resume one.

        Args:
            model: The Module.
            train_dataloaders: A loader or a DataModule. By default, the Module's own.
            val_dataloaders: One loader or several.
            ckpt_path: The checkpoint to resume: its folder, its run's folder, "last" or "best".
            weights_only: Start a new run from those of the checkpoint's weights that fit.
        """
        task = self._check_fit(model, train_dataloaders, ckpt_path, weights_only=weights_only)
        if (launcher := self.run_config.remote_launcher()) is not None:
            given = {"model": model, "train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders}
            self._call_remotely(launcher, Trainer.fit, task, **given, ckpt_path=ckpt_path, weights_only=weights_only)
            return
        datamodule = train_dataloaders if isinstance(train_dataloaders, DataModule) else None
        self.run_state.restart()
        self.past_calls = PastCalls(self.past_calls.latest)
        with self._session_for(task, "fit") as session:
            session.handle_signals()
            resumed = session.choose_checkpoint(None if weights_only else ckpt_path)
            start_from = session.run_finder.open(ckpt_path) if ckpt_path and weights_only and not resumed else None
            self._open_data(
                session, task, train_dataloaders, datamodule if val_dataloaders is None else val_dataloaders
            )
            self._use_model(session, task)
            if start_from is not None:
                load_weights(start_from, session.engine, session.comm, strict=False)
            session.reseed("configure_optimizers")
            optimization = session.build_optimizers(task.spec)
            self._optimizers = optimization.optimizers
            session.use_optimizers(optimization)
            enter_training(task.module)
            schedules = Schedules(session, task)
            session.start_training(TrainerLoopState(task, self._hooks, self.run_state, self.callbacks, datamodule))
            self.past_calls = PastCalls(session, session, self.callbacks, datamodule)
            FitLoop(session, task, self._hooks, schedules).run()

    def validate(
        self, model: Module, dataloaders: Loaders = None, ckpt_path: Location | None = None
    ) -> list[dict[str, float]]:
        """Run `validation_step` over all the data.

        Args:
            model: The Module.
            dataloaders: One loader, several, or a DataModule. By default, the Module's own.
            ckpt_path: A checkpoint to load the weights from first: its folder, its run's folder, "last" or "best".

        Returns:
            What the steps have logged: one dict for each loader, the same on every rank.
        """
        return self._evaluate("validation", model, dataloaders, ckpt_path)

    def test(
        self, model: Module, dataloaders: Loaders = None, ckpt_path: Location | None = None
    ) -> list[dict[str, float]]:
        """Like `validate`, with `test_step`.

        Args:
            model: The Module.
            dataloaders: One loader, several, or a DataModule. By default, the Module's own.
            ckpt_path: A checkpoint to load the weights from first.
        """
        return self._evaluate("test", model, dataloaders, ckpt_path)

    def predict(
        self,
        model: Module,
        dataloaders: Loaders = None,
        ckpt_path: Location | None = None,
        *,
        return_predictions: bool | None = None,
    ) -> list[Any]:
        """Run `predict_step` over all the data.

        Args:
            model: The Module.
            dataloaders: One loader, several, or a DataModule. By default, the Module's own.
            ckpt_path: A checkpoint to load the weights from first.
            return_predictions: False keeps no outputs, which is the default beside a PredictionWriter.

        Returns:
            Each batch's output, in the loader's order, on every rank. For several loaders, a list of such lists.
        """
        if return_predictions is None:
            return_predictions = not any(callback.consumes_predictions for callback in self.callbacks)
        task = self._check_call(model, ckpt_path)
        task.step("predict")
        if (launcher := self.run_config.remote_launcher()) is not None:
            given = {"model": model, "dataloaders": dataloaders, "ckpt_path": ckpt_path}
            return list(
                self._call_remotely(launcher, Trainer.predict, task, **given, return_predictions=return_predictions)
            )
        with self._session_for(task, "predict") as session:
            self._set_up_evaluation(session, task, dataloaders, "predict_dataloader", "prediction", ckpt_path)
            outputs = predict(session, task, self._hooks, keeps_outputs=return_predictions)
        return outputs[0] if len(outputs) == 1 else outputs

    def save_checkpoint(self, path: Location) -> None:
        """Write a checkpoint, and wait until it is durable. All ranks call it, after a call or in a hook that all run.

        Args:
            path: The checkpoint's folder.
        """
        require_location("The checkpoint's path", path)
        past = self.past_calls
        if self._ran_elsewhere():
            assert self.model is not None
            save_from_outside(
                Folder.at(path), self.model, self.run_state.folder, self.task_for(self.model).model_arguments()
            )
            return
        session, task = past.fit or self._latest_session(), self.task_for(self.model)
        self._refuse_in_a_step("save_checkpoint", "Call it in on_update_end, or use ModelCheckpoint.")
        hooks = self._hooks if session is self.current_session else self._collect_hooks(session, task)
        session.save_to(path, TrainerLoopState(task, hooks, self.run_state, past.callbacks, past.data))

    def full_state_dict(self) -> dict[str, Any]:
        """All ranks call it. Rank 0 gets a copy of the plain `state_dict()`, unsharded and on the CPU; others `{}`."""
        if self._ran_elsewhere():
            assert self.model is not None
            return full_state_dict_of(self.model, LocalCommunicator(self.model.device))
        return self._latest_session().gather_weights()

    def _ran_elsewhere(self) -> bool:
        """Whether the model has come back from ranks that a launcher started for one call."""
        has_no_engine = self.past_calls.latest is None and self.model is not None
        return has_no_engine and self.run_config.remote_launcher() is not None

    def _latest_session(self) -> SessionCore:
        if self.past_calls.latest is None:
            raise ConfigurationError("This Trainer has no model yet. Call fit, validate, test or predict first.")
        return self.past_calls.latest

    def _check_fit(self, model: Module, train: Loaders, ckpt_path: Location | None, *, weights_only: bool) -> Task:
        task = self._check_call(model, ckpt_path)
        task.step("train")
        if weights_only and ckpt_path is None:
            raise ConfigurationError("weights_only=True needs a ckpt_path to take the weights from.")
        with specified(task.module, task.spec):
            if not self.strategy.has_optimizer_for(task.module):
                raise ConfigurationError(f"{type(task.module).__name__} has no configure_optimizers(self). Define it.")
        if not arguments.makes_loaders(train):
            batch_size = batch_size_of(arguments.training_loader(train, task.module))
            self.run_config.settings.micro_batches_per_update(batch_size, self.data_world_size)
        return task

    def _open_data(self, session: SessionCore, task: Task, train: Loaders, val: Loaders) -> None:
        self._set_up(session, task, train, val)
        settings, loader = session.settings, arguments.training_loader(train, task.module)
        self.val_dataloaders = val_loaders = arguments.validation_loaders(val, task, settings)
        steps_per_epoch = session.open_training_data(loader).steps_per_epoch
        session.open_loaders(val_loaders, "validation")
        if steps_per_epoch is None and isinstance(share := settings.val_check_interval, float):
            raise ConfigurationError(f"val_check_interval={share} needs an epoch's length. Give a number of steps.")
        self.estimated_stepping_batches = settings.total_steps(steps_per_epoch)

    def _evaluate(
        self, stage: Literal["validation", "test"], model: Module, given: Loaders, ckpt_path: Location | None
    ) -> list[dict[str, float]]:
        task = self._check_call(model, ckpt_path)
        task.step(stage)
        name, method = ("validate", "val_dataloader") if stage == "validation" else ("test", "test_dataloader")
        if (launcher := self.run_config.remote_launcher()) is not None:
            call = {"model": model, "dataloaders": given, "ckpt_path": ckpt_path}
            return list(self._call_remotely(launcher, getattr(Trainer, name), task, **call))
        with self._session_for(task, name) as session:
            self._set_up_evaluation(session, task, given, method, stage, ckpt_path)
            session.start_evaluation_loggers()
            results = evaluate(session, task, self._hooks, stage)
            if self._shows_results:
                headings = ["value"] if len(results) == 1 else [f"loader {i}" for i in range(len(results))]
                session.output.show_table(f"Results of {name}:", dict(zip(headings, results, strict=True)))
        return results
