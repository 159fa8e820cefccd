"""Converting between a sharded model and its full weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from abreast._compat.dtensor import is_distributed
from abreast._compat.fsdp import remove_parallel_state
from abreast._compat.modules import parameter_table
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import class_of, holders_of
from abreast.parallel.layout import ATTRIBUTE, Layout, is_sharded, layout_of, owners
from abreast.parallel.placement import offloaded_value
from abreast.parallel.zero3 import full_value, is_partitioned, unpartition
from abreast.utils.tensors import map_inner_tensors


def full_state_dict_of(module: nn.Module, comm: Communicator) -> dict[str, Any]:
    layout = layout_of(module)
    if layout is not None:
        layout.rest()
    elif comm.topology.rank and not is_sharded(module):
        return {}
    return copied_state_dict(module, comm, lambda tensor: _full_tensor(tensor, layout, comm))


def copied_state_dict(module: nn.Module, comm: Communicator, full_of: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """On rank 0, a copy on the CPU. Other ranks hold one full tensor at a time."""
    copies: dict[int, Tensor | None] = {}
    state = module.state_dict(keep_vars=True)
    # The list keeps the values alive, so that no id is reused while they are being replaced.
    for key, value in list(state.items()):
        if isinstance(value, Tensor):
            # One copy of a tied weight, under each of its names.
            if id(value) not in copies:
                full = full_of(value)
                copies[id(value)] = None if comm.topology.rank else _on_host(full, module, key)
            state[key] = copies[id(value)]
    return {} if comm.topology.rank else state


def unshard_model(
    module: nn.Module, comm: Communicator, *, keep_partitions: bool = False, to_host: bool = False
) -> None:
    """Undo any sharding, so that another strategy can take the model. Does nothing to an unsharded model."""
    layout = layout_of(module)
    partitioned = any(map(is_partitioned, module.parameters()))
    if (layout is None and not is_sharded(module)) or (partitioned and keep_partitions):
        return
    if comm.topology.world_size == 1:
        raise ConfigurationError(
            "This model is sharded over several ranks, so one of them cannot run it alone. Use a Trainer or a "
            "Session on all of them, or load its full_state_dict() into a new model."
        )
    unpartition(module, comm)
    if layout is not None:
        layout.rest()
        layout.patches.close()
        if layout.units is not None:
            layout.units.close()
        for handle in layout.hooks:
            handle.remove()
    for parameter, holders in holders_of(module).items():
        if is_distributed(parameter) or (layout is not None and parameter in layout.owner_of):
            value = _full_tensor(parameter, layout, comm)
            full = nn.Parameter(value.cpu() if to_host else value, parameter.requires_grad)
            vars(full).update({k: v for k, v in vars(parameter).items() if not k.startswith("_")})
            for layer, name in holders:
                # Registered, so that `sharded_init` keeps the ranks from holding all of them at once.
                layer.register_parameter(name, full)
        vars(parameter).pop("_abreast_owner", None)
    vars(module).pop(ATTRIBUTE, None)
    for layer in module.modules():
        owners.pop(layer, None)
        layer.__class__ = class_of(layer)
        remove_parallel_state(layer)


def accept_full_weights(module: nn.Module, layout: Layout) -> list[RemovableHandle]:
    """Let `load_state_dict` of any layer take a plain model's weights, of which each rank keeps its own part."""
    from torch.distributed.tensor import distribute_tensor

    def shard_given_weights(
        layer: nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any
    ) -> None:
        if options.pop("assign_to_params_buffers", False):
            raise ConfigurationError("A divided model must keep its own parameters. Leave assign=True out.")
        if layout.chain and layout.units is not None and layout.units.has_unsent_gradients():
            raise ConfigurationError(
                "Under a pipeline with FSDP, load_state_dict between micro-batches would lose their gradients. "
                "Call it in on_before_optimizer_step or in an epoch's hook."
            )
        layout.rest()
        own: Any
        for name, own in layer.named_parameters(prefix.removesuffix("."), recurse=False, remove_duplicate=False):
            given = state.get(name)
            if not isinstance(given, Tensor) or is_distributed(given) or given.shape != own.shape:
                continue
            if is_distributed(own):
                state[name] = distribute_tensor(given.detach(), own.device_mesh, own.placements, src_data_rank=None)
            elif own.is_meta:
                state[name] = own

    return [
        layer.register_load_state_dict_pre_hook(shard_given_weights)
        for layer in module.modules()
        if parameter_table(layer)
    ]


def _full_tensor(tensor: Tensor, layout: Layout | None, comm: Communicator) -> Tensor:
    value: Any = full_value(tensor, comm)
    if is_distributed(value):
        # An offloaded shard must be on the mesh's device to travel.
        value = value.to(comm.device).full_tensor()
    if layout is not None and tensor in layout.owner_of:
        value = (
            torch.empty(tensor.shape, dtype=tensor.dtype, device=comm.device) if value.is_meta else value.contiguous()
        )
        layout.owners.broadcast(value, layout.owner_of[tensor])
    full: Tensor = value
    return full


def _on_host(tensor: Tensor, module: nn.Module, key: str) -> Tensor:
    offloaded = offloaded_value(module, key) if tensor.is_meta else None
    return map_inner_tensors(lambda part: part.to("cpu", copy=True), tensor if offloaded is None else offloaded)
