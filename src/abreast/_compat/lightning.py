"""What Lightning keeps to itself. Nothing here imports it, since it comes as two packages."""

import sys
from typing import Any, TypeAlias

from abreast._compat.views import View, private

Trainer: TypeAlias = Any
TESTED_VERSION = "2.6"
# What the adapter wraps: the owner's path in the package, and the name in it.
WRAPPED = {
    "fit_loop": ("loops._FitLoop", "run"),
    "evaluation_loop": ("loops._EvaluationLoop", "run"),
    "prediction_loop": ("loops._PredictionLoop", "run"),
    "should_accumulate": ("loops._TrainingEpochLoop", "_should_accumulate"),
    "evaluation_epoch_end": ("loops._EvaluationLoop", "_on_evaluation_epoch_end"),
    "evaluation_end": ("loops._EvaluationLoop", "_on_evaluation_end"),
    "training_fetcher": ("loops.fit_loop", "_select_data_fetcher"),
    "evaluation_fetcher": ("loops.evaluation_loop", "_select_data_fetcher"),
    "prediction_fetcher": ("loops.prediction_loop", "_select_data_fetcher"),
    "configure_model": ("trainer.call", "_call_configure_model"),
    "check_compiled": ("trainer.trainer", "_verify_strategy_supports_compile"),
    "signal_handlers": ("trainer.connectors.signal_connector._SignalConnector", "register_signal_handlers"),
    "choose_checkpoint": ("trainer.connectors.checkpoint_connector._CheckpointConnector", "_select_ckpt_path"),
    "log": ("trainer.connectors.logger_connector.result._ResultCollection", "log"),
}


class PackageInternals(View):
    """Of `lightning.pytorch` or `pytorch_lightning`."""

    call_strategy_hook = private("trainer.call._call_strategy_hook")
    without_gradients = private("loops.utilities._no_grad_context")
    set_sampler_epoch = private("loops.fit_loop._set_sampler_epoch")
    TunerExit = private("utilities.exceptions._TunerExitException")
    RateFinderCallback = private("tuner.lr_finder._LRCallback")
    ClosureResult = private("loops.optimization.automatic.ClosureResult")


class TrainerInternals(View):
    logs = private("_logger_connector")
    is_first_batch = private("_logger_connector._first_loop_iter")
    callback_metrics = private("_logger_connector._callback_metrics")
    logged_metrics = private("_logger_connector._logged_metrics")
    results = private("_results")
    training_results = private("fit_loop.epoch_loop._results")
    replaces_samplers = private("_accelerator_connector.use_distributed_sampler")
    training_loader = private("fit_loop._combined_loader")
    loader_states_to_load = private("fit_loop._combined_loader_states_to_load")
    batches_that_stepped = private("fit_loop.epoch_loop._batches_that_stepped")
    skips_backward = private("fit_loop._skip_backward")
    has_had_last_batch = private("fit_loop.epoch_loop._num_ready_batches_reached")
    validates_this_epoch = private("fit_loop.epoch_loop._should_check_val_epoch")
    validates_now = private("fit_loop.epoch_loop._should_check_val_fx")
    validation_time_interval = private("_val_check_time_interval")
    save_loggers_if_stopping = private("fit_loop.epoch_loop._save_loggers_on_train_batch_end")
    training_arguments = private("fit_loop.epoch_loop._build_kwargs")
    wrapped_optimizers = private("strategy._lightning_optimizers")
    launcher = private("strategy._launcher")


class ModuleInternals(View):
    before_batch_transfer = private("_on_before_batch_transfer")

    def enter_hook(self, name: str | None) -> str | None:
        """Set the name from which `self.log` takes its defaults, past the slow `__setattr__`. Gives the last one."""
        attributes = vars(self.target)
        outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
        return outer  # type: ignore[no-any-return]


class EvaluationInternals(View):
    """Of the loop for validation or test."""

    loader = private("_combined_loader")
    is_sequential = private("_is_sequential")
    step = private("_evaluation_step")
    end_loader = private("_store_dataloader_outputs")
    batches_seen = private("_seen_batches_per_dataloader")
    has_run = private("_has_run")


class PredictionInternals(View):
    loader = private("_combined_loader")
    step = private("_predict_step")
    predictions = private("_predictions")


class ResultInternals(View):
    """Of a logged name's entry in a result collection, or of a torchmetrics object."""

    step_value = private("_forward_cache")


class FinderInternals(View):
    """Of `LearningRateFinder` and `BatchSizeFinder`."""

    ends_the_call = private("_early_exit")


class StrategyInternals(View):
    """Of Lightning's `DDPStrategy`."""

    start_method = private("_start_method")
    comm_hook = private("_ddp_comm_hook")
    comm_state = private("_ddp_comm_state")
    comm_wrapper = private("_ddp_comm_wrapper")
    options = private("_ddp_kwargs")


class LoaderInternals(View):
    """Of a `CombinedLoader`."""

    mode = private("_mode")

    def allow_length(self) -> None:
        """It has no length until it has an iterator. Give it one that has not started its loaders."""
        combined = self.target
        modes = sys.modules[next(c for c in type(combined).__mro__ if c.__name__ == "CombinedLoader").__module__]
        combined._iterator = modes._SUPPORTED_MODES[combined._mode]["iterator"](combined.flattened, combined.limits)
