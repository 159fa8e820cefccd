"""The meaning of the private APIs for optimizers, schedulers and clipping."""

from contextlib import closing

import pytest
import torch
from support import recorded_warnings
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from abreast._compat import clipping, optimizers
from abreast._compat.frames import caller
from abreast.utils.patching import Patches


def with_gradient():
    parameter = nn.Parameter(torch.linspace(-1, 1, 5))
    parameter.grad = torch.linspace(1, 3, 5)
    return parameter


@pytest.mark.parametrize(("kind", "kernel"), [(Adam, optimizers.fused_adam_), (AdamW, optimizers.fused_adamw_)])
def test_a_fused_kernel_takes_the_optimizers_step_and_leaves_the_count_to_its_caller(kind, kernel):
    expected, actual, step = with_gradient(), with_gradient(), torch.ones(())
    options = {"lr": 0.1, "weight_decay": 0.5, "eps": 1e-8, "amsgrad": False, "maximize": False}
    kind([expected], betas=(0.8, 0.9), fused=True, **options).step()
    with torch.no_grad():
        kernel([actual], [actual.grad], [torch.zeros(5)], [torch.zeros(5)], [], [step], beta1=0.8, beta2=0.9, **options)
    assert torch.equal(actual, expected) and step == 1


def warnings_of_a_scheduler(prepare):
    optimizer = SGD([with_gradient()], lr=0.1)
    scheduler = StepLR(optimizer, 1)
    assert optimizers.is_schedulers_wrapper(optimizer.step) and not optimizers.is_schedulers_wrapper(SGD.step)
    prepare(optimizer)
    with recorded_warnings() as messages:
        scheduler.step()
    return len(messages)


def test_the_marks_silence_a_schedulers_two_warnings():
    def replace_step(optimizer):
        optimizers.mark_as_stepped(optimizer)
        optimizer.step = lambda: None
        return optimizer.step

    assert (warnings_of_a_scheduler(id), warnings_of_a_scheduler(optimizers.mark_as_stepped)) == (1, 0)
    assert warnings_of_a_scheduler(replace_step) == 1
    assert warnings_of_a_scheduler(lambda each: optimizers.mark_as_schedulers_wrapper(replace_step(each))) == 0


def test_each_observer_of_a_step_is_seen():
    optimizer = SGD([with_gradient()], lr=0.1)
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in *own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        with register(print):
            assert optimizers.is_step_observed(optimizer, 0)
            assert optimizers.is_step_observed(optimizer, 1) == (register not in own)
        assert not optimizers.is_step_observed(optimizer, 0)
    with torch.autograd.profiler.profile():
        assert optimizers.is_step_observed(optimizer, 0)


def test_hooks_lie_in_the_hook_tables_and_can_be_reordered():
    optimizer, calls = SGD([with_gradient()], lr=0.1), []
    optimizer.register_step_post_hook(lambda *_: calls.append("earlier"))
    optimizers.run_post_hook_first(optimizer, optimizer.register_step_post_hook(lambda *_: calls.append("later")))
    optimizer.step()
    assert calls == ["later", "earlier"]
    for name in filter(lambda name: name.startswith("register_"), dir(optimizer)):
        getattr(optimizer, name)(print)
    tables = {name for name, value in vars(optimizer).items() if isinstance(value, dict) and print in value.values()}
    assert tables == set(filter(optimizers.is_hook_table, vars(optimizer)))


def test_an_optimizer_that_skips_torchs_constructor_runs_no_hooks():
    class Wrapper(Optimizer):
        def __init__(self):
            pass

        def step(self):
            pass

    assert optimizers.runs_step_hooks(SGD([with_gradient()], lr=0.1))
    assert not optimizers.runs_step_hooks(Wrapper())


def test_clipping_by_norm_is_seen_before_it_changes_a_gradient():
    parameter, seen = with_gradient(), []

    def check(parameters, frame):
        seen.append(([id(each) for each in parameters], parameter.grad.max().item()))
        assert clipping.is_in_clip_grad_norm(caller(0))

    with closing(Patches()) as patches:
        clipping.intercept_clip_grad_norm(patches.set, check)
        get_total_norm([parameter.grad])
        clip_grad_value_(parameter, 2)
        clip_grad_norm_((each for each in [parameter]), 1)
    clip_grad_norm_(parameter, 1)
    assert seen == [([id(parameter)], 2)]
    assert parameter.grad.norm().item() == pytest.approx(1, abs=1e-5)
    assert not clipping.is_in_clip_grad_norm(caller(0))
