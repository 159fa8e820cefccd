"""A base model whose linear layers are held in 4 bits by bitsandbytes, as QLoRA has it."""

import copy
from collections import defaultdict
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import ConfigurationError

TYPES = ("nf4", "fp4")
_STATE = ".quant_state.bitsandbytes__"


def is_saved_in_4_bits(config: Any) -> bool:
    saved = getattr(config, "quantization_config", None)
    return isinstance(saved, dict) and bool(saved.get("load_in_4bit"))


def loading_options(auto_class: str, config: Any, kind: str | None, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, which quantises one weight at a time. `kind` is None if the files are quantised."""
    import transformers

    if find_spec("bitsandbytes") is None:
        raise ConfigurationError("A 4-bit model needs bitsandbytes. Run: pip install bitsandbytes")
    if device.type not in ("cpu", "cuda"):
        raise ConfigurationError(f"A 4-bit model cannot run on {device.type}. Use accelerator='cpu' or 'cuda'.")
    options: dict[str, Any] = {"device_map": {"": device}}
    if kind is not None:
        with torch.device("meta"):
            outside = _layers_outside_blocks(getattr(transformers, auto_class).from_config(copy.deepcopy(config)))
        # No double quantisation: it takes the scales' mean, whose rounding depends on the device and its threads.
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, llm_int8_skip_modules=outside
        )
    return options


def _layers_outside_blocks(net: nn.Module) -> list[str]:
    """Left to itself, transformers would quantise a new head, which is to be trained."""
    inside = {layer for stack in net.modules() if isinstance(stack, nn.ModuleList) for layer in stack.modules()}
    return [name for name, layer in net.named_modules() if layer not in inside and not any(layer.children())]


def layers_in(net: nn.Module) -> list[Any]:
    return [layer for layer in net.modules() if type(getattr(layer, "weight", None)).__name__ == "Params4bit"]


def keep_weights_unchanged(net: nn.Module) -> None:
    """On some CPUs, evaluation would repack each weight in place, into a form that has no backward pass."""
    for layer in layers_in(net):
        layer.support_avx512bf16_for_cpu = False


def compute_in(net: nn.Module, dtype: torch.dtype) -> None:
    """Autocast does not reach these layers."""
    for layer in layers_in(net):
        layer.compute_dtype = dtype
        if getattr(layer, "bias", None) is not None:
            # The layer would otherwise do this itself, behind FSDP's back.
            layer.bias.data = layer.bias.data.to(dtype)


class PackedWeights:
    """Takes the 4-bit weights and their scales out of a `state_dict`."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        names = {name.partition(_STATE)[0] for name in state if _STATE in name}
        self._packed = {name: state.pop(name) for name in names}
        self._scales: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in list(state):
            layer, _, part = key.rpartition(".weight.")
            if f"{layer}.weight" in names:
                self._scales[f"{layer}.weight"][part] = state.pop(key)

    def __bool__(self) -> bool:
        return bool(self._packed)

    def pop(self, name: str) -> Tensor | None:
        """The float32 values that the weight stands for, if it is one of these."""
        if name not in self._packed:
            return None
        from bitsandbytes.functional import QuantState, dequantize_4bit

        scales = QuantState.from_dict(self._scales.pop(name), torch.device("cpu"))
        scales.dtype = torch.float32
        values: Tensor = dequantize_4bit(self._packed.pop(name).as_subclass(Tensor), scales)
        return values
