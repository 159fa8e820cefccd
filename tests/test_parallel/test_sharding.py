"""Sharded optimizers and FSDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, assert_close, error_of, plain_fit, rows, trainer
from test_trainer.test_manual import GAN, PlainBackward, ReturningEarly
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import clip_grad_norm_ as limit_norm

from abreast._compat.dtensor import local
from abreast.parallel.optimizers.owners import assign_owners
from abreast.strategies import FSDPStrategy, PipelineStrategy, TensorParallelStrategy, is_sharded
from abreast.testing import check_conformance, run_ranks
from abreast.testing.tasks import TENSOR_PLAN, Block, Network


class Blocks(Linear):
    def build(self):
        return Network(nn.Linear(6, 8), 2)


def units_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, FSDPModule)]


def whole(run):
    """Rank 0's weights, on every rank."""
    box = [run.full_state_dict()]
    dist.broadcast_object_list(box)
    return box[0]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9))
def test_owners_loads_differ_by_at_most_one_parameter(sizes, ranks):
    loads = [0] * ranks
    owners = assign_owners(sizes, loads)
    assert loads == [sum(size for size, owner in zip(sizes, owners, strict=True) if owner == r) for r in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes)


def held(strategy):
    class Adagrad(Blocks):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters())

    model, run = Adagrad(), trainer(strategy=strategy)
    run.fit(model, rows(16))
    state = sum(local(entry["sum"]).numel() for entry in run.optimizers[0].state.values())
    return sum(local(parameter).numel() for parameter in model.parameters()), state


@pytest.mark.parametrize(("strategy", "copies_of_weights"), [("ddp_sharded", 2), ("fsdp", 1)])
def test_each_rank_holds_half_of_the_state(strategy, copies_of_weights):
    size = sum(parameter.numel() for parameter in Blocks().parameters())
    weights, states = zip(*run_ranks(held, 2, strategy), strict=True)
    assert (sum(weights), sum(states)) == (copies_of_weights * size, size)
    assert max(states) < 0.52 * size


class SelfSharding(Blocks):
    def configure_model(self):
        if self.trainer and not is_sharded(self.net):
            fully_shard(self.net.blocks[1].up, mesh=self.device_mesh["shard"])
            fully_shard(self.net)


class TiedBlocks(Blocks):
    def __init__(self):
        super().__init__()
        self.net.blocks.append(copy.deepcopy(self.net.blocks[1]))
        self.net.blocks[2].up.weight = self.net.blocks[0].up.weight


def by_name(name, layer):
    return name.endswith(("down", "blocks.0"))


def wrapped(kind, options):
    model = kind()
    twin, run = (
        copy.deepcopy(model),
        trainer(strategy=FSDPStrategy(**options), global_batch_size=12, gradient_clip_val=9),
    )
    run.fit(model, rows(29))
    assert_close(whole(run), plain_fit(twin, rows(29, batch_size=12)))
    assert run.model is model
    assert isinstance(run.model_wrapped, FSDPModule)
    return units_of(model)


@pytest.mark.parametrize(
    ("kind", "options", "units"),
    [
        (Blocks, {"cpu_offload": True, "reshard_after_forward": False}, ["net.blocks.0", "net.blocks.1"]),
        (Blocks, {"wrap_policy": {Network}}, ["net"]),
        (Blocks, {"wrap_policy": by_name}, ["net.blocks.0", "net.blocks.0.down", "net.blocks.1.down"]),
        (TiedBlocks, {}, ["net.blocks.1"]),
        (SelfSharding, {}, ["net", "net.blocks.1.up"]),
    ],
)
def test_units(kind, options, units):
    assert run_ranks(wrapped, 2, kind, options)[0] == units


def test_units_that_only_some_ranks_run():
    check_conformance(FSDPStrategy(wrap_policy={nn.Linear}), "branches", 3)


class Shuffled(Blocks):
    """Micro-batches run the blocks in different orders and numbers, through different methods, and in place."""

    def loss(self, batch):
        hidden = self.net.entry(batch[0][:, None])
        for place in [(0, 1), (1, 0), (1, 1, 0), ()][int(batch[2][0]) // 4 % 4]:
            block = self.net.blocks[place]
            hidden = torch.relu_(block(hidden) if place else block.forward(hidden))
        return nn.functional.mse_loss(hidden[:, 0] @ self.net.head.weight.T, batch[1])


def shuffled(strategy):
    run = trainer(strategy=strategy, global_batch_size=12, max_epochs=2)
    run.fit(Shuffled(), rows(29))
    return run.full_state_dict()


def test_units_in_another_order_on_each_rank_are_never_mixed_up():
    assert_close(run_ranks(shuffled, 3, "fsdp")[0], shuffled("single"))


class Decoding(Block):
    def decode(self, hidden):
        return self(hidden) @ self.up.weight.T @ self.down.weight.T


class Sampling(Blocks):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.net.blocks = nn.ModuleList(Decoding(0.0) for _ in range(2))

    def validation_step(self, batch, batch_idx):
        hidden = self.net.entry(batch[0])
        for _ in range(batch_idx + 1):
            hidden = self.net.blocks[batch_idx % 2].decode(hidden)
        self.log("size", hidden.abs().mean())

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            with torch.no_grad():
                self.log("sample", self.net(torch.ones(1, 6)).sum())


def sampled(strategy, after=True):
    model, run = Sampling(), trainer(strategy=strategy, global_batch_size=8, max_epochs=2)
    run.fit(model, rows(16), rows(9))
    return run.callback_metrics | ({"after": model.net(torch.ones(1, 6)).sum().item()} if after else {})


def test_other_methods_than_forward_in_steps_in_hooks_on_one_rank_and_after_the_run():
    assert run_ranks(sampled, 2, "fsdp") == [pytest.approx(sampled("single"), abs=1e-5)] * 2


def adversarial(strategy):
    run = trainer(strategy=strategy, max_epochs=2)
    run.fit(GAN(), rows(29, batch_size=12 // run.world_size))
    return run.full_state_dict()


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp", FSDPStrategy(wrap_policy={nn.Conv1d, nn.Linear})])
def test_a_gan(strategy):
    assert_close(run_ranks(adversarial, 3, strategy)[0], adversarial("single"))


def refusals():
    class ShardsItself(Blocks):
        def configure_model(self):
            fully_shard(self)

    def fit(model, strategy="fsdp"):
        return error_of(trainer(strategy=strategy).fit, model, rows(16))

    sharded = Blocks()
    trainer(strategy="fsdp").fit(sharded, rows(8))
    assert "self.manual_backward" in fit(PlainBackward())
    assert "no rank may return" in fit(ReturningEarly())
    assert "Shard only the layers in it" in fit(ShardsItself())
    assert "wrap_policy matches no layer" in fit(Blocks(), FSDPStrategy(wrap_policy={nn.Conv2d}))
    assert "full_state_dict" in fit(sharded, "single")
    student, hooked = Blocks(), Blocks()
    student.teacher = sharded.net
    assert "teacher is sharded as a part of another Module" in fit(student, "pipeline")
    hooked.net.head.weight.register_hook(torch.zeros_like)
    assert "lose the gradient hooks on net.head.weight" in fit(hooked)
    assert "needs a multiple of 3 ranks" in error_of(trainer, strategy=TensorParallelStrategy(size=3))
    assert "cpu_offload is an option of FSDP" in error_of(trainer, strategy=PipelineStrategy(cpu_offload=True))


def test_refusals():
    run_ranks(refusals, 2)


def one_model_under_every_strategy():
    model, twin = Blocks(), Blocks()
    strategies = ["fsdp", "fsdp", "auto", "ddp", TensorParallelStrategy(TENSOR_PLAN), "pipeline", "pipeline", "fsdp"]
    for strategy in [*strategies, FSDPStrategy(wrap_policy={Network}), "ddp_sharded"]:
        run = trainer(strategy=strategy, global_batch_size=8)
        for _ in range(2):
            run.fit(model, rows(12))
            expected = plain_fit(twin, rows(12, batch_size=8))
            assert_close(run.test(model, rows(4))[0]["test_loss"], twin.loss(next(iter(rows(4)))).item())
        assert_close(run.predict(model, rows(5)), [twin.net(batch[0]) for batch in rows(5)])
        assert_close(whole(run), expected)
    assert [type(layer) for layer in model.modules()] == [type(layer) for layer in twin.modules()]
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
    assert_close(copy.deepcopy(model).state_dict(), expected)


def test_any_order_of_calls_and_strategies_keeps_the_trained_weights():
    run_ranks(one_model_under_every_strategy, 2)


def loaded_late(strategy):
    (job := trainer(strategy=strategy)).fit(model := Blocks(), rows(16))
    plain = Blocks()
    assert "Leave assign=True out" in error_of(model.load_state_dict, plain.state_dict(), assign=True)
    model.load_state_dict(plain.state_dict())
    for each in model, plain:
        each.net.blocks[0].load_state_dict(Blocks().net.blocks[1].state_dict())
    assert_close(whole(job), plain.state_dict(), 0)
    assert_close(job.predict(model, rows(8)), [plain.net(batch[0]) for batch in rows(8)])
    trainer(strategy="ddp").validate(model, rows(4))
    assert not any(layer._load_state_dict_pre_hooks for layer in model.modules())


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline", TensorParallelStrategy(TENSOR_PLAN)])
def test_a_divided_model_loads_a_plain_ones_weights(strategy):
    run_ranks(loaded_late, 2, strategy)


class WithTargetNetwork(Blocks):
    def __init__(self):
        super().__init__()
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(2))

    def loss(self, batch):
        self.target.load_state_dict(self.net.state_dict())
        output = self.gain.square() * self.net(batch[0])
        self.load_state_dict({}, strict=False)
        return nn.functional.mse_loss(self.gain * output, batch[1] + 0.1 * self.target(batch[0]))


def with_target_network():
    (job := trainer(strategy="fsdp", global_batch_size=8)).fit(WithTargetNetwork(), rows(32))
    return job.full_state_dict()


def test_a_step_goes_on_with_whole_weights_after_it_has_copied_a_network():
    assert_close(run_ranks(with_target_network, 2)[0], plain_fit(WithTargetNetwork(), rows(32, batch_size=8)))


class LoadingAfterBatches(Blocks):
    def on_train_batch_end(self, *_):
        self.load_state_dict({}, strict=False)


def loading_in_a_sharded_pipeline():
    job = trainer(strategy=PipelineStrategy(stages=2, fsdp=True), global_batch_size=16)
    return error_of(job.fit, LoadingAfterBatches(), rows(16))


@pytest.mark.extended
def test_a_load_that_would_lose_a_pipelines_gradients_is_refused():
    assert "would lose their gradients" in run_ranks(loading_in_a_sharded_pipeline, 4)[-1]


class Clipping(Blocks):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


class Penalised(Blocks):
    def loss(self, batch):
        return super().loss(batch) + sum(parameter.square().sum() for parameter in self.parameters())


def misused(kind, strategy):
    return error_of(trainer(strategy=strategy).fit, kind(), rows(16))


def test_a_penalty_on_shards_gets_the_way_out():
    assert all("use the optimizer's weight_decay" in message for message in run_ranks(misused, 2, Penalised, "fsdp"))


def test_clipping_in_a_hook_is_refused_under_a_pipeline():
    assert all("Clipping calls clip_grad_norm_" in message for message in run_ranks(misused, 2, Clipping, "pipeline"))


def clip_through_an_alias(module):
    limit_norm(module.parameters(), 0.1)


class ClippingInAHelper(Blocks):
    def on_before_optimizer_step(self, optimizer):
        self.tidy(2)

    def tidy(self, depth):
        return self.tidy(depth - 1) if depth else clip_through_an_alias(self)


class WithAnUnusedHelper(Blocks):
    def on_train_start(self):
        assert_close(torch.zeros(1), torch.zeros(1))

    def tidy(self):
        clip_through_an_alias(self)


class ClippingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            limit_norm(parameter, 0.01)
        return super().step(closure)


class ClippingOtherThings(WithAnUnusedHelper):
    def on_before_optimizer_step(self, optimizer):
        perturbation = torch.ones(2, requires_grad=True)
        perturbation.sum().backward()
        limit_norm(perturbation, 0.1)

    def configure_optimizers(self):
        return ClippingSGD(self.parameters(), lr=0.1)


def clipping_under_a_pipeline():
    job, model = trainer(strategy="pipeline"), ClippingInAHelper()
    message = error_of(job.fit, model, rows(16))
    untouched = job.full_state_dict()
    # The refusal ends with the call.
    clip_through_an_alias(model)
    (job := trainer(strategy="pipeline")).fit(ClippingOtherThings(), rows(16))
    return message, untouched, job.full_state_dict()


def test_clipping_is_found_in_the_helpers_of_a_hook_and_in_no_others():
    message, untouched, trained = run_ranks(clipping_under_a_pipeline, 2)[0]
    assert "ClippingInAHelper calls clip_grad_norm_" in message
    assert "gradient_clip_val" in message and "optimizer_step(max_norm=" in message
    assert_close(untouched, Blocks().state_dict(), 0)
    assert_close(trained, plain_fit(ClippingOtherThings(), rows(16)))
