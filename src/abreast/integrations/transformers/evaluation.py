"""`evaluate` and `predict`: each batch runs on one rank, and the library's own loop then reads all their outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import find_batch_size

from abreast._compat.huggingface_trainer import Trainer, TrainerInternals
from abreast.data.inspection import length_of
from abreast.data.loaders import batch_size_of, shard_loader
from abreast.integrations.lists import GrowingLists
from abreast.integrations.run import Run
from abreast.integrations.transformers.side_metrics import SideMetrics
from abreast.session import SessionCore, Step
from abreast.utils.modes import evaluating
from abreast.utils.nested import moved
from abreast.utils.patching import Patches


def plain(loader: Iterable[Any]) -> Iterable[Any]:
    """The DataLoader under Accelerate's wrapper, which has the sampler that Accelerate has seeded."""
    inner = getattr(loader, "base_dataloader", None)
    return inner if isinstance(inner, DataLoader) else loader


def evaluate(
    trainer: Trainer,
    run: Run,
    loop: Callable[..., Any],
    loader: Iterable[Any],
    check: Callable[[], None] | None,
    **given: Any,
) -> Any:
    """`loop` is the library's `evaluation_loop`, and `given` has its other arguments."""
    session, side_metrics = run.session, SideMetrics(trainer)
    only_loss = given.get("prediction_loss_only")
    only_loss = trainer.args.prediction_loss_only if only_loss is None else only_loss
    lists = GrowingLists(lambda: [trainer], "evaluate", session.comm)
    step = _EvaluationStep(trainer, session, lists, side_metrics, only_loss, given.get("ignore_keys"))
    session.engine.settle()
    sharded = shard_loader(plain(loader), "evaluation", session.comm, session.seeds("evaluation"))
    with (
        closing(sharded),
        closing(Patches()) as patches,
        evaluating(trainer.model),
        torch.no_grad(),
        closing(run.evaluator.stream(sharded, step, check)) as outputs,
    ):
        result = loop(trainer, _Replay(trainer, loader, outputs, lists, side_metrics, patches), **given)
    # The library logs by the model's mode, and goes back to training at the next step.
    trainer.model.eval()
    return result


class _EvaluationStep(Step):
    def __init__(
        self,
        trainer: Trainer,
        session: SessionCore,
        lists: GrowingLists,
        side_metrics: SideMetrics,
        only_loss: bool,
        ignore_keys: Any,
    ) -> None:
        super().__init__(self._run, lambda batch: 1)
        self._trainer, self._session, self._lists, self._side_metrics = trainer, session, lists, side_metrics
        self._predict, self._preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._only_loss, self._ignore_keys = only_loss, ignore_keys

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        return to_device(batch) if isinstance(batch, Mapping) else batch

    def _run(self, batch: Any, index: int) -> Any:
        trainer, rows = self._trainer, find_batch_size(batch)
        self._lists.start_batch()
        with torch.autocast(trainer.args.device.type, enabled=False), self._side_metrics.of_batch() as noted:
            loss, logits, labels = self._predict(trainer.model, batch, self._only_loss, ignore_keys=self._ignore_keys)
            if logits is not None and self._preprocess is not None:
                logits = self._preprocess(logits, labels)
        self._lists.end_batch(index, counts=not self._session.metric_logger.is_suspended)
        # The library counts a batch's rows, and reads no more of it unless the metrics are to get it.
        is_read = "inputs" in trainer.args.include_for_metrics
        return batch if is_read else None if rows is None else torch.empty(rows, 0), (loss, logits, labels), noted


class _Replay:
    """To the library it is a prepared loader, whose batches `prediction_step` has the outputs of."""

    def __init__(
        self,
        trainer: Trainer,
        loader: Any,
        outputs: Iterator[Any],
        lists: GrowingLists,
        side_metrics: SideMetrics,
        patches: Patches,
    ) -> None:
        self._trainer, self._loader, self._outputs, self._side_metrics = trainer, loader, outputs, side_metrics
        self._lists = lists
        self._current: Any = None
        self.dataset = getattr(loader, "dataset", None)
        # By these two, Accelerate cuts the last batch's repeated loss to its number of rows.
        self.end_of_dataloader, self.remainder = False, -1
        patches.set(trainer, "prediction_step", lambda *args, **kwargs: self._current)
        patches.set(trainer, "preprocess_logits_for_metrics", None)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        internals, device = TrainerInternals(self._trainer), self._trainer.args.device
        size = batch_size_of(loader := plain(self._loader))
        drops_last = getattr(getattr(loader, "batch_sampler", None), "drop_last", False)
        internals.add_active_loader(self)
        try:
            upcoming = next(self._outputs, None)
            while upcoming is not None:
                (batch, outputs, noted), upcoming = upcoming, next(self._outputs, None)
                self.end_of_dataloader, self._current = upcoming is None, moved(outputs, device)
                if self.end_of_dataloader and size and not drops_last:
                    self.remainder = (length_of(self.dataset) or find_batch_size(batch) or 0) % size
                self._side_metrics.add(noted)
                yield batch
            self._lists.join()
        finally:
            internals.remove_active_loader(self)
