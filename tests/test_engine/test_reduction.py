"""Summing gradients: buckets, unused parameters, sparse gradients and communication hooks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, trainer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

from abreast.callbacks import Callback
from abreast.distributed import torch_communicator as distributed
from abreast.engine.reduce.buckets import plan_buckets
from abreast.strategies import DDPStrategy
from abreast.testing import check_conformance, run_ranks

TINY = 1e-5


def test_a_bucket_for_each_parameter_gives_the_same_answer():
    check_conformance(
        DDPStrategy(bucket_cap_mb=TINY),
        ["branches", "skipped_batches", "nan_on_one_rank", "tied_and_frozen_weights"],
        3,
    )


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 50), st.sampled_from([torch.float32, torch.bfloat16]))), st.integers(1, 300))
def test_every_parameter_is_in_one_bucket_of_its_type(kinds, cap):
    parameters = {key: torch.zeros(size, dtype=dtype) for key, (size, dtype) in enumerate(kinds)}
    plan = plan_buckets(parameters, cap)
    assert sorted(key for keys in plan for key in keys) == list(parameters)
    for keys in plan:
        assert len({parameters[key].dtype for key in keys}) == 1
        assert sum(parameters[key].nbytes for key in keys[:-1]) < cap


class Deep(Linear):
    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


class WithSpareHead(Deep):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


def events_of_each_update(kind, cap):
    """When collectives start, relative to the first layer's gradient, which is the last of a backward pass."""
    updates, model = [], kind()

    def watched(send, *args, **kwargs):
        if updates:
            updates[-1].append("send")
        return send(*args, **kwargs)

    class Marks(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx % 4 < 2:
                updates.append([])

    dist.all_reduce, distributed._post = partial(watched, dist.all_reduce), partial(watched, distributed._post)
    model.net[0].weight.register_hook(lambda _: updates[-1].append("backward"))
    trainer(strategy=DDPStrategy(bucket_cap_mb=cap), global_batch_size=16, callbacks=[Marks()]).fit(model, rows(64))
    return updates[:-1]


@pytest.mark.parametrize("kind", [Deep, WithSpareHead])
def test_a_small_model_takes_one_collective_for_each_update(kind):
    assert run_ranks(events_of_each_update, 2, kind, 25)[0] == [["backward", "backward", "send"]] * 3


@pytest.mark.parametrize(("kind", "buckets"), [(Deep, 5), (WithSpareHead, 6)])
def test_buckets_are_sent_once_and_while_the_last_backward_runs(kind, buckets):
    events = run_ranks(events_of_each_update, 2, kind, TINY)[0][-1]
    assert events[:4] == ["backward", "send", "send", "send"]
    assert (events.count("send"), events.count("backward")) == (buckets, 2)


class Reentrant(Deep):
    """The middle layer's gradient arrives twice in one backward pass, and autograd cannot foresee it."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(3))

    def loss(self, batch):
        hidden = self.net[0](batch[0])
        for _ in range(2):
            hidden = checkpoint(self.net[2], hidden, use_reentrant=True).tanh()
        return nn.functional.mse_loss(self.net[4](hidden), batch[1])


class Sparse(Linear):
    def build(self):
        return nn.ModuleList([nn.Embedding(40, 6, sparse=True), nn.Linear(6, 2)])

    def loss(self, batch):
        return nn.functional.mse_loss(self.net[1](batch[0] * self.net[0](batch[2] // 3)), batch[1])


class SparseByFunction(Sparse):
    def build(self):
        return nn.ModuleList([nn.Embedding(40, 6), nn.Linear(6, 2)])

    def loss(self, batch):
        found = nn.functional.embedding(batch[2] // 3, self.net[0].weight, sparse=True)
        return nn.functional.mse_loss(self.net[1](batch[0] * found), batch[1])


class SparseAndTied(Sparse):
    def loss(self, batch):
        return super().loss(batch) + (batch[0] @ self.net[0].weight.T).square().mean() / 10


class ChannelsLast(Linear):
    def build(self):
        layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 2, (3, 1)), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, fused=True)


class WithOutsideParameter(Linear):
    def __init__(self):
        super().__init__()
        self.outside = [torch.ones((), requires_grad=True)]

    def loss(self, batch):
        return super().loss((batch[0] * self.outside[0], batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.outside], lr=0.1)


def fitted(kind, options):
    model = kind()
    trainer(max_epochs=2, global_batch_size=16, **options).fit(model, rows(37))
    return model.state_dict()


@pytest.mark.parametrize(
    "kind", [Reentrant, Sparse, SparseByFunction, SparseAndTied, ChannelsLast, WithOutsideParameter]
)
def test_unusual_gradients_match_a_plain_loop(kind):
    expected = plain_fit(kind(), rows(37, batch_size=16), 2)
    for weights in run_ranks(fitted, 3, kind, {"strategy": DDPStrategy(bucket_cap_mb=TINY)}):
        assert_close(weights, expected)


class SparseAdam(Sparse):
    def configure_optimizers(self):
        return [torch.optim.SparseAdam(self.net[0].parameters(), 0.1), torch.optim.SGD(self.net[1].parameters(), 0.1)]


def test_sparse_gradients_stay_sparse_and_are_clipped():
    model = SparseAdam()
    optimizers = model.configure_optimizers()
    for batch in [*rows(37, batch_size=16)] * 2:
        model.zero_grad()
        model.loss(batch).backward()
        norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= min(1, 0.1 / (norm + 1e-6))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(run_ranks(fitted, 2, SparseAdam, {"gradient_clip_val": 0.1})[1], model.state_dict())


class Unfreezing(Deep):
    """One layer thaws inside a step, on the ranks that run it, and another joins the optimizer later."""

    def __init__(self):
        super().__init__()
        self.net[:3].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if batch_idx >= 2:
            self.net[2].requires_grad_(True)
        return self.loss(batch)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.net[0].requires_grad_(True).parameters()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[2:].parameters(), lr=0.1)


def test_layers_can_be_unfrozen_during_a_run():
    expected = fitted(Unfreezing, {})
    assert not any(torch.equal(expected[name], start) for name, start in Unfreezing().state_dict().items())
    assert_close(run_ranks(fitted, 3, Unfreezing, {})[2], expected)


def with_hook(name):
    calls = []
    hook = getattr(default_hooks, name, None) or powerSGD_hook.powerSGD_hook
    state = None
    if name == "power":
        state = powerSGD_hook.PowerSGDState(None, 6, start_powerSGD_iter=2, min_compression_rate=0.1)

    def counted(state, bucket):
        calls.append(bucket.index())
        return hook(state, bucket)

    strategy = DDPStrategy(ddp_comm_hook=counted, ddp_comm_state=state, bucket_cap_mb=3e-4)
    return fitted(Deep, {"strategy": strategy}), calls


@pytest.mark.parametrize(
    ("name", "tolerance"), [("allreduce_hook", 1e-5), ("fp16_compress_hook", 1e-3), ("power", 0.02)]
)
def test_torchs_communication_hooks(name, tolerance):
    (first, calls), (second, _) = run_ranks(with_hook, 2, name)
    assert calls == [0, 1] * 6
    assert_close(first, second, 0)
    assert_close(first, plain_fit(Deep(), rows(37, batch_size=16), 2), tolerance)


class Strict(WithSpareHead):
    @property
    def find_unused_parameters(self):
        return False


def strict_refusal(kind, options):
    return error_of(fitted, kind, options)


@pytest.mark.parametrize(
    ("kind", "options", "ranks"),
    [
        (WithSpareHead, {"find_unused_parameters": False}, 1),
        (WithSpareHead, {"find_unused_parameters": False, "strategy": "dp"}, 2),
        (WithSpareHead, {"strategy": "ddp_find_unused_parameters_false"}, 2),
        (WithSpareHead, {"strategy": DDPStrategy(find_unused_parameters=False)}, 2),
        (Strict, {}, 2),
    ],
)
def test_strict_mode_names_the_unused_parameters(kind, options, ranks):
    for message in run_ranks(strict_refusal, ranks, kind, options):
        assert "at step 0: spare.weight, spare.bias." in message


class Alternating(WithSpareHead):
    def training_step(self, batch, batch_idx):
        return (
            self.loss(batch) + (self.spare.weight.sum() + self.spare.bias.sum()) * 1e-3
            if batch_idx % 4 == 0
            else self.loss(batch)
        )


@pytest.mark.parametrize("strategy", ["ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true"])
def test_a_parameter_that_any_rank_used_is_not_unused(strategy):
    first, second = run_ranks(fitted, 2, Alternating, {"strategy": strategy})
    assert_close(first, second, 0)


def test_switches_that_disagree_are_both_named():
    message = error_of(trainer, strategy="ddp_find_unused_parameters_false", find_unused_parameters=True)
    assert "Trainer(find_unused_parameters=True)" in message
    assert "ddp_find_unused_parameters_false" in message
    message = error_of(trainer(strategy=DDPStrategy(find_unused_parameters=True)).fit, Strict(), rows(4))
    assert "Strict.find_unused_parameters is False" in message
    assert "DDPStrategy(find_unused_parameters=True)" in message
    assert "Trainer(find_unused_parameters=True)" in error_of(
        trainer(find_unused_parameters=True).fit, Strict(), rows(4)
    )


def test_the_same_layout_gives_the_same_bits():
    first, second = (run_ranks(fitted, 3, Deep, {"strategy": DDPStrategy(bucket_cap_mb=1e-4)})[0] for _ in range(2))
    assert_close(first, second, 0)


def drifting():
    class Drifting(Linear):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.net.bias.data += batch_idx

    with recorded_warnings() as messages:
        return fitted(Drifting, {}), messages


def test_weights_that_drift_apart_are_named_and_reset():
    (first, messages), (second, _) = run_ranks(drifting, 2)
    assert "reset to rank 0's: net.bias." in messages[0]
    assert_close(first, second, 0)


def unlike_models():
    model = Linear()
    model.extra = nn.Linear(2, 2 + dist.get_rank())
    return error_of(trainer().fit, model, rows(8))


def test_ranks_with_different_models_are_refused():
    for message in run_ranks(unlike_models, 2):
        assert "extra.weight is torch.float32 (2, 2) on rank 0 and torch.float32 (3, 2) on rank 1" in message


class AssignedOutOfOrder(Deep):
    def __init__(self):
        super().__init__()
        self.first = self.net[0]
        self.net[0] = nn.Identity()

    def loss(self, batch):
        return super().loss([self.first(batch[0]), batch[1]])


def sends_before_the_last_gradient():
    model, events = AssignedOutOfOrder(), []
    post = distributed._post
    distributed._post = lambda *args: events.append("send") or post(*args)
    model.first.weight.register_hook(lambda _: events.append("last"))
    model.net[-1].weight.register_hook(lambda _: events.clear())
    trainer(strategy=DDPStrategy(bucket_cap_mb=TINY)).fit(model, rows(32))
    return events.index("last"), model.state_dict()


def test_buckets_are_sent_in_the_order_that_backward_was_seen_to_take():
    sent, weights = run_ranks(sends_before_the_last_gradient, 2)[0]
    assert sent >= 2
    assert_close(weights, plain_fit(AssignedOutOfOrder(), rows(32, 8)))
