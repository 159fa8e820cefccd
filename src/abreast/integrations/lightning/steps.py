"""A training micro-batch, with Lightning's hooks around it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast._compat.dtensor import local
from abreast._compat.lightning import ModuleInternals
from abreast.data.batch import GlobalBatch
from abreast.engine.padding import filled
from abreast.errors import ConfigurationError
from abreast.integrations.lightning.call import Call
from abreast.session import Step
from abreast.utils.nested import on_host
from abreast.utils.optimizers import parameters_of


class Update(NamedTuple):
    """A global batch, and its place in the epoch."""

    batch: GlobalBatch
    # How many micro-batches it has on all ranks together.
    size: int
    # The count of the epoch's batches that Lightning is to show once it is done.
    end: int
    is_last: bool


class TrainingStep(Step):
    """Batch hooks run on the rank that has the micro-batch. Its last `on_train_batch_end` follows the optimizer step.

    Hooks may change the weights, the gradients or the learning rate, so a rank with no micro-batch runs them too, on
    another rank's batch, and what they log is dropped.
    """

    name, has_end_hook = "training_step", True

    def __init__(self, call: Call) -> None:
        module, callbacks = call.module, call.pl.callbacks
        self.is_manual, self._own_weights = not module.automatic_optimization, hasattr(module, "batch_weight")
        # Lightning counts every micro-batch alike, whatever its size.
        super().__init__(self._run, module.batch_weight if self._own_weights else lambda batch: 1)
        self._call, self._hooks, self._trainer, self._is_alone = call, call.hooks, call.trainer, call.run.is_alone
        self._loop, self._module = call.trainer.fit_loop.epoch_loop, ModuleInternals(module)
        # These make collectives, save or count all batches, so all ranks call them once for each update.
        self._once_an_update = (
            callbacks.Checkpoint,
            callbacks.Timer,
            *([] if self._is_alone else [callbacks.ProgressBar]),
        )
        self.lists = call.growing_lists("train")
        # Whether this rank has more micro-batches to run before the optimizer steps.
        self.is_accumulating = False
        # Whether `on_train_batch_start` has returned -1, and whether a closure is running the passes again.
        self.has_ended_epoch = self.is_repeating = False

    def start_update(self, update: Update) -> None:
        self._update, self.has_ended_epoch, self.is_repeating = update, False, False
        own = update.batch.micro_batches
        self._first, self._last = (own[0].index, own[-1].index) if own else (-1, -1)
        self._batch: Any = None
        self._outputs: Any = None
        self._loss: Tensor | None = None
        if update.batch.donor_rank is not None:
            padding = filled(update.batch, self._call.session.comm)[0]
            if not own:
                self._first = self._last = self._index = padding.index
                with self._without_trace():
                    self._start_hooks(self._transferred(padding.batch), padding.index)

    def end_passes(self, loss: Tensor | float | None) -> None:
        """All ranks call it before the optimizer step."""
        batch = self._update.batch
        self._call.metrics.place = None
        if batch.donor_rank is not None:
            outputs = self._call.session.comm.broadcast_object(on_host(self._outputs), batch.donor_rank)
            if not batch.micro_batches:
                self._outputs = self._call.session.engine.prepare_batch(outputs)
                with self._without_trace():
                    if loss is not None and not self.is_manual:
                        self._hooks("on_before_zero_grad", self._trainer.optimizers[0])
                        self._hooks("on_after_backward")

    def end_update(self) -> None:
        """This rank's last `on_train_batch_end`."""
        objects, has_batch = self._call.session.metric_logger.objects, bool(self._update.batch.micro_batches)
        finder = self._call.package.RateFinderCallback
        if not self._is_alone and any(isinstance(each, finder) for each in self._trainer.callbacks):
            # It judges a rate by the loss of the update's last micro-batch.
            losses = self._call.session.comm.all_gather_object((self._last, has_batch, on_host(self._outputs)))
            self._outputs = max(losses, key=lambda each: each[:2])[2]
        objects.next_pass()
        objects.in_step = True
        with nullcontext() if has_batch else self._without_trace():
            self._end_hooks()
        objects.in_step = False

    def once_an_update(self) -> None:
        callbacks = [each for each in self._trainer.callbacks if isinstance(each, self._once_an_update)]
        index = self._loop.batch_idx
        self._hooks.of_callbacks("on_train_batch_end", self._outputs, self._batch, index, callbacks=callbacks)
        self._batch = self._outputs = None

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        self._call.metrics.place = index
        return self._transferred(batch)

    def returns_weight(self, output: Any) -> bool:
        return False

    def on_start(self, batch: Any, index: int) -> None:
        self._index, self.is_accumulating = index, index != self._last
        if not self.is_repeating and not self.has_ended_epoch:
            self.lists.start_batch()
            self._start_hooks(batch, index)

    def on_end(self, output: Any, batch: Any, index: int) -> None:
        if self._loss is not None:
            self._after_backward()
        if index != self._last and not self.is_repeating and not self.has_ended_epoch:
            self._loop.batch_progress.increment_processed()
            self._end_hooks()
            self._call.internals.logs.on_batch_end()
            self._loop.batch_progress.increment_completed()

    def _transferred(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._module.before_batch_transfer(batch, dataloader_idx=0)
        return self._trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def _start_hooks(self, batch: Any, index: int) -> None:
        progress, update = self._loop.batch_progress, self._update
        if (of_other_ranks := min(self._index_for_hooks(index), update.end - 1) - progress.current.ready) > 0:
            progress.increment_by(of_other_ranks)
        # The ranks of a manual update run side by side, and must branch alike.
        progress.is_last_batch = update.is_last and (self.is_manual or index == update.end - 1)
        progress.increment_ready()
        self._call.internals.logs.on_batch_start(batch)
        self._batch, self._outputs = batch, None
        if batch is not None:
            self.has_ended_epoch = (
                self._hooks("on_train_batch_start", batch, self._batch_index(self._index_for_hooks(index))) == -1
            )
        if not self.has_ended_epoch:
            progress.increment_started()

    def _end_hooks(self) -> None:
        if self._batch is not None or self._outputs is None:
            callbacks = [each for each in self._trainer.callbacks if not isinstance(each, self._once_an_update)]
            self._call.metrics.place = self._index
            arguments = self._outputs, self._batch, self._batch_index(self._index_for_hooks(self._index))
            self._hooks("on_train_batch_end", *arguments, callbacks=callbacks)
            self._call.metrics.place = None
        if self._update.batch.micro_batches:
            self.lists.end_batch(self._index)

    def _index_for_hooks(self, index: int) -> int:
        """As if each rank had consecutive micro-batches of the update.

        Hooks find an update's end by `(batch_idx + 1) % accumulate_grad_batches == 0`, once on each rank.
        """
        data, ranks = self._call.session.data, self._call.session.comm.topology.data_size
        each, rest = divmod(data.update_size, ranks)
        if ranks == 1 or rest or data.loader.split:
            return index
        start = self._update.end - self._update.size
        slot, rank = divmod(index - start, ranks)
        return start + rank * each + slot

    def _batch_index(self, index: int) -> int:
        data = self._call.session.data
        return index // data.update_size if self.is_manual and not data.loader.split else index

    def _run(self, batch: Any, index: int) -> Tensor | None:
        call, self._loss = self._call, None
        if self.has_ended_epoch or batch is None:
            return self._skipped()
        arguments = call.internals.training_arguments(OrderedDict(), batch, self._batch_index(index))
        if self.is_manual:
            is_padding = call.session.metric_logger.is_suspended
            with self._without_trace() if is_padding else nullcontext():
                self._outputs = self._loop.manual_optimization.run(arguments)
            return None
        returned = call.package.call_strategy_hook(self._trainer, "training_step", *arguments.values())
        loss = returned.get("loss") if hasattr(returned, "get") else returned
        size = call.session.data.update_size
        result = call.package.ClosureResult.from_training_step_output(returned, size)
        if call.internals.skips_backward:
            # Stochastic weight averaging ends with an epoch that only updates BatchNorm's statistics.
            self._outputs = {} if loss is None else result.asdict()
            return None
        if not call.session.metric_logger.is_suspended:
            self._outputs, self._loss = {} if loss is None else result.asdict(), result.closure_loss
            if index == self._first:
                self._zero_gradients(index)
            if loss is not None:
                self._hooks("on_before_backward", result.closure_loss)
        if loss is None:
            return self._skipped()
        # The engine takes the mean over the micro-batches. Lightning divides by K even where there are fewer.
        is_plain_mean = self._own_weights or self._update.size == size
        return loss if is_plain_mean else loss * (self._update.size / size)  # type: ignore[no-any-return]

    def _skipped(self) -> Tensor | None:
        """To Lightning a skipped micro-batch is one whose gradient is 0, which still counts in the mean."""
        if self.is_manual or self._own_weights or self._update.size == 1:
            return None
        return torch.zeros((), device=self._call.session.engine.device, requires_grad=True)

    def _zero_gradients(self, index: int) -> None:
        """The gradients have been cleared already, so a hook that would keep them is refused."""
        optimizer, progress = self._trainer.optimizers[0], self._loop.automatic_optimization.optim_progress
        progress.optimizer.zero_grad.increment_ready()
        self._hooks("on_before_zero_grad", optimizer)
        progress.optimizer.zero_grad.increment_started()
        parameters = parameters_of(optimizer) if self._hooks.is_defined("optimizer_zero_grad") else []
        probes = sorted((each for each in parameters if each.requires_grad), key=Tensor.numel)[:1]
        for probe in probes:
            probe.grad = torch.ones_like(probe)
        self._hooks.of_module("optimizer_zero_grad", self._trainer.current_epoch, index, optimizer)
        for probe in probes:
            if probe.grad is not None and local(probe.grad).any():
                raise self._refusal("optimizer_zero_grad", "keeps gradients", "accumulate_grad_batches")
            probe.grad = None
        progress.optimizer.zero_grad.increment_completed()

    def _after_backward(self) -> None:
        """The engine has run backward. A module's own `backward` gets a copy of the loss, and must only call it."""
        assert self._loss is not None
        loss, self._loss = self._loss, None
        if self._hooks.is_defined("backward"):
            stand_in = loss.detach().requires_grad_()
            self._hooks.of_module("backward", stand_in.clone())
            if stand_in.grad is None or stand_in.grad.item() != 1:
                raise self._refusal("backward", "does not call backward on the loss as it is", "manual optimization")
        self._hooks("on_after_backward")

    def _refusal(self, hook: str, cause: str, way_out: str) -> ConfigurationError:
        name = type(self._call.module).__name__
        return ConfigurationError(f"{name}.{hook} {cause}, which Abreast's loop cannot follow. Use {way_out}.")

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        call = self._call
        self.lists.start_batch()
        with nullcontext() if call.session.metric_logger.is_suspended else call.session.metric_logger.suspended():
            yield
        self.lists.end_batch(None, counts=False)
