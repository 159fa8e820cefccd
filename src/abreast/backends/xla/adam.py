"""Adam and AdamW as XLA's own operation, which is quick to trace and can be skipped on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from abreast._compat.optimizers import mark_as_stepped
from abreast._compat.xla import adam_step, commit_update
from abreast.engine.fused_optimizers import is_wrapped
from abreast.utils.optimizers import parameters_of, wrap_step
from abreast.utils.patching import Patches


def use_device_step(optimizer: Optimizer, patches: Patches) -> bool:
    """If possible, make `step` skip the update when `found_inf` is set, as torch's fused optimizers do."""
    if not suits(optimizer) or is_wrapped(optimizer):
        return False
    wrap_step(optimizer, patches, partial(_step, optimizer))
    return True


def suits(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (Adam, AdamW):
        return False
    for group in optimizer.param_groups:
        is_chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if is_chosen or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"])):
            return False
    # XLA's kernel counts steps in the parameter's type, and 16 bits stop at 256.
    return all(p.device.type == "xla" and p.dtype in (torch.float32, torch.float64) for p in parameters_of(optimizer))


def _step(optimizer: Optimizer, torchs_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "found_inf" not in vars(optimizer):
        return torchs_step(*args, **kwargs)
    mark_as_stepped(optimizer)
    # With the optimizer's hooks round it.
    return Optimizer.profile_hook_step(_step_on_device)(optimizer, *args, **kwargs)


def _step_on_device(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None if closure is None else closure()
    with torch.no_grad():
        for group in optimizer.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            for dtype in dict.fromkeys(parameter.dtype for parameter in stepped):
                _step_some(optimizer, group, [parameter for parameter in stepped if parameter.dtype == dtype])
    return loss


def _step_some(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> None:
    states = [_filled(optimizer.state[parameter], parameter, amsgrad=group["amsgrad"]) for parameter in parameters]
    unused = parameters[0].new_empty(0)
    adam_step(
        vars(optimizer)["found_inf"].to(unused.dtype),
        [state["step"] for state in states],
        parameters,
        [parameter.grad for parameter in parameters],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state.get("max_exp_avg_sq", unused) for state in states],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        use_adamw=group["decoupled_weight_decay"],
        **{name: group[name] for name in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
    )
    for parameter in parameters:
        # The operation writes behind torch's back, and a view that a callback holds would keep the old weights.
        commit_update(parameter)


def _filled(state: dict[str, Any], parameter: Tensor, *, amsgrad: bool) -> dict[str, Any]:
    if not state:
        moments = "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])
        state.update(step=torch.zeros((), device="cpu"), **{name: torch.zeros_like(parameter) for name in moments})
    # A checkpoint gives the count back on the host.
    state["step"] = state["step"].to(parameter.device, parameter.dtype)
    return state
