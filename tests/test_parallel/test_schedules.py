"""A pipeline's schedules: their order, their idle time, and the backward pass in two parts."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sequence_models import Causal, plainly_fitted, texts
from support import Linear, assert_close, rows, trainer
from torch import nn
from torch.utils.data import DataLoader

from abreast.parallel.pipeline.schedules import SCHEDULES, idle_share, program, stages_per_rank
from abreast.parallel.pipeline.split_backward import backward_to_inputs
from abreast.strategies import PipelineStrategy
from abreast.testing import run_ranks

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@quick
@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(0, 12), st.booleans())
def test_every_pass_runs_once_even_if_each_send_waits_for_its_receiver(schedule, ranks, count, trains):
    programs, ran = [list(program(schedule, ranks, count, rank, trains=trains)) for rank in range(ranks)], []
    while any(programs):
        firsts = [own[0] for own in programs if own]
        able = [
            own
            for own in programs
            if own and (own[0].verb == "run" or {("send", own[0].action), ("receive", own[0].action)} <= set(firsts))
        ]
        assert able
        ran += [action for verb, action in (own.pop(0) for own in able) if verb == "run"]
    kinds = 1 + trains * (1 + (schedule == "zero_bubble"))
    assert len(ran) == len(set(ran)) == kinds * ranks * stages_per_rank(schedule) * count


@quick
@given(st.integers(2, 8), st.integers(1, 6))
def test_the_idle_shares_are_those_of_the_published_schedules(ranks, groups):
    count = ranks * groups
    for schedule, bubble in ("gpipe", 1), ("1f1b", 1), ("interleaved", 1 / 2), ("zero_bubble", 1 / 3):
        idle = bubble * (ranks - 1)
        assert idle_share(schedule, ranks, count) == pytest.approx(idle / (count + idle)), schedule


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_backward_pass_in_two_parts_gives_the_same_gradients(is_shared):
    first = nn.Linear(4, 4)
    net = nn.Sequential(first, nn.LayerNorm(4), first if is_shared else nn.Linear(4, 4), nn.Tanh())
    net[1].register_forward_hook(lambda _, inputs, output: output.register_hook(lambda gradient: 3 * gradient) and None)
    twin, (inputs, same) = copy.deepcopy(net), (each.requires_grad_() for each in torch.randn(1, 3, 4).repeat(2, 1, 1))
    twin(same).sum().backward()
    finish = backward_to_inputs([net(inputs).sum()], [None], [inputs])
    assert_close(inputs.grad, same.grad)
    assert [parameter.grad is not None for parameter in net.parameters()] == [is_shared] * (4 if is_shared else 6)
    finish()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (net, twin)))


class Noisy(Linear):
    """Before the blocks, a hook and the step draw random numbers, a sum is logged, and statistics are kept."""

    def build(self):
        blocks = (nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2)) for _ in range(6))
        return nn.ModuleDict({"stem": nn.BatchNorm1d(6), "blocks": nn.Sequential(*blocks), "head": nn.Linear(6, 2)})

    def on_train_batch_start(self, batch, batch_idx):
        batch[0].add_(torch.rand(()))
        self.seen.append(-1)

    def loss(self, batch):
        self.log("rows", len(batch[0]), reduce_fx="sum")
        targets = batch[1] + torch.rand(())
        return nn.functional.mse_loss(self.net.head(self.net.blocks(self.net.stem(batch[0]))), targets)


def noisy_run(strategy):
    model, run = Noisy(), trainer(strategy=strategy, global_batch_size=20, max_epochs=2)
    run.fit(model, rows(27), rows(10))
    return run.full_state_dict(), run.callback_metrics, model.seen.count(-1)


def runs_match(schedule):
    strategy = PipelineStrategy(schedule=schedule)
    found, expected = noisy_run(strategy), noisy_run("single")
    model, run = Causal("llama", num_hidden_layers=6), trainer(strategy=strategy, micro_batches_per_step=4)
    twin = copy.deepcopy(model)
    run.fit(model, DataLoader(texts(7), None))
    if weights := run.full_state_dict():
        assert_close(found, expected)
        assert_close(weights, plainly_fitted(twin, texts(7), 4), 2e-5)


def balanced_mixture():
    return Causal("mixtral", num_hidden_layers=4, output_router_logits=True, router_aux_loss_coef=0.5)


def balancing_losses_match():
    for schedule in "1f1b", "interleaved", "zero_bubble":
        run = trainer(strategy=PipelineStrategy(schedule=schedule), micro_batches_per_step=3)
        run.fit(balanced_mixture(), DataLoader(texts(5), None))
        assert schedule == "1f1b" or run.strategy.reason == schedule
        if weights := run.full_state_dict():
            assert_close(weights, plainly_fitted(balanced_mixture(), texts(5), 3), 2e-5)


def test_a_transformers_mixtures_balancing_loss_has_the_routers_of_all_stages():
    run_ranks(balancing_losses_match, 2)


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_three_ranks_give_one_processs_run(schedule):
    run_ranks(runs_match, 3, schedule)
