"""The hooks, flags and fused kernels of torch's optimizers, and what schedulers put on an optimizer."""

from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def mark_as_schedulers_wrapper(step: object) -> None:
    """Keeps a scheduler from warning that its wrapper of `optimizer.step` has been replaced."""
    vars(step)["_wrapped_by_lr_sched"] = True


def is_schedulers_wrapper(function: object) -> bool:
    """torch's schedulers wrap the optimizer's `step`, to see that it is called."""
    return getattr(getattr(function, "__code__", None), "co_filename", "") == lr_scheduler.__file__


def is_step_observed(optimizer: Optimizer, known_hooks: int) -> bool:
    """Whether a profiler, a global hook, or any but that many hooks of its own would see a call of `step`."""
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    is_global = _global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch.autograd._profiler_enabled()
    return hooks != known_hooks or bool(is_global)


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False if its class has never gone through `Optimizer.__init__`, which makes `step` call the hooks."""
    return hasattr(type(optimizer).step, "hooked")


def run_post_hook_first(optimizer: Any, handle: RemovableHandle) -> None:
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def is_hook_table(name: object) -> bool:
    """Whether an optimizer's attribute of this name holds hooks."""
    return isinstance(name, str) and name.startswith("_optimizer_") and name.endswith("_hooks")
