"""FSDP2's state. Importing this does not import FSDP.

A `group` is an `FSDPParamGroup`, the parameters that are gathered together, and a `param` is an `FSDPParam` in it.
Neither class is public. The contract tests also cover their attributes that have no leading underscore.
"""

from collections.abc import Callable
from typing import Any

from torch import Size, Tensor, nn

from abreast._compat import Patch, Wrap

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_MANAGED = "_is_fsdp_managed_module"
_MARKERS = ("__composable_api", _MANAGED, "_fsdp_use_orig_params", "_distribute_module_applied")


def groups_of(unit: Any) -> list[Any]:
    """The groups of a module that `fully_shard` was called on."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def finalize_backward(root: Any) -> None:
    """Reduce the gradients that are left, reshard, and get ready for another forward pass."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def module_name(group: Any) -> str:
    """The unit's name under the root, which FSDP knows from the first forward pass on."""
    return group._module_fqn or ""


def needs_all_gather(group: Any) -> bool:
    """Whether `unshard` would start a collective: the group is neither gathered nor being prefetched."""
    return not group.is_unsharded and group._all_gather_result is None


def all_gather_and_discard(group: Any, shards: Tensor) -> None:
    """Join the collective of other ranks' `unshard`, with the group's padded shards in one flat tensor."""
    ranks = group.mesh_info.shard_process_group
    if ranks.size() > 1:
        group._all_gather_comm(shards.new_empty(len(shards) * ranks.size()), shards, ranks, False)


def reduce_gradients(group: Any) -> None:
    """Reduce-scatter the group's gradients now, and leave it gathered or sharded as it is."""
    before = group._training_state, group.reshard_after_backward, group.reduce_grads
    group.reshard_after_backward, group.reduce_grads = False, True
    # Through the class, to get past a wrapper on the instance.
    type(group).post_backward(group)
    group._training_state, group.reshard_after_backward, group.reduce_grads = before


def wrap_transitions(
    wrap: Wrap, group: Any, *, to_sharded: Callable[..., None], to_unsharded: Callable[..., None]
) -> None:
    """Wrap the two methods that swap a group's sharded and gathered parameters on its modules."""
    wrap(group, "_to_sharded", to_sharded)
    wrap(group, "_to_unsharded", to_unsharded)


def replace_post_backward_hook(patch: Patch, group: Any, register: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """`register` gets a forward call's arguments, and is to have `post_backward` called once backward has passed it."""
    patch(group, "_register_post_backward_hook", register)


def module_of(param: Any) -> nn.Module:
    module: nn.Module = param._module_info.module
    return module


def unsharded_size(param: Any) -> Size:
    """Its shape before FSDP sharded it. Under tensor parallelism, that of this rank's part."""
    size: Size = param._orig_size
    return size


def unsharded_gradient(param: Any) -> Tensor | None:
    """The gradient that the next reduction would send."""
    accumulated: Tensor | None = param.unsharded_accumulated_grad
    return param.unsharded_param.grad if accumulated is None else accumulated


def padded_shard(param: Any) -> Tensor:
    """The flat buffer that FSDP gathers from. The sharded parameter is a view of it."""
    shard: Tensor = param._sharded_param_data
    return shard


def set_padded_shard(param: Any, shard: Tensor) -> None:
    param._sharded_param_data = shard


def set_on_modules(param: Any, tensor: Tensor) -> None:
    """Put `tensor` in the parameter's place on each module that holds it."""
    param._setattr_on_modules(tensor)


def forget_unsharded_param(param: Any) -> None:
    """Have the next gather allocate it again, in the dtype that the parameter then has."""
    param.all_gather_outputs = []
    vars(param).pop("_unsharded_param", None)


def hide_from_transformers(layer: nn.Module) -> None:
    """transformers takes FSDP's marker to mean that all ranks must run the same layers, and turns layerdrop off."""
    vars(layer).pop(_MANAGED, None)


def remove_parallel_state(layer: nn.Module) -> None:
    """Remove the state, markers and hooks of `fully_shard` and `parallelize_module`, which torch cannot undo."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(layer, None)
    for name in list(filter(is_marker, vars(layer))):
        del vars(layer)[name]
    for table in (getattr(layer, name) for name in _HOOK_TABLES):
        for key, hook in list(table.items()):
            if getattr(getattr(hook, "hook", hook), "__module__", "").startswith("torch.distributed."):
                del table[key]


def is_marker(attribute: str) -> bool:
    """Whether `fully_shard` or `parallelize_module` puts an attribute of this name on a layer."""
    return attribute.startswith(_MARKERS)
