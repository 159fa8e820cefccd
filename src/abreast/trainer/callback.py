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
    """Override the hooks that you need. All but the batch hooks run on every rank."""

    # False leaves it out of `fast_dev_run`, `check` and the finders, which save nothing and end at their own time.
    runs_in_trials = True
    # True where it takes the outputs of `predict`, which then need not keep them.
    consumes_predictions = False
    # The names of its methods that look like hooks, and that something other than the Trainer calls.
    extra_hooks: tuple[str, ...] = ()

    @property
    def state_key(self) -> str:
        """Its state's name in a checkpoint. Callbacks that share one are told apart by their order."""
        return type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints are to hold of this callback. Rank 0's is saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        """Before `configure_model`. `stage` is "fit", "validate", "test" or "predict"."""

    def teardown(self, trainer: Trainer, module: Module, stage: str) -> None: ...

    def on_fit_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_fit_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_train_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_train_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_train_epoch_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_train_epoch_end(self, trainer: Trainer, module: Module) -> None:
        """After the epoch's validation, with its metrics in `trainer.callback_metrics`."""

    def on_train_batch_start(self, trainer: Trainer, module: Module, batch: Any, batch_idx: int) -> None:
        """Only on the rank that runs this micro-batch."""

    def on_train_batch_end(self, trainer: Trainer, module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Only on the rank that ran this micro-batch; for its last of an update, after the optimizer step."""

    def on_before_optimizer_step(self, trainer: Trainer, module: Module, optimizer: Optimizer) -> None:
        """On every rank, with the whole update's unclipped gradient in place."""

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        """On every rank, once for each `global_step`."""

    def on_sanity_check_start(self, trainer: Trainer, module: Module) -> None:
        """Around the validation that `num_sanity_val_steps` asks for."""

    def on_sanity_check_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_validation_abort(self, trainer: Trainer, module: Module) -> None:
        """In place of the end hooks, where a signal cuts a validation short. A checkpoint follows."""

    def on_validation_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_validation_epoch_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_validation_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_validation_epoch_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_validation_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_test_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_test_epoch_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_test_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_test_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_test_epoch_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_test_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_predict_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_predict_epoch_start(self, trainer: Trainer, module: Module) -> None: ...

    def on_predict_batch_start(
        self, trainer: Trainer, module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None: ...

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        module: Module,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None: ...

    def on_predict_epoch_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_predict_end(self, trainer: Trainer, module: Module) -> None: ...

    def on_step_report(self, trainer: Trainer, module: Module, metrics: dict[str, float]) -> None:
        """Add figures, the same on every rank, to the report on the latest steps."""

    def on_report(self, trainer: Trainer, module: Module, span: Span, metrics: Mapping[str, float]) -> None:
        """New global metrics, for the latest "steps", a training "epoch", a "validation" or a "test"."""

    def on_save_checkpoint(self, trainer: Trainer, module: Module, checkpoint: dict[str, Any]) -> None:
        """Add your own keys. Rank 0's are saved."""

    def on_load_checkpoint(self, trainer: Trainer, module: Module, checkpoint: dict[str, Any]) -> None: ...

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        """The call is ending in an error. Other ranks may be gone, so make no collective calls."""
