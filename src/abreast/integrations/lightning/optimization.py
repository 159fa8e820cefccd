"""The optimizer step, which goes through the module's `optimizer_step` and back to the strategy."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from abreast._compat.optimizers import mark_as_schedulers_wrapper
from abreast.engine.reduce.base import values_of
from abreast.integrations.lightning.call import Call
from abreast.integrations.lightning.steps import TrainingStep, Update
from abreast.utils.optimizers import parameters_of
from abreast.utils.patching import PatchedMethod, Patches


class Optimization:
    def __init__(self, call: Call, step: TrainingStep) -> None:
        self._call, self._step, self._run, self._hooks = call, step, call.run, call.hooks
        self._patches = call.session.exit_stack.enter_context(closing(Patches()))
        self._optimizers: list[Optimizer] = []
        self._update: Update | None = None
        self._loss: Tensor | float | None = None
        # How often the closure has been called in this update, by the module and by the optimizer.
        self._passes = self._calls_by_optimizer = 0
        # The gradients, until the closure is called.
        self._hidden: dict[Tensor, Tensor | None] = {}
        self._closure: Callable[[], Any] = lambda: None
        # The limit for the engine to clip to, where no hook could tell that it has not been done yet.
        self._max_norm: float | None = None
        self._clips_later = False

    def use_optimizers(self) -> None:
        """Before each update, since hooks and the Tuner may replace them."""
        optimizers = self._call.trainer.optimizers
        if optimizers == self._optimizers:
            return
        for optimizer in optimizers:
            if not self._step.is_manual and optimizer not in self._optimizers and _may_use_closure(optimizer):
                step = partial(optimizer.step, closure=self._closure_for_optimizer)
                self._patches.set(optimizer, "step", PatchedMethod(step, step))
                mark_as_schedulers_wrapper(optimizer.step)
        self._optimizers = list(optimizers)
        self._run.use_optimizers(optimizers)

    def run_passes(self, update: Update) -> None:
        """Under manual optimization, that includes the optimizer steps."""
        self._update, self._passes, self._hidden = update, 0, {}
        self._step.start_update(update)
        if self._step.is_manual:
            self._call.session.stepper.train_step(update.batch, self._step)
            self._loss = None
        else:
            self._loss = self._run.forward_backward(update.batch, self._step).loss
        self._step.end_passes(self._loss)

    def step_through_module(self) -> None:
        trainer = self._call.trainer
        loop, optimizer = trainer.fit_loop.epoch_loop, self._call.internals.wrapped_optimizers[0]
        progress = loop.automatic_optimization.optim_progress.optimizer.step
        if self._hooks.is_defined("optimizer_step"):
            # It may clear the gradients first, since Lightning makes them in the closure.
            for parameter in parameters_of(optimizer):
                self._hidden[parameter], parameter.grad = parameter.grad, None
        progress.increment_ready()
        self._hooks.of_module(
            "optimizer_step", trainer.current_epoch, loop.batch_idx, optimizer, self._closure_for_module
        )
        progress.increment_completed()
        self._run.count_update()

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **options: Any) -> Any:
        """What `LightningOptimizer.step` leads to."""
        if self._step.is_manual or self._update is None:
            return optimizer.step(closure=partial(self._with_hooks, optimizer, closure), **options)
        self._clips_later = not self._hooks.is_defined("configure_gradient_clipping") and not _may_use_closure(
            optimizer
        )
        loss = self._with_hooks(optimizer, closure)
        max_norm, self._max_norm, self._clips_later = self._max_norm, None, False
        self._closure, self._calls_by_optimizer = partial(self._with_hooks, optimizer, closure), 0
        with closing(Patches()) as patches:
            if options:
                patches.wrap(optimizer, "step", lambda step: step(**options))
            self._run.optimizer_step(optimizer, max_norm)
        return loss

    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        if self._clips_later:
            self._max_norm = limit
        else:
            self._run.clip_now(optimizer, limit)

    @staticmethod
    def clip_by_value(optimizer: Optimizer, limit: float) -> None:
        for values in values_of(parameters_of(optimizer)):
            values.detach().clamp_(-limit, limit)

    def _with_hooks(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss, trainer = closure(), self._call.trainer
        if self._step.is_manual:
            self._hooks("on_before_optimizer_step", optimizer)
            return loss
        if self._hooks.has_listeners("on_before_optimizer_step"):
            with self._run.on_all_ranks("on_before_optimizer_step"):
                self._hooks("on_before_optimizer_step", optimizer)
            self._call.session.engine.rejoin()
        value, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        if value or self._hooks.is_defined("configure_gradient_clipping"):
            self._hooks.of_module(
                "configure_gradient_clipping", optimizer, gradient_clip_val=value, gradient_clip_algorithm=algorithm
            )
        return loss

    def _closure_for_module(self) -> Tensor | None:
        """The passes have run before its first call. A line search calls it again."""
        assert self._update is not None
        if self._passes:
            self._step.is_repeating = True
            with torch.enable_grad():
                self._loss = self._run.forward_backward(self._update.batch, self._step, repeat=self._passes).loss
            self._call.metrics.place = None
        for parameter in list(self._hidden):
            parameter.grad = self._hidden.pop(parameter)
        self._passes += 1
        return self._loss_as_tensor()

    def _closure_for_optimizer(self) -> Any:
        self._calls_by_optimizer += 1
        return self._loss_as_tensor() if self._calls_by_optimizer == 1 else self._closure()

    def _loss_as_tensor(self) -> Tensor | None:
        return None if self._loss is None else torch.as_tensor(self._loss)


def _may_use_closure(optimizer: Optimizer) -> bool:
    """torch's other optimizers only call it once, before they step."""
    return isinstance(optimizer, LBFGS) or not type(optimizer).step.__module__.startswith("torch.optim")
