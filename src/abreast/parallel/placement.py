"""Moving a model to a device, unless its user has already spread it over several."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from abreast._compat.dtensor import is_distributed
from abreast._compat.huggingface import offloaded_weights
from abreast._compat.modules import convert_tensors, parameter_table
from abreast.errors import ConfigurationError, listed
from abreast.parallel.blocks import ModelGroup, holders_of


def move(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """`module.to`, which to and from some devices replaces parameters and so unties them."""
    ties = [holders for holders in holders_of(module).values() if len(holders) > 1]
    module.to(device, dtype)
    for (first, first_name), *others in ties:
        for layer, name in others:
            parameter_table(layer)[name] = parameter_table(first)[first_name]


def place(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move the model, or each of a group, unless the user has spread it over devices."""
    for model in module.children() if isinstance(module, ModelGroup) else [module]:
        move(model, None if how_spread(model) else device, dtype)


def move_all_but(module: nn.Module, device: torch.device, stays: Callable[[Tensor], bool]) -> None:
    convert_tensors(module, lambda tensor: tensor if stays(tensor) else tensor.to(device))


def how_spread(module: nn.Module) -> str | None:
    """The evidence that the model, or one of a group, is spread over devices, if it is."""
    if isinstance(module, ModelGroup):
        return next(filter(None, map(how_spread, module.children())), None)
    for layer in module.modules():
        device_map = getattr(layer, "hf_device_map", None)
        if isinstance(device_map, dict):
            places = sorted({str(place).removeprefix("cuda:") for place in device_map.values()})
            if len(places) > 1 or places == ["disk"]:
                return f"its device_map uses {listed(places)}"
        if getattr(layer, "model_parallel", None) is True:
            return "its parallelize() method was called"
    if any(map(is_distributed, module.parameters())):
        return None
    devices = sorted({str(parameter.device) for parameter in module.parameters() if not parameter.is_meta})
    return f"its parameters are on {listed(devices)}" if len(devices) > 1 else None


def offloaded_value(module: nn.Module, name: str) -> Tensor | None:
    """A weight that a device_map has offloaded lives in its layer's hook."""
    path, _, own_name = name.rpartition(".")
    weights = offloaded_weights(module.get_submodule(path))
    return None if weights is None else weights[own_name]


def first_device(module: nn.Module, fallback: torch.device) -> torch.device:
    return next((parameter.device for parameter in module.parameters() if not parameter.is_meta), fallback)


def refuse_to_replicate(module: nn.Module, world_size: int) -> None:
    if world_size > 1 and (evidence := how_spread(module)):
        raise ConfigurationError(
            f"This model is already spread over devices ({evidence}), so it cannot also be replicated or "
            f"sharded over {world_size} ranks. Use devices=1, which leaves it where it is, or load it in one "
            "piece and use strategy='fsdp'."
        )
