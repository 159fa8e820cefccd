"""The Trainer."""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from abreast.callbacks.base import Callback
from abreast.core.communicator import Communicator
from abreast.core.datamodule import DataModule
from abreast.core.engine import Engine
from abreast.core.errors import ConfigurationError, inform, require_count
from abreast.core.module import Module
from abreast.core.progress import Progress
from abreast.core.settings import Settings
from abreast.data.loaders import batch_size_of
from abreast.launch import own
from abreast.loggers import JSONLinesLogger, Logger
from abreast.loop.evaluate import evaluate, predict
from abreast.loop.fit import FitLoop
from abreast.loop.run import Run
from abreast.loop.steps import bound_step
from abreast.strategies import Strategy, registry
from abreast.strategies.devices import read_devices
from abreast.trainer import arguments
from abreast.trainer.call import Call
from abreast.trainer.plan import describe_plan
from abreast.trainer.signals import TERMINATED_EXIT_CODE, termination_noted

Loaders = Iterable[Any] | DataModule | None


class Trainer:
    """Runs a `Module` on one device or many, with the same result."""

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        num_nodes: int | None = None,
        strategy: str | Strategy = "auto",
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
        val_check_interval: int | None = None,
        check_val_every_n_epoch: int | None = None,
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
            val_check_interval: Validate every this many updates, and not after each epoch.
            check_val_every_n_epoch: Validate after every this many epochs.
            log_every_n_steps: How many updates each report of training metrics covers.
            max_non_finite_steps: How many updates in a row may be dropped before the run ends in an error.
            hang_timeout: How many seconds a rank waits for the others before the job ends in an error.
            callbacks: Callback objects.
            logger: True writes metrics.jsonl in the run's folder, False writes nothing; or Logger objects.
            default_root_dir: Runs get their folders in its "runs". By default, the current folder.
            enable_progress_bar: Show progress and a closing table.
            enable_checkpointing: This version has no checkpoints, so True is refused.
        """
        arguments.require_flags(
            sync_batchnorm=sync_batchnorm,
            activation_checkpointing=activation_checkpointing,
            find_unused_parameters=find_unused_parameters,
            enable_progress_bar=enable_progress_bar,
            enable_checkpointing=enable_checkpointing,
        )
        require_count("num_nodes", num_nodes)
        if enable_checkpointing:
            raise arguments.refuse_checkpoints("enable_checkpointing=True")
        self.strategy: Strategy = registry.resolve(strategy, accelerator)
        self._for_strategy = {
            "devices": read_devices(devices),
            "num_nodes": num_nodes,
            "sync_batchnorm": sync_batchnorm,
            "find_unused_parameters": find_unused_parameters,
        }
        self._settings = Settings(
            accelerator=self.strategy.choose_accelerator(
                accelerator, read_devices(devices) or self.strategy.own_setting("devices")
            ),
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
        )
        self._settings = self.strategy.amend(self._settings)
        self.callbacks = arguments.instances("callbacks", callbacks, Callback)
        self.loggers = arguments.instances("logger", JSONLinesLogger() if logger is True else logger or None, Logger)
        self.default_root_dir = arguments.local_folder(default_root_dir)
        self.enable_progress_bar = enable_progress_bar
        # The seed in use, once the ranks are connected.
        self.seed = seed
        # The latest global value of every logged name, the same on every rank.
        self.callback_metrics: dict[str, float] = {}
        self.metric_names: set[str] = set()
        self.log_dir: Path | None = None
        self.model: Module | None = None
        self._optimizers: list[Optimizer] = []
        self.val_dataloaders: list[Iterable[Any]] = []
        # How many updates the current fit will take, for schedules. None where the data has no length.
        self.estimated_stepping_batches: int | None = None
        self._progress = Progress()
        self._engine: Engine | None = None
        self._busy = False
        self._locate(None)

    def fit(
        self,
        model: Module,
        train_dataloaders: Loaders = None,
        val_dataloaders: Loaders = None,
        ckpt_path: str | None = None,
    ) -> None:
        """Train from the model's current weights. Each call is a new run, which starts at step 0."""
        model = self._check_call(model, ckpt_path)
        bound_step(model, "train")
        if not self.strategy.has_optimizer_for(model):
            raise ConfigurationError(f"{type(model).__name__} has no configure_optimizers(self). Define it.")
        if not arguments.makes_loaders(train_dataloaders):
            # Before the ranks are started, so that a mistake shows at once.
            self._training_data(model, train_dataloaders)
        if val_dataloaders is None and isinstance(train_dataloaders, DataModule):
            val_dataloaders = train_dataloaders
        self._progress, self.callback_metrics, self.metric_names = Progress(), {}, set()
        started = time.monotonic()
        with self._call(model, "fit") as call:
            call.stack.enter_context(termination_noted(self._progress))
            call.set_up_data(train_dataloaders, val_dataloaders)
            loader, update_size = self._training_data(model, train_dataloaders)
            self._set_validation_data(model, val_dataloaders)
            (feed,) = call.open_feeds([loader], "training")
            val_feeds = call.open_feeds(self.val_dataloaders, "validation")
            self.estimated_stepping_batches = self._settings.total_steps(feed.count_updates(update_size))
            run = self._build_run(call)
            call.reseed("configure_optimizers")
            run.optimization = self.strategy.optimization_for(model, batch_size_of(loader), update_size)
            self._optimizers = run.optimization.optimizers
            run.engine.start_training(run.optimization, update_size)
            self.log_dir = call.start_loggers(run, None, micro_batches_per_step=update_size)
            plan = partial(
                describe_plan,
                self.strategy,
                run.comm.topology,
                run.settings,
                run.seed,
                batch_size_of(loader),
                update_size,
            )
            loop = FitLoop(run, feed, val_feeds, update_size, plan)
            loop.fit()
            if loop.terminated:
                inform(f"abreast: stopped by SIGTERM after step {self.global_step}.")
                own.allow_exit_codes()
                raise SystemExit(TERMINATED_EXIT_CODE)
            if call.display is not None:
                dropped = f", {loop.dropped_updates} of them dropped" if loop.dropped_updates else ""
                where = f" Metrics are in {self.log_dir}." if self.log_dir else ""
                title = f"Trained for {self.global_step} steps{dropped} in {time.monotonic() - started:.1f} s.{where}"
                call.display.show_table(title, {"value": self.callback_metrics})

    def validate(
        self, model: Module, dataloaders: Loaders = None, ckpt_path: str | None = None
    ) -> list[dict[str, float]]:
        """What `validation_step` logs: one dict for each loader, the same on every rank."""
        return self._evaluate("validation", model, dataloaders, ckpt_path)

    def test(self, model: Module, dataloaders: Loaders = None, ckpt_path: str | None = None) -> list[dict[str, float]]:
        """What `test_step` logs: one dict for each loader, the same on every rank."""
        return self._evaluate("test", model, dataloaders, ckpt_path)

    def predict(self, model: Module, dataloaders: Loaders = None, ckpt_path: str | None = None) -> list[Any]:
        """Each batch's output, in the loader's order, on every rank. For several loaders, a list of those."""
        model = self._check_call(model, ckpt_path)
        bound_step(model, "predict")
        with self._call(model, "predict") as call:
            call.set_up_data(dataloaders)
            loaders = arguments.loaders_from(dataloaders, model, "predict_dataloader", "prediction", required=True)
            feeds = call.open_feeds(loaders, "prediction")
            outputs = predict(self._build_run(call), feeds)
        return outputs[0] if len(outputs) == 1 else outputs

    def full_state_dict(self) -> dict[str, Any]:
        """Call on all ranks. Rank 0 gets a copy of the plain `state_dict()`, whole and on the CPU; others get `{}`."""
        if self._engine is None:
            raise ConfigurationError("This Trainer has no model yet. Call fit, validate, test or predict first.")
        return self._engine.full_state_dict()

    def connect(self) -> None:
        """Start or join the ranks now, for code that needs `torch.distributed` or `seed` before the first call."""
        self._locate(None)
        self._connect()

    @property
    def global_step(self) -> int:
        """The updates so far, dropped ones included."""
        return self._progress.global_step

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

    def _locate(self, model: Module | None) -> None:
        # Again for each call: a process group may have appeared, or another Trainer may share the strategy.
        self._job = self.strategy.adopt(self._for_strategy, self._settings, model)

    def _connect(self) -> Communicator:
        comm = self.strategy.connect(self._job, self._settings)
        if self.seed is None:
            self.seed = comm.broadcast_object(torch.initial_seed())
        return comm

    def _check_call(self, given: Module, ckpt_path: str | None) -> Module:
        if self._busy:
            raise arguments.refuse_nested_call()
        model = arguments.users_module(given)
        if ckpt_path is not None:
            raise arguments.refuse_checkpoints(f"ckpt_path={ckpt_path!r}")
        self._locate(model)
        self.strategy.is_strict(model)
        return model

    @contextmanager
    def _call(self, model: Module, name: str) -> Iterator[Call]:
        comm = self._connect()
        if model is not self.model:
            self._engine = None
        self.model, self._busy = model, True
        try:
            with Call(
                self, model, name, comm, dataclasses.replace(self._settings, seed=self.seed), self._progress
            ) as call:
                yield call
        finally:
            self._busy = False

    def _build_run(self, call: Call) -> Run:
        run = call.build_run()
        self._engine = run.engine
        return run

    def _training_data(self, model: Module, given: Loaders) -> tuple[Iterable[Any], int]:
        loader, *more = arguments.loaders_from(given, model, "train_dataloader", "training", required=True)
        if more:
            raise ConfigurationError(
                "fit takes one training loader, not a list. Join the datasets with ConcatDataset, or pass an "
                "iterable that draws from each."
            )
        return loader, self._settings.micro_batches_per_update(batch_size_of(loader), self.data_world_size)

    def _set_validation_data(self, model: Module, given: Loaders) -> None:
        self.val_dataloaders = arguments.loaders_from(given, model, "val_dataloader", "validation", required=False)
        if self.val_dataloaders:
            bound_step(model, "validation")
        for name in "val_check_interval", "check_val_every_n_epoch":
            if not self.val_dataloaders and getattr(self._settings, name) is not None:
                raise ConfigurationError(f"{name} is set, but fit has no validation data. Pass some, or leave it out.")

    def _evaluate(
        self, stage: Literal["validation", "test"], model: Module, given: Loaders, ckpt_path: str | None
    ) -> list[dict[str, float]]:
        model = self._check_call(model, ckpt_path)
        bound_step(model, stage)
        name, method = ("validate", "val_dataloader") if stage == "validation" else ("test", "test_dataloader")
        with self._call(model, name) as call:
            call.set_up_data(given)
            feeds = call.open_feeds(arguments.loaders_from(given, model, method, stage, required=True), stage)
            run = self._build_run(call)
            self.log_dir = call.start_loggers(run, self.log_dir)
            results = evaluate(run, stage, feeds)
            if call.display is not None:
                headings = ["value"] if len(results) == 1 else [f"loader {i}" for i in range(len(results))]
                call.display.show_table(f"Results of {name}:", dict(zip(headings, results, strict=True)))
        return results
