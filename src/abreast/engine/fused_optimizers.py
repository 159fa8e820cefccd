"""Torch's fused optimizers, wherever their user has left the choice of kernel open."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from abreast._compat.dtensor import is_distributed, local
from abreast._compat.optimizers import fused_adam_, fused_adamw_, is_schedulers_wrapper, is_step_observed
from abreast._compat.tensors import foreach_add_
from abreast.utils.optimizers import parameters_of

# A plain 1 would be made into a tensor for each parameter.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class FusedOptimizers:
    def __init__(self, *, steps_shards: bool = False) -> None:
        """`steps_shards` says that fused kernels get a DTensor's shards. DTensor itself has no fused SGD."""
        self._steps_shards = steps_shards
        self._hooks: dict[Optimizer, list[Any]] = {}
        # The optimizers whose parameters are unsharded, on the CPU and of one dtype. With a GPU, Python's overhead is
        # hidden.
        self._plain: set[Optimizer] = set()

    def apply(self, optimizer: Optimizer, *, to_judge: bool) -> None:
        """Turn on the fused kernel where that is safe. Call it again whenever the optimizer gets more parameters.

        Args:
            optimizer: The user's optimizer.
            to_judge: Non-finite steps are to be skipped on the device, so SGD and Adam's bfloat16 weights are fused
                too. SGD gains no speed by it, and in bfloat16 the kernel rounds once where torch's default rounds each
                term.
        """
        is_sgd = to_judge and type(optimizer) is SGD and _starts_from_zero(optimizer)
        is_sgd = is_sgd and (self._steps_shards or not any(map(is_distributed, parameters_of(optimizer))))
        # torch's fused SGD is wrong in bfloat16 on the CPU, and unchecked on a GPU.
        dtypes = (torch.float32, torch.float64, *([torch.bfloat16] if to_judge and not is_sgd else []))
        if not is_sgd and type(optimizer) not in (Adam, AdamW):
            return
        for group in optimizer.param_groups:
            if _is_open(group) and all(
                p.dtype in dtypes and _suits(p, optimizer.state.get(p, {})) for p in group["params"]
            ):
                group["fused"] = True
                for parameter in filter(optimizer.state.get, () if is_sgd else group["params"]):
                    state = optimizer.state[parameter]
                    state["step"] = state["step"].to(local(parameter).device, torch.float32)
        if optimizer not in self._hooks and any(group["fused"] for group in optimizer.param_groups):
            before, after = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
            self._hooks[optimizer] = [before(_align_gradients), after(_mark_as_changed)]
            self._hooks[optimizer] += [before(_prepare_sgd)] if is_sgd else []
        parameters = parameters_of(optimizer)
        are_plain = all(p.is_cpu and not is_distributed(p) and p.dtype == parameters[0].dtype for p in parameters)
        (self._plain.add if are_plain and not is_sgd and self.is_fused(optimizer) else self._plain.discard)(optimizer)

    def is_fused(self, optimizer: Optimizer) -> bool:
        return optimizer in self._hooks and all(group["fused"] for group in optimizer.param_groups)

    def step(self, optimizer: Optimizer) -> None:
        """`optimizer.step()`. If no hook could tell, call the kernel directly, which saves Python's overhead."""
        # The two hooks are the ones that `apply` has registered.
        is_unobserved = optimizer in self._plain and not is_step_observed(optimizer, 2) and not is_wrapped(optimizer)
        batches = self._arguments(optimizer) if is_unobserved else None
        if batches is None:
            optimizer.step()
            return
        with torch.set_grad_enabled(False):
            for group, (parameters, gradients, means, squares, steps) in batches:
                foreach_add_(steps, _ONE, alpha=1.0)
                kernel = fused_adamw_ if group["decoupled_weight_decay"] else fused_adam_
                kernel(
                    *(parameters, gradients, means, squares, [], steps),
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )
                increment_version(parameters)

    def _arguments(self, optimizer: Optimizer) -> list[tuple[dict[str, Any], Any]] | None:
        """The kernel's arguments for each group, or None if the optimizer's own `step` is needed, as at first."""
        batches, state = [], optimizer.state
        for group in optimizer.param_groups:
            rows = []
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    if (
                        not (own := state.get(parameter))
                        or gradient.is_sparse
                        or gradient.stride() != parameter.stride()
                    ):
                        return None
                    rows.append((parameter, gradient, own["exp_avg"], own["exp_avg_sq"], own["step"]))
            if group["amsgrad"] or not group["fused"]:
                return None
            if rows:
                batches.append((group, list(zip(*rows, strict=True))))
        return batches

    def close(self) -> None:
        for handles in self._hooks.values():
            for handle in handles:
                handle.remove()
        self._hooks.clear()
        self._plain.clear()


def is_wrapped(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced its `step`."""
    wrapper = vars(optimizer).get("step")
    return wrapper is not None and not is_schedulers_wrapper(wrapper)


def _is_open(group: dict[str, Any]) -> bool:
    is_chosen = group["fused"] is not None or group["foreach"] is not None or group.get("capturable")
    return not (is_chosen or group["differentiable"] or isinstance(group.get("betas", [0])[0], Tensor))


def _starts_from_zero(sgd: Optimizer) -> bool:
    """Whether SGD can be fused. With dampening its first step has another formula."""
    return not any(group["dampening"] for group in sgd.param_groups)


def _suits(parameter: Tensor, state: dict[str, Any]) -> bool:
    """Whether the parameter and its state have one dense layout, since the kernel walks them in memory order."""
    if torch.nn.parameter.is_lazy(parameter):
        return False
    values = local(parameter)
    is_dense = values.layout == torch.strided and (
        values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)
    )
    moments = [local(value) for name, value in state.items() if name != "step"]
    return (
        (values.is_meta or (type(values) in (Tensor, torch.nn.Parameter) and values.device.type in ("cpu", "cuda")))
        and is_dense
        and not any(each.is_sparse for each in moments)
        and all((each.stride(), each.dtype) == (values.stride(), values.dtype) for each in moments)
    )


def _align_gradients(optimizer: Optimizer, *_: Any) -> None:
    # Autograd lays a gradient out like its parameter, but a hook may have put another in its place.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _prepare_sgd(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            # The kernel takes no sparse one, which a functional embedding gives unannounced.
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            # torch makes all the buffers in the first step, and leaves them unwritten if that is called off.
            if group["momentum"] and "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _mark_as_changed(optimizer: Optimizer, *_: Any) -> None:
    # The kernel does not, and autograd would then miss a backward pass through weights that have since been stepped.
    for group in optimizer.param_groups:
        increment_version([p for p in group["params"] if p.grad is not None])
