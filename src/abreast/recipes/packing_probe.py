"""Whether a model keeps packed rows apart. Recurrent and convolutional layers ignore positions."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from abreast.utils.modes import evaluating

_ROW = 4


def why_rows_would_mix(net: Any) -> str | None:
    """The second row's output must have a gradient of exactly 0 in the first row's embeddings, in any precision."""
    inner = net.get_base_model() if hasattr(net, "peft_config") else net
    if "position_ids" not in inspect.signature(type(inner).forward).parameters:
        return "takes no positions"
    embeddings, layer = list[Tensor](), net.get_input_embeddings()

    def keep(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    places = torch.arange(2 * _ROW, device="cpu" if layer.weight.is_meta else layer.weight.device)[None]
    with evaluating(net), torch.enable_grad(), layer.register_forward_hook(keep):
        logits = net(input_ids=places + 3, position_ids=places % _ROW, use_cache=False).logits
        (gradient,) = torch.autograd.grad(logits[:, _ROW:].float().square().sum(), embeddings[0])
    return "has layers that carry one row over into the next" if gradient[:, :_ROW].any() else None
