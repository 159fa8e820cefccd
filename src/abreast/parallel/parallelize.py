"""Parallelizing a model over the mesh: pipeline stages first, then tensor or expert parallelism, then FSDP."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from abreast._compat.dtensor import is_distributed
from abreast._compat.modules import parameter_table
from abreast.errors import ConfigurationError, TrainingError, listed
from abreast.parallel import replicas
from abreast.parallel.blocks import holders_of, sparse_weights
from abreast.parallel.experts import Experts, find_experts, shard_stacks
from abreast.parallel.fsdp.wrapping import choose_units
from abreast.parallel.full_state import accept_full_weights, unshard_model
from abreast.parallel.layout import ATTRIBUTE, Layout, ParallelPlan, layout_of, owners
from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.pipeline.absent import AbsentWeight
from abreast.parallel.pipeline.partition import divide
from abreast.parallel.placement import move_all_but, refuse_to_replicate
from abreast.parallel.sharded_init import RESIDENT_BYTES, release
from abreast.parallel.tensor import PARTIAL, is_tensor_parallel, resolve_plan, torch_style
from abreast.parallel.zero3 import unpartition
from abreast.utils.malloc import return_freed_memory


def parallelize(module: nn.Module, mesh: ParallelMesh, plan: ParallelPlan, dtype: torch.dtype | None) -> Layout:
    """Does nothing to a model that already lies this way."""
    world = mesh.world
    layout = layout_of(module)
    if layout is not None and _still_fits(layout, mesh, plan, dtype) and layout.holds(module):
        layout.grid = mesh
        return layout
    unpartition(module, world)
    sharding = mesh.shape.weight_shards > 1 and plan.fsdp
    users_shards = layout is None and sharding and mesh.shape.pipeline == 1 and plan.experts is None
    if not users_shards and (layout is not None or mesh.shape.tensor == 1):
        unshard_model(module, world)
    refuse_to_replicate(module, world.topology.world_size)
    if sparse := sparse_weights(module):
        raise ConfigurationError(
            f"Sparse gradients cannot be sharded, and these layers have them: {listed(sparse)}. "
            "Set sparse=False, or use strategy='ddp_sharded'."
        )
    replicas.require_same_layout(dict(module.named_parameters()), world)
    # Everything that can be refused is worked out before the model is changed.
    ranks = mesh.shape.pipeline
    stages = divide(module, ranks * plan.stages_per_rank, plan.split_points) if ranks > 1 else {}
    chain = {name: stage % ranks for name, stage in stages.items()}
    sharded_by_user = plan.tensor_plan is None and any(is_tensor_parallel(p) for p in module.parameters())
    styles = (
        resolve_plan(module, plan.tensor_plan, mesh.shape.tensor)
        if mesh.shape.tensor > 1 and not sharded_by_user
        else {}
    )
    experts = Experts() if plan.experts is None else find_experts(module, plan.experts, mesh.shape.shard)
    units = choose_units(module, plan.wrap_policy, experts.names) if sharding else {}
    layout = Layout(mesh, plan, dtype, chain=chain, experts=experts)
    layout.expert_layers = [module.get_submodule(name) for name in experts.names]
    if sum(parameter.nbytes for parameter in module.parameters()) > RESIDENT_BYTES:
        return_freed_memory()
    _start_from_rank_zero(module, mesh)
    # Sharding replaces the parameters, which would lose attributes such as bitsandbytes' quantisation state.
    attributes = {name: dict(vars(p)) for name, p in module.named_parameters() if not is_distributed(p)}
    owner_of = _keep_own_layers(module, layout, dict(experts.listed) or chain)
    if dtype is not None:
        module.to(dtype)
    _apply_tensor_plan(module, layout, styles)
    for name in experts.stacked:
        shard_stacks(module.get_submodule(name), mesh.fsdp_mesh, world.device)
    if sharding:
        from abreast.parallel.fsdp.units import Units

        layout.units = Units(
            module,
            list(units.values()),
            mesh,
            experts={parameter for layer in layout.expert_layers for parameter in layer.parameters()},
            cpu_offload=plan.cpu_offload,
            reshard_after_forward=plan.reshard_after_forward,
        )
        layout.hooks += layout.units.add_lasting_hooks()
    move_all_but(module, world.device, lambda tensor: tensor.is_meta or is_distributed(tensor))
    for name, parameter in module.named_parameters():
        vars(parameter).update(attributes.get(name, {}) | vars(parameter))
    for name, owner in owner_of.items():
        parameter = module.get_parameter(name)
        layout.owner_of[parameter] = vars(parameter)["_abreast_owner"] = owner
    layout.hooks += accept_full_weights(module, layout)
    layout.parameters = set(module.parameters())
    vars(module)[ATTRIBUTE] = layout
    owners.update(dict.fromkeys(module.modules(), weakref.ref(module)))
    return layout


def _still_fits(layout: Layout, mesh: ParallelMesh, plan: ParallelPlan, dtype: torch.dtype | None) -> bool:
    same_place = (layout.grid.shape, layout.grid.world.device) == (mesh.shape, mesh.world.device)
    return same_place and layout.recipe == plan and dtype in (None, layout.dtype)


def _start_from_rank_zero(module: nn.Module, mesh: ParallelMesh) -> None:
    unsharded: list[torch.Tensor] = [parameter for parameter in module.parameters() if not is_distributed(parameter)]
    replicas.copy_from_rank(unsharded, mesh.world)
    replicas.share_buffers(module.named_buffers(), mesh.world)
    for parameter in unsharded:
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def _keep_own_layers(module: nn.Module, layout: Layout, layers: dict[str, int]) -> dict[str, int]:
    """Replace the parameters of other ranks' layers by placeholders. Returns the owner of each that has only one."""
    owner_of_layer = {inner: owner for name, owner in layers.items() for inner in module.get_submodule(name).modules()}
    names, own = {parameter: name for name, parameter in module.named_parameters()}, layout.owners.topology.rank
    owner_of = {}
    for parameter, holders in holders_of(module).items():
        owner, *others = {owner_of_layer.get(layer) for layer, _ in holders}
        if owner is None or others:
            continue
        owner_of[names[parameter]] = owner
        release(parameter)
        if owner != own:
            placeholder = AbsentWeight.like(parameter)
            for layer, name in holders:
                parameter_table(layer)[name] = placeholder
            # Freed now, and not when the tables above let go of it.
            parameter.data = parameter.new_empty(0)
    for name, owner in layers.items():
        if owner != own:
            place = f"pipeline stage {owner}" if layout.chain else "another rank"
            layout.patches.wrap(module.get_submodule(name), "forward", partial(_refuse_call, name, place))
    return owner_of


def _refuse_call(name: str, place: str, /, *_: Any, **__: Any) -> None:
    raise TrainingError(
        f"{name} is on {place}, so the model runs only in a step. To use it elsewhere, load "
        "trainer.full_state_dict() into a new model."
    )


def _apply_tensor_plan(module: nn.Module, layout: Layout, styles: dict[str, Any]) -> None:
    for name, style in styles.items():
        layer = module.get_submodule(name)
        if style == PARTIAL:
            layout.partial_layers.append(layer)
        elif not any(parameter.is_meta or is_distributed(parameter) for parameter in layer.parameters()):
            from torch.distributed.tensor.parallel import parallelize_module

            trainable = [parameter.requires_grad for parameter in layer.parameters()]
            parallelize_module(layer, layout.grid.mesh["tensor"], torch_style(style, layer), src_data_rank=None)
            for parameter, requires_grad in zip(layer.parameters(), trainable, strict=True):
                parameter.requires_grad_(requires_grad)
