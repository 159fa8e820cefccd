"""The meaning of the private APIs for tensors, autograd and dispatch modes."""

import pickle
import pickletools

import pytest
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from abreast._compat import autograd, dispatch, tensors


def test_a_version_counts_writes_through_views_and_not_through_data():
    tensor = torch.zeros(4)
    view, alias = tensor[:2], tensors.DATA_DESCRIPTOR.__get__(tensor)
    view.add_(1)
    alias.add_(1)
    alias.add_(1)
    assert (tensors.version_of(tensor), tensors.version_of(alias), tensor.tolist()) == (1, 2, [3, 3, 2, 2])
    assert (tensors.is_view(view), tensors.is_view(tensor)) == (True, False)
    with autograd.preserve_version(tensor):
        tensor.zero_()
    tensors.DATA_DESCRIPTOR.__set__(tensor, torch.ones(1))
    assert (tensors.version_of(tensor), tensor.tolist()) == (1, [1])


def test_a_storage_counts_its_tensors_and_its_python_object():
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    assert tensors.storage_use_count(storage) == 2
    alias = tensor.data
    assert tensors.storage_use_count(storage) == 3
    del alias
    assert tensors.storage_use_count(storage) == 2


def test_torch_function_can_be_turned_off_for_subclasses_or_for_modes_too():
    seen = []

    class Subclass(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append("subclass")

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("mode")
            return func(*args)

    leaf = tensors.make_parameter_subclass(Subclass, values := torch.ones(2))
    with Mode():
        with tensors.DisableTorchFunction():
            assert (leaf.data_ptr(), leaf.is_leaf) == (values.data_ptr(), True)
        with tensors.DisableTorchFunctionSubclass():
            leaf.neg()
        leaf.neg()
    assert seen == ["mode", "mode", "subclass"]
    assert type(leaf) is Subclass and isinstance(leaf, nn.Parameter)


def test_foreach_kernels_do_what_a_loop_does():
    values = [torch.zeros(2), torch.zeros(1)]
    tensors.foreach_copy_(values, [torch.tensor([0.5, 1.0]), torch.tensor([2.0])])
    tensors.foreach_add_(values, torch.ones(()), alpha=1.0)
    tensors.foreach_mul_(values, torch.tensor(2.0))
    assert [norm.item() for norm in tensors.foreach_norm(values)] == [5, 6]
    (norm,) = tensors.foreach_norm([torch.full((4,), 60000.0, dtype=torch.float16)], 2, dtype=torch.float32)
    assert norm.item() == 120000


def test_trees_are_walked_through_tuples_lists_and_dicts():
    tree = ([1, "a"], {"key": 2})
    assert tensors.tree_leaves(tree) == [1, "a", 2]
    assert tensors.tree_map_only(int, str, tree) == (["1", "a"], {"key": "2"})


def test_a_pickled_tensor_names_the_storage_loader():
    words = [argument for _, argument, _ in pickletools.genops(pickle.dumps(torch.ones(1), protocol=2))]
    assert " ".join(tensors.STORAGE_LOADER) in words


def test_a_backward_pass_knows_which_nodes_it_will_run():
    used, unused = (torch.ones(1, requires_grad=True) for _ in range(2))
    nodes, answers = [get_gradient_edge(tensor).node for tensor in (used, unused)], []
    loss = used.sum()
    loss.register_hook(lambda _: answers.extend(map(autograd.will_execute_node, nodes)))
    loss.backward()
    assert answers == [True, False]


def test_only_a_reentrant_checkpoint_runs_in_a_functions_forward():
    answers, tensor = [], torch.ones(1, requires_grad=True)

    def block(values):
        answers.append(autograd.is_in_function_forward())
        return values * 2

    checkpoint(block, tensor, use_reentrant=True)
    checkpoint(block, tensor, use_reentrant=False)
    with torch.no_grad():
        block(tensor)
    assert answers == [True, False, False]


def test_both_kinds_of_gradient_hook_are_seen_until_they_are_removed():
    for register in Tensor.register_hook, Tensor.register_post_accumulate_grad_hook:
        handle = register(tensor := torch.ones(1, requires_grad=True), print)
        assert autograd.has_gradient_hooks(tensor)
        handle.remove()
        assert not autograd.has_gradient_hooks(tensor)


def test_dispatch_modes_can_be_lifted_off_and_come_back_in_order():
    seen, tensor = [], torch.ones(1)

    class Mode(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((self, dispatch.is_mutating(func)))
            return func(*args, **(kwargs or {}))

    with Mode() as first, Mode() as second, Mode() as third:
        with dispatch.without_modes_above(first):
            tensor.neg_()
        with dispatch.without_modes_above(None):
            tensor.neg()
        tensor.neg()
    assert seen == [(first, True), (third, False), (second, False), (first, False)]


def test_reading_a_number_dispatches_to_one_operator():
    reads = []

    class Watching(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.append(dispatch.reads_scalar(func))
            return func(*args, **(kwargs or {}))

    value = torch.ones(())
    with Watching():
        value.item(), float(value), bool(value), value + 1
    assert reads == [True, True, True, False]


def test_a_callback_runs_at_the_end_of_the_backward_pass_that_has_queued_it():
    events, leaf = [], torch.ones(1, requires_grad=True)

    def inner(value):
        events.append(autograd.is_in_backward())
        if torch.is_grad_enabled():
            value.register_hook(lambda _: autograd.call_after_backward(lambda: events.append("inner end")))
        return value * 2

    leaf.register_hook(lambda _: events.append("outer"))
    checkpoint(inner, leaf, use_reentrant=True).backward()
    assert events == [False, True, "inner end", "outer"]


def test_a_schema_tells_which_arguments_are_written():
    aten, (first, second, third) = torch.ops.aten, torch.zeros(3, 1)
    assert dispatch.written_tensors(aten._foreach_add_.List, ([first, second], [third, third]), {}) == [first, second]
    assert dispatch.written_tensors(aten.add.out, (first, second), {"out": third})[0] is third
    operators = aten._foreach_add_.List, aten._fused_adamw_.default, aten._foreach_norm.Scalar, aten.add.Tensor
    assert list(map(dispatch.is_multi_tensor_pointwise, operators)) == [True, True, False, False]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_start_of_an_activation_checkpoint_shows(is_reentrant):
    seen, ones = [autograd.innermost_checkpoint()], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(autograd.innermost_checkpoint()) or x * 2, ones, use_reentrant=is_reentrant)
    assert seen[0] == autograd.innermost_checkpoint() != seen[1]
