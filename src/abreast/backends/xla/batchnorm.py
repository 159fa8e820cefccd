"""XLA's BatchNorm keeps a running mean of the biased variance, and torch's of the unbiased one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from abreast._compat.modules import BatchNorm
from abreast.parallel.sync_batchnorm import InPlaceOfBatchNorm
from abreast.utils.patching import Patches


def correct_running_variances(module: nn.Module, patches: Patches) -> None:
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            patches.wrap(layer, "forward", _forward)


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with InPlaceOfBatchNorm(_batch_norm):
        return forward(*args, **kwargs)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training or running_mean is None or running_var is None:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    with torch.no_grad():
        variance, mean = torch.var_mean(input.to(running_var.dtype), [0, *range(2, input.ndim)])
        running_mean.copy_(running_mean + momentum * (mean - running_mean))
        running_var.copy_(running_var + momentum * (variance - running_var))
    return functional.batch_norm(input, None, None, weight, bias, training, momentum, eps)
