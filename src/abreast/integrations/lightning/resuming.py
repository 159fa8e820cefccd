"""Running `on_train_epoch_start` again in a run that is resumed in the middle of that epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch

from abreast.integrations.lightning.call import Call


@contextmanager
def effects_undone(call: Call) -> Iterator[None]:
    """Put back what the checkpoint has restored, since that includes what these hooks did the first time."""
    trainer, module = call.trainer, call.module
    empty = call.pl.Callback.on_train_epoch_start
    hooks = {each: getattr(each.on_train_epoch_start, "__func__", None) for each in trainer.callbacks}
    own = [each for each, hook in hooks.items() if hook is not empty and not _is_lightnings(each, call)]
    if not own and not call.hooks.is_defined("on_train_epoch_start"):
        yield
        return
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*module.parameters(), *module.buffers())]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    options = [deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    stateful = [*own, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    states = [deepcopy(each.state_dict()) for each in stateful]
    yield
    with torch.no_grad():
        for tensor, value in tensors:
            tensor.copy_(value)
    for group, saved in zip(groups, options, strict=True):
        group.update(saved)
    for each, state in zip(stateful, states, strict=True):
        if state:
            each.load_state_dict(state)


def _is_lightnings(callback: object, call: Call) -> bool:
    return type(callback).__module__.startswith(call.pl.__name__)
