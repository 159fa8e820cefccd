"""The callbacks that give a run Lightning's further hooks and options. Each is there only when needed."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from abreast.callbacks import Callback
from abreast.data.inspection import parts_of
from abreast.data.position import has_set_epoch
from abreast.errors import ConfigurationError
from abreast.lightning.attributes import as_lightning
from abreast.lightning.data import DataHooks, defines
from abreast.lightning.state_dict_edits import apply_edits, weights_for_hooks
from abreast.lightning.strategy_shim import add_collectives_to_strategy
from abreast.loggers.base import Span
from abreast.trainer import Trainer
from abreast.trainer.module import Module
from abreast.utils.heartbeat import heartbeat
from abreast.utils.optimizers import parameters_of, wrap_step
from abreast.utils.patching import Patches


class Preparation(Callback):
    """Sets the data up. It is the first callback, since Lightning does this before any other `setup` hook."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        trainer, session = as_lightning(trainer), trainer.require_session()
        data = trainer.datamodule
        add_collectives_to_strategy(trainer)
        trainer.lightning_state.recent.clear()
        if trainer.lightning_state.detects_anomaly:
            session.exit_stack.enter_context(torch.autograd.set_detect_anomaly(True))
        if data is not None:
            data.trainer = trainer
        for owner in (owner for owner in (data, module) if defines(owner, DataHooks, "prepare_data")):
            if (trainer.local_rank if getattr(owner, "prepare_data_per_node", True) else trainer.global_rank) == 0:
                with heartbeat.busy("in prepare_data"):
                    owner.prepare_data()
            session.comm.reduce_values([0])
        _attach(trainer, module, session.exit_stack)
        session.reseed("data setup")
        if data is not None:
            data.setup(stage)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if hasattr(data := as_lightning(trainer).datamodule, "teardown"):
            data.teardown(stage)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(data := as_lightning(trainer).datamodule, "on_exception"):
            data.on_exception(exception)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        for each in trainer.require_session().loaders["test" if as_lightning(trainer).testing else "validation"]:
            for part in filter(has_set_epoch, parts_of(each.loader)):
                if part is not getattr(each.loader, "dataset", each.loader):
                    part.set_epoch(trainer.current_epoch)

    on_test_start = on_validation_start

    def on_report(self, trainer: Trainer, module: Any, span: Span, metrics: Mapping[str, float]) -> None:
        as_lightning(trainer).lightning_state.recent.clear()


def _attach(trainer: Trainer, module: Any, stack: ExitStack) -> None:
    """For this call, callbacks can log, and modules inside the model know the Trainer."""
    patches = stack.enter_context(closing(Patches()))
    for callback in trainer.callbacks:
        for name in (name for name in ("log", "log_dict") if not hasattr(callback, name)):
            patches.set(callback, name, getattr(module, name))
    for inner in module.modules():
        if isinstance(inner, Module) and inner is not module:
            stack.callback(setattr, inner, "trainer", inner.trainer)
            inner.trainer = trainer


class BackwardEnd(Callback):
    """Calls `on_after_backward` before the next hook. The engine runs backward, and gives no call when it ends."""

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        as_lightning(trainer).end_backward()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        as_lightning(trainer).end_backward()


class StateDictForHooks(Callback):
    """Puts the weights in `checkpoint` before the other hooks. `LightningTask` takes their edits out after them."""

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        as_lightning(trainer).lightning_state.given_weights = weights = weights_for_hooks(module)
        checkpoint["state_dict"] = dict(weights)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        # One of Lightning's files comes with its weights, which are loaded afterwards.
        if "pytorch-lightning_version" not in checkpoint:
            apply_edits(checkpoint, weights_for_hooks(module))
            as_lightning(trainer).lightning_state.given_weights = dict(checkpoint["state_dict"])


class OwnClipping(Callback):
    """Clips by value, or as the module says. It hooks the optimizers, so as to follow `on_before_optimizer_step`."""

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        def clip(optimizer: Optimizer, *_: Any) -> None:
            own = as_lightning(trainer)
            module.configure_gradient_clipping(optimizer, own.gradient_clip_val, own.gradient_clip_algorithm)

        for optimizer in trainer.optimizers:
            trainer.require_session().exit_stack.callback(optimizer.register_step_pre_hook(clip).remove)


class OwnStep(Callback):
    """Wraps each of the engine's optimizer steps in the module's `optimizer_step`.

    The forward and backward passes have already run, so the gradients are hidden until the closure is called.
    """

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if not module.automatic_optimization:
            raise ConfigurationError("optimizer_step is not called under manual optimization. Remove it.")
        trainer.require_session().engine.judges_before_stepping = True
        module.optimizers()
        patches = trainer.require_session().exit_stack.enter_context(closing(Patches()))
        for optimizer in trainer.optimizers:
            wrap_step(optimizer, patches, partial(self._step, trainer, optimizer))

    @staticmethod
    def _step(trainer: Trainer, optimizer: Optimizer, step: Callable[..., Any], /) -> None:
        module, has_run = as_lightning(trainer).lightning_module, False
        gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer)}

        def run_closure() -> torch.Tensor:
            nonlocal has_run
            if has_run:
                raise ConfigurationError("optimizer_closure cannot run the model again. Use manual optimization.")
            has_run = True
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            return torch.as_tensor(trainer.require_session().engine.loss)

        def step_once(_: object, /, closure: Callable[[], Any] | None = None) -> Any:
            loss = closure() if closure is not None else None if has_run else run_closure()
            step()
            return loss

        for parameter in gradients:
            parameter.grad = None
        with closing(Patches()) as patches:
            wrap_step(optimizer, patches, step_once)
            module.optimizer_step(trainer.current_epoch, _last_batch_of_update(trainer), optimizer, run_closure)


def _last_batch_of_update(trainer: Trainer) -> int:
    """Lightning's per-rank index of the update's last batch. It is the same on all ranks, so they branch alike."""
    if trainer.data_world_size == 1:
        return int(as_lightning(trainer).lightning_state.batch_index)
    return int(trainer.require_session().data.steps_into_epoch * as_lightning(trainer).accumulate_grad_batches - 1)


class Minimum(Callback):
    """Lets `should_stop` take effect once `min_epochs` and `min_steps` are reached. It is the last callback."""

    def on_update_end(self, trainer: Trainer, module: Any) -> None:
        as_lightning(trainer).stop_if_allowed(trainer.current_epoch)

    def on_report(self, trainer: Trainer, module: Any, span: Span, metrics: Mapping[str, float]) -> None:
        as_lightning(trainer).stop_if_allowed(trainer.current_epoch + (span == "epoch"))
