"""Torch's fused Adam and AdamW, wherever their user has left the choice of kernel open."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from abreast.strategies.gradients import local


class Fusion:
    def __init__(self) -> None:
        self._hooks: dict[Optimizer, list[Any]] = {}

    def apply(self, optimizer: Optimizer) -> None:
        """Again whenever it has got more parameters."""
        # Fused SGD fails on sparse gradients, and on a parameter that gets its first later than the others.
        if type(optimizer) not in (Adam, AdamW):
            return
        for group in optimizer.param_groups:
            if _is_open(group) and all(_suits(p, optimizer.state.get(p, {})) for p in group["params"]):
                group["fused"] = True
                for parameter in filter(optimizer.state.get, group["params"]):
                    state = optimizer.state[parameter]
                    state["step"] = state["step"].to(local(parameter).device, torch.float32)
        if optimizer not in self._hooks and any(group["fused"] for group in optimizer.param_groups):
            before, after = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
            self._hooks[optimizer] = [before(_align_gradients), after(_mark_as_changed)]

    def close(self) -> None:
        for handles in self._hooks.values():
            for handle in handles:
                handle.remove()
        self._hooks.clear()


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW) and all(group["fused"] for group in optimizer.param_groups)


def _is_open(group: dict[str, Any]) -> bool:
    is_chosen = group["fused"] is not None or group["foreach"] is not None
    return not (is_chosen or group["capturable"] or group["differentiable"] or isinstance(group["betas"][0], Tensor))


def _suits(parameter: Tensor, state: dict[str, Any]) -> bool:
    """The kernel walks all its tensors in the order of their memory."""
    values = local(parameter)
    is_dense = values.layout == torch.strided and (
        values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)
    )
    moments = [local(value) for name, value in state.items() if name != "step"]
    return (
        type(values) in (Tensor, torch.nn.Parameter)
        and values.device.type in ("cpu", "cuda", "meta")
        # In 16 bits it rounds at other points than the default does, and the runs would part.
        and values.dtype in (torch.float32, torch.float64)
        and is_dense
        and all((each.stride(), each.dtype) == (values.stride(), values.dtype) for each in moments)
    )


def _align_gradients(optimizer: Optimizer, *_: Any) -> None:
    # Autograd lays a gradient out like its parameter, but a hook may have put another in its place.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _mark_as_changed(optimizer: Optimizer, *_: Any) -> None:
    # The kernel does not, and autograd would then miss a backward pass through weights that have since been stepped.
    for group in optimizer.param_groups:
        torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
