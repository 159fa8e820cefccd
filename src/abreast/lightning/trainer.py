"""The Trainer, with Lightning's arguments."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch

import abreast.callbacks
from abreast._compat.modules import unwrap_compiled
from abreast.checkpoint.folder import Location
from abreast.errors import ConfigurationError, require_choice, require_count, warn
from abreast.integrations.lightning.names import precision_named
from abreast.lightning import arguments, callbacks, hooks, loggers
from abreast.lightning.attributes import Attributes
from abreast.lightning.checkpoints import followed, is_lightnings
from abreast.lightning.ckpt_import import CkptImport
from abreast.lightning.data import Sources, defines
from abreast.lightning.module import BACKWARD_HOOKS, LightningModule
from abreast.lightning.state import LightningState
from abreast.lightning.strategy_shim import add_collectives_to_strategy
from abreast.lightning.task import LightningTask
from abreast.loggers import JSONLinesLogger, Logger
from abreast.session.run_config import instances
from abreast.trainer.arguments import refuse_nested_call
from abreast.trainer.datamodule import DataModule
from abreast.trainer.task import Task

_EPOCHS_BY_DEFAULT = 1000
_OF_THE_CORE = set(inspect.signature(Attributes.__init__).parameters)
# The engine owns these, so that they are right under every strategy.
_REFUSED_HOOKS = {
    "backward": "Use manual optimization.",
    "optimizer_zero_grad": "Remove it: gradients are always set to None.",
    "training_epoch_end": "Use on_train_epoch_end.",
    "validation_epoch_end": "Use on_validation_epoch_end.",
    "test_epoch_end": "Use on_test_epoch_end.",
}


class Trainer(Attributes):
    """Abreast's Trainer with Lightning's arguments, defaults and hooks.

    Args:
        accelerator: The kind of device, such as "cpu" or "gpu".
        strategy: A strategy's name, Lightning's or Abreast's, or a Strategy object.
        devices: How many on each node, or their indices.
        num_nodes: The number of machines.
        precision: Such as "bf16-mixed", or an older spelling such as 16.
        logger: One logger or several, or False for none.
        callbacks: One callback or several.
        fast_dev_run: Run only this many batches, and write nothing.
        max_epochs: Stop after this many epochs. With no other limit, 1000.
        min_epochs: Do not stop early before this many epochs.
        max_steps: Stop after this many updates. -1 is no limit.
        min_steps: Do not stop early before this many updates.
        max_time: Stop after this time, as for `Timer`.
        limit_val_batches: Validate only this many batches, or this fraction of them.
        val_check_interval: Validate every this many batches, or this fraction of an epoch.
        check_val_every_n_epoch: Validate every this many epochs.
        num_sanity_val_steps: Validate this many batches before training. By default 2, and -1 is all.
        log_every_n_steps: How many updates each report covers. By default, 50.
        enable_checkpointing: False saves no checkpoints.
        enable_progress_bar: False shows no progress.
        enable_model_summary: False shows no table of layers.
        accumulate_grad_batches: The batches in one update on each rank.
        gradient_clip_val: The limit to clip gradients to.
        gradient_clip_algorithm: Clip by "norm" or by "value".
        deterministic: Sets `torch.use_deterministic_algorithms`. "warn" only warns.
        benchmark: Sets `torch.backends.cudnn.benchmark`.
        inference_mode: Accepted, and has no effect.
        use_distributed_sampler: False says that you split the data among the ranks yourself.
        profiler: "pytorch", or an `abreast.callbacks.Profiler`.
        detect_anomaly: Turn on autograd's anomaly detection.
        barebones: Turn off logging, checkpoints, progress, the summary and the sanity check by default.
        plugins: A strategy, as older versions of Lightning took it.
        default_root_dir: Where logs and checkpoints go.
        gpus: The older spelling of `accelerator="gpu"` with `devices`.
        tpu_cores: The older spelling of `accelerator="tpu"` with `devices`.
        num_processes: The older spelling of `accelerator="cpu"` with `devices`.
        replace_sampler_ddp: The older name of `use_distributed_sampler`.
        **others: The other arguments of `abreast.Trainer`, such as `global_batch_size`.

    Examples:
        >>> trainer = L.Trainer(max_epochs=2, global_batch_size=16, enable_progress_bar=False)
        >>> trainer.fit(LitRegression(), loader)
        >>> trainer.global_step
        8
    """

    def __init__(
        self,
        *,
        accelerator: str | None = "auto",
        strategy: Any = "auto",
        devices: list[int] | str | int | None = "auto",
        num_nodes: int | None = None,
        precision: str | int | None = None,
        logger: Any = None,
        callbacks: Any = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int | None = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_val_batches: int | float | None = None,
        val_check_interval: int | float | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Any = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Any = None,
        default_root_dir: str | os.PathLike[str] | None = None,
        gpus: list[int] | str | int | None = None,
        tpu_cores: int | None = None,
        num_processes: int | None = None,
        replace_sampler_ddp: bool = True,
        **others: Any,
    ) -> None:
        known = [*_OF_THE_CORE, *inspect.signature(Trainer.__init__).parameters]
        arguments.refuse_the_rest({name: value for name, value in others.items() if name not in _OF_THE_CORE}, known)
        for name, count in ("min_epochs", min_epochs), ("min_steps", min_steps):
            require_count(name, count, 0)
        require_count("accumulate_grad_batches", accumulate_grad_batches)
        require_choice("gradient_clip_algorithm", gradient_clip_algorithm or "norm", ("norm", "value"))
        counts = {"gpus": gpus, "tpu_cores": tpu_cores, "num_processes": num_processes}
        accelerator, devices, strategy = arguments.hardware(accelerator, devices, strategy, plugins, counts)
        shows = {"enable_checkpointing": enable_checkpointing, "enable_progress_bar": enable_progress_bar}
        shows = {name: not barebones if value is None else value for name, value in shows.items()}
        given = _callbacks(callbacks, shows, not barebones if enable_model_summary is None else enable_model_summary)
        given += [*_timer(max_time, given), *arguments.profiler_named(profiler)]
        folders = [each.dirpath for each in given if getattr(each, "dirpath", None)]
        root = default_root_dir or next(iter(folders), None)
        has_end = max_epochs is not None or max_steps not in (None, -1) or max_time is not None
        sanity = 2 * (not barebones) if num_sanity_val_steps is None else num_sanity_val_steps
        self.lightning_state = LightningState(use_distributed_sampler and replace_sampler_ddp, detect_anomaly)
        if others.get("limit_train_batches") == 0:
            self.lightning_state.trains, others["limit_train_batches"] = False, None
        super().__init__(
            accelerator=accelerator,
            strategy=strategy,
            devices=devices or "auto",
            num_nodes=num_nodes,
            precision=precision_named(precision),
            logger=_loggers(False if barebones and logger is None else logger, default_root_dir or "."),
            callbacks=given,
            fast_dev_run=fast_dev_run,
            max_epochs=max_epochs if has_end else _EPOCHS_BY_DEFAULT,
            max_steps=max_steps,
            limit_val_batches=0 if limit_val_batches == 0 else limit_val_batches,
            num_sanity_val_steps=2**62 if sanity == -1 else sanity,
            log_every_n_steps=log_every_n_steps or 50,
            accumulate_grad_batches=None if accumulate_grad_batches == 1 else accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val or None,
            default_root_dir=root,
            enable_checkpointing=shows["enable_checkpointing"],
            enable_progress_bar=bool(shows["enable_progress_bar"]),
            **arguments.pace(val_check_interval, check_val_every_n_epoch, accumulate_grad_batches),
            **{name: value for name, value in others.items() if name in _OF_THE_CORE},
        )
        config = self.run_config
        config.settings = dataclasses.replace(config.settings, val_interval_within_epoch=bool(check_val_every_n_epoch))
        self.min_epochs, self.min_steps, self.fast_dev_run = min_epochs, min_steps, fast_dev_run
        self.gradient_clip_val, self.gradient_clip_algorithm = (
            config.settings.gradient_clip_val,
            gradient_clip_algorithm,
        )
        if fast_dev_run:
            self.loggers = [loggers.DummyLogger()]
        if deterministic is not None:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
        if benchmark is not None or deterministic:
            torch.backends.cudnn.benchmark = bool(benchmark)
        add_collectives_to_strategy(self)

    def fit(  # type: ignore[override]
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """`weights_only` is torch.load's, for one of Lightning's files."""
        if not self.lightning_state.trains:
            warn("With limit_train_batches=0, fit does nothing.")
            self.model = model
            return
        self.lightning_state.wants_to_stop = False
        with self._bridged(
            model, datamodule, ckpt_path, weights_only, train=train_dataloaders, val=val_dataloaders
        ) as (data, path):
            super().fit(model, data, ckpt_path=path)

    def validate(self, model: Any = None, dataloaders: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().validate, "val", model, dataloaders, *args, **kwargs)

    def test(self, model: Any = None, dataloaders: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._run(super().test, "test", model, dataloaders, *args, **kwargs)

    def predict(  # type: ignore[override]
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        predict = super().predict
        outputs: list[Any] = self._run(
            lambda *given: predict(*given, return_predictions=return_predictions),
            *("predict", model, dataloaders, ckpt_path, True, datamodule, weights_only),
        )
        # Several calls with dropout left on are a way to sample.
        self._prediction_draw += 1
        return None if return_predictions is False else outputs

    def save_checkpoint(self, filepath: Location, weights_only: bool | None = None) -> None:
        """Writes a folder of that name."""
        if weights_only:
            warn("A checkpoint always holds the optimizers too. For the weights alone, use `abreast export`.")
        super().save_checkpoint(filepath)

    def _run(
        self,
        call: Callable[..., Any],
        name: str,
        model: Any,
        dataloaders: Any,
        ckpt_path: Location | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        if model is None:
            if (model := self.model) is None:
                raise ConfigurationError("This Trainer has run no model yet. Pass one.")
            if ckpt_path is None and (policy := self.checkpoint_callback) is not None:
                ckpt_path = policy.best_model_path or None
        if datamodule is None and dataloaders is None and model is self.model:
            datamodule = self.datamodule
        self._shows_results = verbose
        with self._bridged(model, datamodule, ckpt_path, weights_only, **{name: dataloaders}) as (data, path):
            return call(model, data, path)

    @contextmanager
    def _bridged(
        self,
        given: Any,
        datamodule: DataModule | None,
        ckpt_path: Location | None,
        weights_only: bool | None,
        **loaders: Any,
    ) -> Iterator[tuple[DataModule, Location | None]]:
        model = _lightning_module(given)
        if model.current_session is not None:
            raise refuse_nested_call()
        if isinstance(first := next(iter(loaders.values())), Sources):
            # `abreast check` has stopped this call once already.
            datamodule, loaders = first.datamodule, first.given
        elif isinstance(first, DataModule):
            datamodule, loaders = first, dict.fromkeys(loaders)
        if datamodule is not None and any(each is not None for each in loaders.values()):
            raise ConfigurationError("Pass loaders or a datamodule, not both.")
        self.datamodule, self.ckpt_path = datamodule, ckpt_path
        added = instances("configure_callbacks", model.configure_callbacks(), abreast.callbacks.Callback)
        own = [*(each for each in self.callbacks if type(each) not in map(type, added)), *added]
        owners = [(model, LightningModule), *((each, callbacks.Callback) for each in own)]
        self.lightning_state.follows_backward, self.lightning_state.follows_checkpoints = (
            any(defines(owner, base, name) for owner, base in owners for name in names)
            for names in (BACKWARD_HOOKS, ("on_save_checkpoint", "on_load_checkpoint"))
        )
        clips = self.gradient_clip_algorithm == "value" or defines(
            model, LightningModule, "configure_gradient_clipping"
        )
        self.run_config.settings = dataclasses.replace(
            self.run_config.settings, gradient_clip_val=None if clips else self.gradient_clip_val
        )
        is_file = ckpt_path is not None and is_lightnings(ckpt_path)
        before = [
            hooks.Preparation(),
            *([CkptImport(ckpt_path, weights_only)] if is_file and ckpt_path is not None else []),
            *([hooks.StateDictForHooks()] if self.lightning_state.follows_checkpoints else []),
            *([hooks.BackwardEnd()] if self.lightning_state.follows_backward else []),
            *([hooks.OwnClipping()] if clips else []),
            *([hooks.OwnStep()] if defines(model, LightningModule, "optimizer_step") else []),
        ]
        self.callbacks = [*before, *own, *([hooks.Minimum()] if self.min_epochs or self.min_steps else [])]
        if ckpt_path == "best" and self.checkpoint_callback is not None:
            ckpt_path = self.checkpoint_callback.best_model_path or ckpt_path
        try:
            yield Sources(self, datamodule, **loaders), None if is_file or ckpt_path is None else followed(ckpt_path)
        finally:
            self.callbacks = own

    def task_for(self, model: Any) -> Task:
        return LightningTask(_lightning_module(model), unwrap_compiled(model)[1], self)

    def _loggers_for_call(self) -> list[Logger]:
        for logger in self.loggers:
            if isinstance(logger, loggers.Logger):
                logger.run_by = self
        # The last is for `abreast report`.
        return [*self.loggers, JSONLinesLogger()] if self.loggers and not self.fast_dev_run else []


def _lightning_module(given: Any) -> LightningModule:
    inner = unwrap_compiled(given)[0]
    if not isinstance(inner, LightningModule):
        raise ConfigurationError(f"{type(inner).__name__} is not a subclass of abreast.lightning.LightningModule.")
    for name, advice in _REFUSED_HOOKS.items():
        if inspect.isfunction(getattr(type(inner), name, None)):
            raise ConfigurationError(f"{type(inner).__name__}.{name} is not supported. {advice}")
    return inner


def _callbacks(given: Any, shows: dict[str, Any], summarises: bool) -> list[Any]:
    for item in given if isinstance(given, list | tuple) else [given]:
        _refuse_lightnings_own(item, "callbacks")
    found = instances("callbacks", given, abreast.callbacks.Callback)
    if any(isinstance(each, callbacks.TQDMProgressBar) and not each.refresh_rate for each in found):
        shows["enable_progress_bar"] = False
    if summarises and not any(isinstance(each, abreast.callbacks.ModelSummary) for each in found):
        found.append(callbacks.ModelSummary())
    if shows["enable_checkpointing"] and not any(isinstance(e, abreast.callbacks.ModelCheckpoint) for e in found):
        found.append(callbacks.ModelCheckpoint())
    return found


def _timer(max_time: Any, given: list[Any]) -> list[Any]:
    if max_time is not None and any(isinstance(each, callbacks.Timer) for each in given):
        raise ConfigurationError("max_time and the Timer in callbacks both limit the time. Keep one.")
    return [] if max_time is None else [callbacks.Timer(max_time)]


def _loggers(given: Any, root: Any) -> Any:
    for item in given if isinstance(given, list | tuple) else [given]:
        _refuse_lightnings_own(item, "loggers")
    if given is None or given is True:
        if "://" in str(root):
            return loggers.DummyLogger()
        return (loggers.TensorBoardLogger if find_spec("tensorboard") else loggers.CSVLogger)(root)
    return given


def _refuse_lightnings_own(item: object, package: str) -> None:
    if any(kind.__module__.startswith(("lightning.", "pytorch_lightning.")) for kind in type(item).__mro__):
        raise ConfigurationError(
            f"{type(item).__name__} is built on the Lightning that is installed here. Import from "
            f"abreast.lightning.{package} instead, or use Lightning's own Trainer with `abreast run --replace-trainer`."
        )
