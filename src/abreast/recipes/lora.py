"""Adding LoRA adapters to a model with peft, and merging them into it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import ConfigurationError, listed
from abreast.utils.nested import map_leaves


def with_adapters(net: Any, targets: list[str] | None, fully_trained: list[str], **settings: Any) -> Any:
    """`settings` are those of `peft.LoraConfig`."""
    import peft
    from transformers.pytorch_utils import Conv1D

    config = peft.LoraConfig(
        target_modules=targets or "all-linear",
        modules_to_save=fully_trained or None,
        fan_in_fan_out=has_transposed_weights(net),
        **settings,
    )
    linear = [name for name, layer in net.named_modules() if isinstance(layer, nn.Linear | Conv1D)]
    advice = f"The linear layers are: {listed(dict.fromkeys(name.rpartition('.')[2] for name in linear), 12)}."
    # peft raises only if none of the targets is found.
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name, _ in net.named_modules()):
            raise ConfigurationError(f"lora_targets has {target!r}, and there is no such layer. {advice}")
    try:
        return peft.get_peft_model(net, config)
    except ValueError as error:
        raise ConfigurationError(f"LoRA cannot adapt {targets}. {advice}") from error


def has_transposed_weights(net: nn.Module) -> bool:
    """As GPT-2's linear layers have, unless they are quantised."""
    from transformers.pytorch_utils import Conv1D

    return any(isinstance(layer, Conv1D) for layer in net.modules())


def cast_around_trained_layers(net: nn.Module, frozen_dtype: torch.dtype) -> None:
    """A new head is trained in float32 among narrower frozen layers. peft casts only around its own adapters."""
    from peft.utils import ModulesToSaveWrapper

    for wrapper in net.modules():
        for layer in wrapper.modules_to_save.values() if isinstance(wrapper, ModulesToSaveWrapper) else ():
            layer.register_forward_pre_hook(_widen_inputs)
            layer.register_forward_hook(partial(_narrow_output, frozen_dtype))


def _widen_inputs(layer: nn.Module, inputs: Any) -> Any:
    return _cast(inputs, next(layer.parameters()).dtype)


def _narrow_output(dtype: torch.dtype, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return _cast(output, dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x, values)


def merged(net: Any, dequantised: Callable[[str], Tensor | None], dtype: torch.dtype | None) -> Any:
    """The plain model. Each layer in turn is merged in the adapters' dtype, and then rounded once, to `dtype`."""
    from peft.tuners.lora import LoraLayer
    from transformers.pytorch_utils import Conv1D

    for name, layer in net.named_modules():
        is_adapted = isinstance(layer, LoraLayer)
        base = layer.get_base_layer() if is_adapted else layer
        if (weight := dequantised(f"{name}.base_layer.weight" if is_adapted else f"{name}.weight")) is not None:
            # bitsandbytes has every weight in Linear's orientation.
            base.weight = nn.Parameter(weight.T.contiguous() if isinstance(base, Conv1D) else weight, False)
        if is_adapted:
            base.to(next(p.dtype for p in layer.parameters() if p.requires_grad))
            layer.merge()
        if is_adapted or weight is not None:
            base.to(dtype)
    # Unlike `unload`, this keeps a head that was trained in full.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already merged")
        return net.merge_and_unload()
