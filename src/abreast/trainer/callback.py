"""The base class of callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from abreast.loggers.base import Span
from abreast.trainer.module import Module

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer


class Callback:
    """The base class of code that the Trainer calls at set points of a run.

    Override the hooks that you need. A batch hook runs only on the rank that has the micro-batch, so it must not call
    a collective. All other hooks run on every rank.

    Examples:
        >>> class PrintEpochs(abreast.callbacks.Callback):
        ...     def on_train_epoch_end(self, trainer, module):
        ...         print("epoch", trainer.current_epoch, "ended at step", trainer.global_step)
        >>> trainer = abreast.Trainer(max_epochs=2, callbacks=[PrintEpochs()], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        epoch 0 ended at step 8
        epoch 1 ended at step 16
    """

    # False leaves it out of `fast_dev_run`, `check` and the finders, which save nothing and end at their own time.
    runs_in_trials = True
    # True if this callback stores the outputs of `predict`, so that the Trainer need not keep them in memory.
    consumes_predictions = False
    # The names of its methods that look like hooks, and that something other than the Trainer calls.
    extra_hooks: tuple[str, ...] = ()

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. Callbacks with the same key are matched by order."""
        return type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints. Only rank 0's is saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, when a fit resumes."""

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        """Called at the start of each Trainer call, before `configure_model`. `stage` is its name, such as "fit"."""

    def teardown(self, trainer: Trainer, module: Module, stage: str) -> None:
        """Called at the end of each Trainer call. `stage` is its name, such as "fit"."""

    def on_fit_start(self, trainer: Trainer, module: Module) -> None:
        """Called when a fit starts, once the model is on its devices."""

    def on_fit_end(self, trainer: Trainer, module: Module) -> None:
        """Called when a fit ends, after `on_train_end`."""

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        """Called before the first update of a fit, also in a resumed run."""

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        """Called after the last update and validation of a fit."""

    def on_train_epoch_start(self, trainer: Trainer, module: Module) -> None:
        """Called before each training epoch."""

    def on_train_epoch_end(self, trainer: Trainer, module: Module) -> None:
        """Called after each training epoch and its validation. Its metrics are in `trainer.callback_metrics`."""

    def on_train_batch_start(self, trainer: Trainer, module: Module, batch: Any, batch_idx: int) -> None:
        """Called before `training_step`, only on the rank that runs this micro-batch."""

    def on_train_batch_end(self, trainer: Trainer, module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after a micro-batch's backward, on its rank. The last call of an update follows the optimizer step."""

    def on_before_optimizer_step(self, trainer: Trainer, module: Module, optimizer: Optimizer) -> None:
        """Called on every rank, when `.grad` holds the update's reduced and unclipped gradient."""

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        """Called on every rank after each update, once `global_step` has counted it."""

    def on_sanity_check_start(self, trainer: Trainer, module: Module) -> None:
        """Called before the validation that `num_sanity_val_steps` asks for."""

    def on_sanity_check_end(self, trainer: Trainer, module: Module) -> None:
        """Called after the validation that `num_sanity_val_steps` asks for."""

    def on_validation_abort(self, trainer: Trainer, module: Module) -> None:
        """Called in place of the end hooks if a signal interrupts a validation. A checkpoint is saved next."""

    def on_validation_start(self, trainer: Trainer, module: Module) -> None:
        """Called when a validation starts."""

    def on_validation_epoch_start(self, trainer: Trainer, module: Module) -> None:
        """Called after `on_validation_start`, before the first batch."""

    def on_validation_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `validation_step`, only on the rank that runs this batch."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called with the output of `validation_step`, only on the rank that ran this batch."""

    def on_validation_epoch_end(self, trainer: Trainer, module: Module) -> None:
        """Called after the last batch, before `on_validation_end`."""

    def on_validation_end(self, trainer: Trainer, module: Module) -> None:
        """Called when a validation ends."""

    def on_test_start(self, trainer: Trainer, module: Module) -> None:
        """Called when a test starts."""

    def on_test_epoch_start(self, trainer: Trainer, module: Module) -> None:
        """Called after `on_test_start`, before the first batch."""

    def on_test_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `test_step`, only on the rank that runs this batch."""

    def on_test_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called with the output of `test_step`, only on the rank that ran this batch."""

    def on_test_epoch_end(self, trainer: Trainer, module: Module) -> None:
        """Called after the last batch, before `on_test_end`."""

    def on_test_end(self, trainer: Trainer, module: Module) -> None:
        """Called when a test ends."""

    def on_predict_start(self, trainer: Trainer, module: Module) -> None:
        """Called when prediction starts."""

    def on_predict_epoch_start(self, trainer: Trainer, module: Module) -> None:
        """Called after `on_predict_start`, before the first batch."""

    def on_predict_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Called before `predict_step`, only on the rank that runs this batch."""

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Called with the output of `predict_step`, only on the rank that ran this batch."""

    def on_predict_epoch_end(self, trainer: Trainer, module: Module) -> None:
        """Called after the last batch, before `on_predict_end`."""

    def on_predict_end(self, trainer: Trainer, module: Module) -> None:
        """Called when prediction ends."""

    def on_step_report(self, trainer: Trainer, module: Module, metrics: dict[str, float]) -> None:
        """Called before the latest steps' `metrics` go to the loggers. Add to them, the same on every rank."""

    def on_report(self, trainer: Trainer, module: Module, span: Span, metrics: Mapping[str, float]) -> None:
        """Called with the reduced metrics of the latest "steps", a training "epoch", a "validation" or a "test"."""

    def on_save_checkpoint(self, trainer: Trainer, module: Module, checkpoint: dict[str, Any]) -> None:
        """Add your own keys to `checkpoint`. Only rank 0's are saved."""

    def on_load_checkpoint(self, trainer: Trainer, module: Module, checkpoint: dict[str, Any]) -> None:
        """Read back the keys that `on_save_checkpoint` added."""

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        """Called when the Trainer call ends in an error. Other ranks may be gone, so call no collective."""
