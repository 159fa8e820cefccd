"""Choosing the units that FSDP gathers one at a time."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from abreast._compat.modules import Convolution
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import holders_of, repeated_blocks, size_of

WrapPolicy = Callable[[str, nn.Module], bool] | Collection[type[nn.Module]]

# FSDP can gather in 16 bits only where such a weight may have a float32 gradient, which is from torch 2.10 on.
CAN_GATHER_IN_16_BITS = hasattr(Tensor, "grad_dtype")
# A plain layer smaller than this costs more in messages than it saves as a unit of its own.
_SMALLEST_LEAF = 1 << 16


def choose_units(module: nn.Module, policy: WrapPolicy | None, experts: Collection[str] = ()) -> dict[str, nn.Module]:
    """By name, inner units first. Everything else forms the root unit, which stays gathered during a step."""
    if policy is None:
        chosen = {
            name: block
            for name, block in repeated_blocks(module).items()
            if any(map(size_of, block.children())) or size_of(block) >= _SMALLEST_LEAF
        }
    else:
        layers = [(name, layer) for name, layer in module.named_modules() if name and size_of(layer)]
        chosen = {
            name: layer
            for name, layer in reversed(layers)
            if type(layer).forward is not nn.Module.forward
            and (policy(name, layer) if callable(policy) else isinstance(layer, tuple(policy)))
        }
        if not chosen:
            raise ConfigurationError(
                f"wrap_policy matches no layer of {type(module).__name__} that has weights and a forward. "
                "Give the class of its blocks, or leave wrap_policy out."
            )
    holders = holders_of(module)

    def keeps_its_weights(unit: nn.Module) -> bool:
        inside = set(unit.modules())
        return all(layer in inside for parameter in unit.parameters() for layer, _ in holders[parameter])

    # A tied weight must be gathered for all its layers at once, so they stay in a unit that holds them all.
    of_experts = tuple(f"{name}." for name in experts)
    return {n: unit for n, unit in chosen.items() if keeps_its_weights(unit) and not f"{n}.".startswith(of_experts)}


def is_cast_by_autocast(layer: nn.Module, weight: Tensor) -> bool:
    """Going by its shape and its layer, whether it is a float32 operand of a matrix product or a convolution."""
    if weight.dtype != torch.float32 or isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.RNNBase):
        return False
    return weight.ndim == 2 or (weight.ndim > 2 and isinstance(layer, Convolution))
