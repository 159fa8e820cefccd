"""The Trainer."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch

from abreast.callbacks.prediction_writer import PredictionWriter
from abreast.checkpoint.folder import Folder, Location
from abreast.config import Settings
from abreast.data.sharded_loader import ShardedLoader
from abreast.distributed.local import LocalCommunicator
from abreast.engine.base import Engine
from abreast.engine.spec import ModelSpec, specified
from abreast.errors import ConfigurationError, require_count
from abreast.launch import local_job
from abreast.launch.command import can_rerun
from abreast.launch.launcher import Launcher
from abreast.launch.spawn import SpawnLauncher
from abreast.loggers import JSONLinesLogger, Logger
from abreast.parallel.full_state import full_state_dict_of
from abreast.session.checkpointing.manager import save_now
from abreast.session.checkpointing.outside import save_from_outside
from abreast.session.checkpointing.snapshot import Fit
from abreast.session.output.screens import Screen
from abreast.session.run import Run
from abreast.session.run_folder import RunFolder
from abreast.session.state import RunState
from abreast.session.steps import bound_step
from abreast.strategies import Strategy, registry
from abreast.strategies.devices import read_devices
from abreast.trainer import arguments, lifetime
from abreast.trainer.call import Call, watched
from abreast.trainer.callback import Callback
from abreast.trainer.datamodule import DataModule
from abreast.trainer.evaluation_loop import evaluate, predict
from abreast.trainer.fitting import Fitting, training_data
from abreast.trainer.helpers import Helpers
from abreast.trainer.module import Module, overrides
from abreast.trainer.remote_call import run_away

Loaders = Iterable[Any] | DataModule | None


class Trainer(Helpers):
    """Runs a `Module` on one device or many, with the same result."""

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
        """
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
        """
        arguments.require_flags(
            sync_batchnorm=sync_batchnorm,
            activation_checkpointing=activation_checkpointing,
            find_unused_parameters=find_unused_parameters,
            enable_progress_bar=enable_progress_bar,
            enable_checkpointing=enable_checkpointing,
        )
        require_count("num_nodes", num_nodes)
        arguments.require_location("default_root_dir", default_root_dir)
        self.strategy = registry.resolve(strategy, accelerator)
        self._for_strategy = {
            "devices": read_devices(devices),
            "num_nodes": num_nodes,
            "sync_batchnorm": sync_batchnorm,
            "find_unused_parameters": find_unused_parameters,
        }
        self._launcher = arguments.launcher_named(launcher)
        asked = read_devices(devices) or self.strategy.own_setting("devices")
        nodes = num_nodes or self.strategy.own_setting("num_nodes")
        elsewhere = None if self._launcher is None else self._launcher.place(accelerator, asked, nodes)
        self._job_elsewhere = elsewhere[1] if elsewhere else None
        self._settings = Settings(
            accelerator=elsewhere[0] if elsewhere else self.strategy.choose_accelerator(accelerator, asked),
            precision=precision,
            max_epochs=None if max_epochs == -1 else max_epochs,
            max_steps=None if max_steps == -1 else max_steps,
            global_batch_size=global_batch_size,
            micro_batches_per_step=micro_batches_per_step,
            accumulate_grad_batches=accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val,
            val_check_interval=val_check_interval,
            check_val_every_n_epoch=check_val_every_n_epoch,
            log_every_n_steps=log_every_n_steps,
            max_non_finite_steps=max_non_finite_steps,
            hang_timeout=hang_timeout,
            seed=seed,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            num_sanity_val_steps=num_sanity_val_steps,
            limit_train_batches=limit_train_batches,
            limit_val_batches=limit_val_batches,
            limit_test_batches=limit_test_batches,
            limit_predict_batches=limit_predict_batches,
        )
        self._settings = self.strategy.amend(self._settings)
        self.callbacks = arguments.with_checkpointing(
            arguments.instances("callbacks", callbacks, Callback), enable_checkpointing
        )
        self.loggers = arguments.instances("logger", JSONLinesLogger() if logger is True else logger or None, Logger)
        if fast_dev_run:
            self._settings = arguments.for_a_quick_trial(self._settings, fast_dev_run)
            self.callbacks, self.loggers = arguments.without_side_effects(self.callbacks), []
        self._root = Folder.at(default_root_dir or ".")
        self.enable_progress_bar = enable_progress_bar
        # The seed in use, once the ranks are connected.
        self.seed = seed
        self._metrics = {}
        self._feeds: dict[str, list[ShardedLoader]] = {}
        self.metric_names: set[str] = set()
        self._optimizers = []
        self.val_dataloaders: list[Iterable[Any]] = []
        # How many updates the current fit will take, for schedules. None where the data has no length.
        self.estimated_stepping_batches: int | None = None
        self._progress = RunState()
        self._screen: Screen | None = None
        self._fit: Fit | None = None
        self._locate(None)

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
        given, model = model, self._check_call(model, ckpt_path)
        bound_step(model, "train")
        if weights_only and ckpt_path is None:
            raise ConfigurationError("weights_only=True needs a ckpt_path to take the weights from.")
        with specified(model, self._spec(model)):
            has_optimizer = self.strategy.has_optimizer_for(model)
        if not has_optimizer:
            raise ConfigurationError(f"{type(model).__name__} has no configure_optimizers(self). Define it.")
        if not arguments.makes_loaders(train_dataloaders):
            # Before the ranks are started, so that a mistake shows at once.
            training_data(model, train_dataloaders, self._settings, self.data_world_size)
        if (launcher := self._launcher_of_calls()) is not None:
            loaders = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders}
            run_away(self, launcher, Trainer.fit, given, **loaders, ckpt_path=ckpt_path, weights_only=weights_only)
            return
        if val_dataloaders is None and isinstance(train_dataloaders, DataModule):
            val_dataloaders = train_dataloaders
        self._progress, self._metrics, self.metric_names, self._fit = RunState(), {}, set(), None
        with self._calling(model, "fit") as call:
            Fitting(self, call).run(train_dataloaders, val_dataloaders, ckpt_path, weights_only=weights_only)

    def validate(
        self, model: Module, dataloaders: Loaders = None, ckpt_path: Location | None = None
    ) -> list[dict[str, float]]:
        """What `validation_step` logs: one dict for each loader, the same on every rank."""
        return self._evaluate("validation", model, dataloaders, ckpt_path)

    def test(
        self, model: Module, dataloaders: Loaders = None, ckpt_path: Location | None = None
    ) -> list[dict[str, float]]:
        """What `test_step` logs: one dict for each loader, the same on every rank."""
        return self._evaluate("test", model, dataloaders, ckpt_path)

    def predict(
        self,
        model: Module,
        dataloaders: Loaders = None,
        ckpt_path: Location | None = None,
        *,
        return_predictions: bool | None = None,
    ) -> list[Any]:
        """Each batch's output, in the loader's order, on every rank. For several loaders, a list of those.

        With `return_predictions=False`, the default beside a PredictionWriter, they are not kept.
        """
        if return_predictions is None:
            return_predictions = not any(isinstance(callback, PredictionWriter) for callback in self.callbacks)
        given, model = model, self._check_call(model, ckpt_path)
        bound_step(model, "predict")
        if (launcher := self._launcher_of_calls()) is not None:
            options = {"ckpt_path": ckpt_path, "return_predictions": return_predictions}
            return list(run_away(self, launcher, Trainer.predict, given, dataloaders=dataloaders, **options))
        with self._calling(model, "predict") as call:
            run, feeds = self._prepare(call, dataloaders, "predict_dataloader", "prediction", ckpt_path)
            outputs = predict(run, feeds, keeps=return_predictions)
        return outputs[0] if len(outputs) == 1 else outputs

    def save_checkpoint(self, path: Location) -> None:
        """Call on all ranks, after a call or in a hook that all run. Returns once the folder `path` is durable."""
        arguments.require_location("The checkpoint's path", path)
        if self._engine is None and self.model is not None and self._launcher_of_calls() is not None:
            save_from_outside(Folder.at(path), self.model, self._run_folder)
            return
        engine = self._require_engine()
        self._refuse_in_a_step("save_checkpoint", "Call it in on_update_end, or use ModelCheckpoint.")
        if local_job.is_replaying_script():
            return
        with nullcontext(self._call) if self._call else self._calling(engine.module, "save_checkpoint") as call:
            if call.keeper is not None:
                call.keeper.wait()
            elif self._fit is not None:
                call.lend_hooks_to(self._fit.run)
            save_now(Folder.at(path), call.writer, engine, call.comm, self._fit)

    def full_state_dict(self) -> dict[str, Any]:
        """Call on all ranks. Rank 0 gets a copy of the plain `state_dict()`, whole and on the CPU; others get `{}`."""
        if self._engine is None and self.model is not None and self._launcher_of_calls() is not None:
            return full_state_dict_of(self.model, LocalCommunicator(self.model.device))
        engine = self._require_engine()
        with nullcontext() if self._call else watched(self._comm, self._settings.hang_timeout, self._progress):
            return engine.full_state_dict()

    def connect(self) -> None:
        """Start or join the ranks now, for code that needs `torch.distributed` or `seed` before the first call."""
        self._locate(None)
        if self._launcher_of_calls() is None:
            self.strategy.connect(self._job, self._settings)
        if self.seed is None:
            self.seed = self.broadcast(torch.initial_seed())

    def _spec(self, model: Module) -> ModelSpec:
        builds = overrides(model, "configure_model") or overrides(model, "configure_sharded_model")
        return ModelSpec(
            model.configure_model if builds else None,
            model._optimization if overrides(model, "configure_optimizers") else None,
            not model.automatic_optimization,
            model.find_unused_parameters,
            model.gathers_across_ranks,
            model._compiler,
            self.estimated_stepping_batches,
        )

    def _locate(self, model: Module | None) -> None:
        # Again for each call: a process group may have appeared, or another Trainer may share the strategy.
        self._job = self.strategy.adopt(self._for_strategy, self._settings, model, self._job_elsewhere)

    def _launcher_of_calls(self) -> Launcher | None:
        """None where this process is one of the ranks."""
        if self._job_elsewhere is not None:
            return self._launcher
        if self._job.launcher != "own" or local_job.current() is not None:
            return None
        return self._launcher or (SpawnLauncher() if self.strategy.spawns or not can_rerun() else None)

    def _require_engine(self) -> Engine:
        if self._engine is None:
            raise ConfigurationError("This Trainer has no model yet. Call fit, validate, test or predict first.")
        return self._engine

    def _check_call(self, given: Module, ckpt_path: Location | None) -> Module:
        if self._call is not None:
            raise arguments.refuse_nested_call()
        model = arguments.users_module(given)
        model._require_trainer(self)
        arguments.require_location("ckpt_path", ckpt_path)
        self._locate(model)
        with specified(model, self._spec(model)):
            self.strategy.is_strict(model)
        return model

    @contextmanager
    def _calling(self, model: Module, name: str) -> Iterator[Call]:
        self._comm = self.strategy.connect(self._job, self._settings)
        if model is not self.model:
            self.model, self._engine, self._fit = model, None, None
        lifetime.collect_earlier_models(model)
        self._call = Call(self, model, name, self._comm)
        try:
            with specified(model, self._spec(model)), self._call as call:
                yield call
        finally:
            self._call = None
            lifetime.note_model(model)

    def _prepare(
        self, call: Call, given: Loaders, method: str, purpose: str, ckpt_path: Location | None
    ) -> tuple[Run, list[ShardedLoader]]:
        checkpoint = None if ckpt_path is None else call.open_checkpoint(ckpt_path)
        # With its run's seed, data that is made under the seed is split as it was for training.
        saved_seed = None if checkpoint is None else checkpoint.manifest.get("settings", {}).get("seed")
        call.begin(saved_seed if self._settings.seed is None else None)
        call.set_up_data(given)
        feeds = call.open_feeds(arguments.loaders_from(given, call.module, method, purpose, required=True), purpose)
        run = call.build_run()
        if checkpoint is not None:
            call.load_for_evaluation(checkpoint, run)
        return run, feeds

    def _evaluate(
        self, stage: Literal["validation", "test"], model: Module, given: Loaders, ckpt_path: Location | None
    ) -> list[dict[str, float]]:
        as_given, model = model, self._check_call(model, ckpt_path)
        bound_step(model, stage)
        name, method = ("validate", "val_dataloader") if stage == "validation" else ("test", "test_dataloader")
        if (launcher := self._launcher_of_calls()) is not None:
            return list(
                run_away(self, launcher, getattr(Trainer, name), as_given, dataloaders=given, ckpt_path=ckpt_path)
            )
        with self._calling(model, name) as call:
            run, feeds = self._prepare(call, given, method, stage, ckpt_path)
            if self._keeps_logs and not local_job.is_replaying_script():
                folder = RunFolder(self._run_folder or RunFolder.make(self._root, call.comm), call.comm, call.stack)
                self._run_folder = folder.folder
                call.start_loggers(run, folder)
            results = evaluate(run, stage, feeds)
            if call.display is not None and self._shows_results:
                headings = ["value"] if len(results) == 1 else [f"loader {i}" for i in range(len(results))]
                call.display.show_table(f"Results of {name}:", dict(zip(headings, results, strict=True)))
        return results
