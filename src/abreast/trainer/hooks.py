"""The hooks that a Module may define, and the table that a run calls them through."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from abreast.loggers.base import Span
from abreast.session import SessionCore


class Hooks:
    """Each hook's listeners, found once for a call. `owners` has those of each callback, and then the model's."""

    def __init__(self, session: SessionCore, owners: Iterable[Mapping[str, Callable[..., Any]]] = ()) -> None:
        self._session = session
        self._listeners: dict[str, list[Callable[..., Any]]] = {}
        for owner in owners:
            for name, listener in owner.items():
                self._listeners.setdefault(name, []).append(listener)

    def has(self, name: str) -> bool:
        return name in self._listeners

    def __call__(self, name: str, *args: Any) -> None:
        """Call a hook on this rank only, with its random state as it is. Batch hooks are called this way."""
        for listener in self._listeners.get(name, ()):
            listener(*args)

    def on_all_ranks(self, name: str, *args: Any) -> None:
        """Call a hook that all ranks run, from the same random state on each."""
        if name in self._listeners:
            self._session.call_on_all_ranks(name, self, name, *args)

    def report(self, span: Span, metrics: dict[str, float]) -> None:
        self._session.report(span, metrics)
        self.on_all_ranks("on_report", span, metrics)


class ModuleHooks:
    """`Callback`'s hooks, without their first two arguments. They run after the callbacks' own."""

    def setup(self, stage: str) -> None:
        """Called at the start of each Trainer call, before `configure_model`. `stage` is its name, such as "fit"."""

    def teardown(self, stage: str) -> None:
        """Called at the end of each Trainer call. `stage` is its name, such as "fit"."""

    def on_fit_start(self) -> None:
        """Called when a fit starts, once the model is on its devices."""

    def on_fit_end(self) -> None:
        """Called when a fit ends, after `on_train_end`."""

    def on_train_start(self) -> None:
        """Called before the first update of a fit, also in a resumed run."""

    def on_train_end(self) -> None:
        """Called after the last update and validation of a fit."""

    def on_train_epoch_start(self) -> None:
        """Called before each training epoch."""

    def on_train_epoch_end(self) -> None:
        """Called after each training epoch and its validation. Its metrics are in `trainer.callback_metrics`."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Called before `training_step`, only on the rank that runs this micro-batch."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after a micro-batch's backward, on its rank. The last call of an update follows the optimizer step."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Called on every rank, when `.grad` holds the update's reduced and unclipped gradient."""

    def on_update_end(self) -> None:
        """Called on every rank after each update, once `global_step` has counted it."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add your own keys to `checkpoint`. Only rank 0's are saved."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Read back the keys that `on_save_checkpoint` added."""

    def on_validation_start(self) -> None:
        """Called when a validation starts."""

    def on_validation_epoch_start(self) -> None:
        """Called after `on_validation_start`, before the first batch."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `validation_step`, only on the rank that runs this batch."""

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called with the output of `validation_step`, only on the rank that ran this batch."""

    def on_validation_epoch_end(self) -> None:
        """Called after the last batch, before `on_validation_end`."""

    def on_validation_end(self) -> None:
        """Called when a validation ends."""

    def on_test_start(self) -> None:
        """Called when a test starts."""

    def on_test_epoch_start(self) -> None:
        """Called after `on_test_start`, before the first batch."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `test_step`, only on the rank that runs this batch."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called with the output of `test_step`, only on the rank that ran this batch."""

    def on_test_epoch_end(self) -> None:
        """Called after the last batch, before `on_test_end`."""

    def on_test_end(self) -> None:
        """Called when a test ends."""

    def on_predict_start(self) -> None:
        """Called when prediction starts."""

    def on_predict_epoch_start(self) -> None:
        """Called after `on_predict_start`, before the first batch."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called before `predict_step`, only on the rank that runs this batch."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Called with the output of `predict_step`, only on the rank that ran this batch."""

    def on_predict_epoch_end(self) -> None:
        """Called after the last batch, before `on_predict_end`."""

    def on_predict_end(self) -> None:
        """Called when prediction ends."""
