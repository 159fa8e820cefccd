"""The meaning of the private APIs for process groups, DTensor, FSDP and pipeline schedules."""

import copy
import dataclasses
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from abreast._compat import dtensor, fsdp, process_groups
from abreast.parallel.blocks import class_of
from abreast.testing import run_ranks
from abreast.utils.patching import Patches

# Five rows, so that rank 1's shard is padded.
WEIGHT = torch.arange(10.0).view(5, 2)


def sharded(mesh):
    """A root with one unit that has run once, that unit's group, and its only parameter."""
    root = nn.Sequential(nn.Linear(2, 5, bias=False))
    root[0].weight.data = WEIGHT.clone()
    fully_shard(root[0], mesh=mesh)
    fully_shard(root, mesh=mesh)
    with torch.no_grad():
        root(torch.ones(2))
    fsdp.finalize_backward(root)
    (group,) = fsdp.groups_of(root[0])
    return root, group, group.fsdp_params[0]


def the_default_store_is_shared(mesh, rank):
    process_groups.default_store().set(f"contract/{rank}", str(rank))
    assert process_groups.default_store().get(f"contract/{1 - rank}") == str(1 - rank).encode()


def the_default_group_counts_its_collectives(mesh, rank):
    other, before = dist.new_group(), process_groups.count_default_collectives()
    dist.all_reduce(torch.ones(1), group=other)
    assert process_groups.count_default_collectives() == before
    dist.all_reduce(torch.ones(1))
    assert process_groups.count_default_collectives() > before


def a_dtensor_has_a_local_part_at_an_offset(mesh, rank):
    tensor = distribute_tensor(WEIGHT.clone(), mesh, [Shard(0)])
    assert dtensor.is_distributed(tensor) and not dtensor.is_distributed(WEIGHT)
    assert dtensor.local_offsets(tensor) == (3 * rank, 0)
    dtensor.local(tensor).mul_(2)
    dtensor.set_local(tensor, dtensor.local(tensor) + 1)
    assert torch.equal(tensor.full_tensor(), 2 * WEIGHT + 1)


def a_group_describes_its_parameters(mesh, rank):
    root, group, param = sharded(mesh)
    assert (fsdp.groups_of(root), fsdp.module_name(group), fsdp.module_of(param)) == ([], "0", root[0])
    assert (list(group.modules), group.device.type, param.sharded_param) == ([root[0]], "cpu", root[0].weight)
    assert (fsdp.unsharded_size(param), param.padded_sharded_param_size, param.fsdp_placement.dim) == (
        (5, 2),
        (3, 2),
        0,
    )
    info = param.mesh_info
    assert (info.shard_mesh_size, info.shard_mesh_rank, info.shard_process_group.size()) == (2, rank, 2)
    assert fsdp.padded_shard(param).tolist() == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 0, 0]][rank]
    assert fsdp.padded_shard(param).data_ptr() == dtensor.local(root[0].weight).data_ptr()


def a_gather_reads_the_padded_shard_and_can_be_served(mesh, rank):
    root, group, param = sharded(mesh)
    assert fsdp.needs_all_gather(group)
    if rank:
        fsdp.all_gather_and_discard(group, -fsdp.padded_shard(param))
        assert not group.is_unsharded
        return
    fsdp.set_padded_shard(param, torch.ones(6))
    handle = root[0].unshard(async_op=True)
    assert not fsdp.needs_all_gather(group) and not group.is_unsharded
    handle.wait()
    assert root[0].weight is param.unsharded_param and not fsdp.needs_all_gather(group)
    assert root[0].weight.view(-1).tolist() == [1] * 6 + [-6, -7, -8, -9]
    fsdp.set_on_modules(param, WEIGHT)
    assert root[0].weight is WEIGHT


def a_rank_with_no_backward_pass_can_join_a_reduction(mesh, rank):
    root, group, param = sharded(mesh)
    group.gradient_divide_factor, group.force_sum_reduction_for_comms = 1.0, True
    root[0].unshard()
    group.post_forward_mesh_info = None
    if rank:
        param.unsharded_accumulated_grad = gradient = torch.full((5, 2), 10.0)
        assert fsdp.unsharded_gradient(param) is gradient
        fsdp.reduce_gradients(group)
        assert group.is_unsharded and group.reshard_after_backward
    else:
        root(torch.ones(2)).sum().backward()
    fsdp.finalize_backward(root)
    assert fsdp.unsharded_gradient(param) is None and not group.is_unsharded
    assert param.sharded_param.grad.full_tensor().unique().tolist() == [11]


def a_step_goes_through_the_methods_that_are_wrapped(mesh, rank):
    root, group, param = sharded(mesh)
    calls = []

    def noted(name):
        return lambda method, *args, **kwargs: calls.append(name) or method(*args, **kwargs)

    with closing(Patches()) as patches:
        fsdp.wrap_transitions(patches.wrap, group, to_sharded=noted("drop"), to_unsharded=noted("show"))
        for name in "unshard", "reshard", "pre_backward", "post_backward":
            patches.wrap(group, name, noted(name))
        for name in "to_sharded", "to_unsharded":
            patches.wrap(param, name, noted(name))
        root(torch.ones(2, requires_grad=True)).sum().backward()
    gather, release = ["unshard", "show", "to_unsharded"], ["reshard", "drop", "to_sharded"]
    assert calls == [*gather, *release, "pre_backward", *gather, "post_backward", *release], calls


def a_parameter_can_be_gathered_in_another_dtype(mesh, rank):
    root, group, param = sharded(mesh)
    with closing(Patches()) as patches:
        half = {"param_dtype": torch.bfloat16}
        patches.wrap(param, "init_dtype_attrs", lambda init, policy: init(dataclasses.replace(policy, **half)))
        fsdp.forget_unsharded_param(param)
        root[0].unshard()
    assert param.param_dtype == root[0].weight.dtype == torch.bfloat16 and group.is_unsharded


def sharding_can_be_removed_and_applied_again(mesh, rank):
    def with_tensor_parallelism(layer):
        return parallelize_module(layer, mesh, ColwiseParallel())

    for parallelize in lambda layer: fully_shard(layer, mesh=mesh), with_tensor_parallelism:
        layer = nn.Linear(2, 4, bias=False)
        before = copy.deepcopy(layer)
        for _ in range(2):
            parallelize(layer)
            layer.__class__, layer.weight = class_of(layer), nn.Parameter(before.weight.detach().clone())
            fsdp.remove_parallel_state(layer)
            assert vars(layer).keys() == vars(before).keys()
            assert torch.equal(layer(torch.ones(2)), before(torch.ones(2)))
            assert type(layer.state_dict()["weight"]) is torch.Tensor


def transformers_does_not_see_a_hidden_layer(mesh, rank):
    root, *_ = sharded(mesh)
    assert root[0]._is_fsdp_managed_module
    fsdp.hide_from_transformers(root[0])
    assert not hasattr(root[0], "_is_fsdp_managed_module")


CONTRACTS = [
    the_default_store_is_shared,
    the_default_group_counts_its_collectives,
    a_dtensor_has_a_local_part_at_an_offset,
    a_group_describes_its_parameters,
    a_gather_reads_the_padded_shard_and_can_be_served,
    a_rank_with_no_backward_pass_can_join_a_reduction,
    a_step_goes_through_the_methods_that_are_wrapped,
    a_parameter_can_be_gathered_in_another_dtype,
    sharding_can_be_removed_and_applied_again,
    transformers_does_not_see_a_hidden_layer,
]


def check(contract):
    contract(init_device_mesh("cpu", (2,)), dist.get_rank())


@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.__name__)
def test_on_two_ranks(contract):
    run_ranks(check, 2, contract, timeout=30)


def abort_two_groups():
    groups = [dist.new_group(backend="nccl") for _ in range(2)]
    for group in groups:
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    process_groups.abort_together(groups[:: 1 - 2 * dist.get_rank()])
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.gpu
def test_ranks_may_abort_their_nccl_groups_in_any_order():
    run_ranks(abort_two_groups, 2, on_gpus=True, timeout=60)
