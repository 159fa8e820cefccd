"""`across_batch` against a plain loop that takes each global batch in one pass."""

import copy
import weakref

import pytest
import torch
import torchmetrics
from support import Linear, assert_close, error_of, extended, plain_fit, rows, trainer
from torch import nn
from torch.nn import functional

import abreast
from abreast.callbacks import Callback
from abreast.strategies import TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.utils.randomness import Seeds

ROWS, BATCH, K = 46, 4, 5


def tower():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


class Contrastive(abreast.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.towers = nn.ModuleList([tower(), tower()])
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def contrast(self, left, right):
        logits = left @ right.T * self.temperature.exp()
        return functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def loss(self, batch):
        return self.contrast(*self.across_batch(self.towers[0](batch[0]), self.towers[1](batch[0].flip(1))))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Balanced(Contrastive):
    """A loss for each sample, and a balancing loss for which each micro-batch sends one row of sums."""

    def loss(self, batch):
        routes = self.towers[0](batch[0]).softmax(-1)
        own = functional.mse_loss(self.towers[1](batch[0])[:, :2] * routes.amax(-1, True), batch[1])
        chosen = functional.one_hot(routes.argmax(-1), 3).sum(0, True)
        shares, counts = self.across_batch(routes.sum(0, True), chosen)
        return own + 3 * (shares.sum(0) * counts.sum(0)).sum() / counts.sum() ** 2


class Centred(Contrastive):
    """Each micro-batch has another loss of the joined rows, so its own pass cannot tell their gradient."""

    def loss(self, batch):
        hidden = self.towers[0](batch[0])
        return functional.mse_loss((hidden - self.across_batch(hidden).mean(0))[:, :2], batch[1])


class Twice(Contrastive):
    """The second call's rows depend on the first call's result."""

    def loss(self, batch):
        hidden = self.towers[0](batch[0])
        hidden = hidden / self.across_batch(hidden).std(0)
        return self.contrast(*self.across_batch(hidden, self.towers[1](batch[0])))


class Late(Contrastive):
    """Makes the call only in some updates."""

    def loss(self, batch):
        is_joined = int(batch[2][0]) // (BATCH * K) == 1
        return super().loss(batch) if is_joined else self.towers[0](batch[0]).square().mean()


class InABlock(Contrastive):
    def __init__(self):
        super().__init__()
        self.towers[1][1].register_forward_hook(lambda _, __, out: out - self.across_batch(out).mean(0))

    def loss(self, batch):
        return functional.mse_loss((self.towers[0](batch[0]) * self.towers[1](batch[0]))[:, :2], batch[1])


class ChangesItsBatch(Centred):
    def loss(self, batch):
        batch[0] *= 2
        return super().loss(batch)


class ReturnsItsWeight(Contrastive):
    """Some micro-batches have weight 0 or are skipped after the call, and their rows count all the same."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx % K == 3 else {"loss": loss, "weight": (batch_idx + 1) % K % 3}


class WithAHead(Contrastive):
    """Its running statistics must see the joined rows once."""

    def __init__(self):
        super().__init__()
        self.head = nn.BatchNorm1d(3, affine=False)

    def contrast(self, left, right):
        return super().contrast(self.head(left), right)


MODELS = WithAHead, Contrastive, Balanced, Centred, Twice, Late, InABlock, ChangesItsBatch, ReturnsItsWeight


def one_pass_each(module, epochs=2, clip=0.5):
    optimizer = module.configure_optimizers()
    for _ in range(epochs):
        for batch in rows(ROWS, BATCH * K):
            optimizer.zero_grad()
            module.loss(batch).backward()
            nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
    return module.state_dict()


def fitted(kind, strategy="auto", **options):
    options = {"max_epochs": 2, "micro_batches_per_step": K, "gradient_clip_val": 0.5} | options
    job = trainer(strategy=strategy, **options)
    job.fit(kind(), rows(ROWS, BATCH))
    return job.full_state_dict()


def all_fitted(strategy, options):
    return [fitted(kind, strategy, **options) for kind in MODELS]


def check_models(strategy, ranks, **options):
    found = run_ranks(all_fitted, ranks, strategy, options, on_gpus=options.get("accelerator") == "cuda", timeout=240)
    for kind, weights in zip(MODELS, found[0], strict=True):
        torch.testing.assert_close(
            weights, dict(one_pass_each(kind())), rtol=0, atol=2e-6, msg=lambda text, kind=kind: f"{kind}: {text}"
        )
    return found[0]


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        ("ddp", 3),
        ("fsdp", 2),
        extended("ddp_sharded", 2),
        extended("hsdp", 4),
        extended("dp", 2),
        extended(TensorParallelStrategy({"towers.0.0": "colwise", "towers.0.2": "rowwise"}), 2),
    ],
)
def test_the_weights_are_those_of_one_pass_over_the_global_batch(strategy, ranks):
    check_models(strategy, ranks)


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp", 3), extended("ddp", 2)])
def test_an_exact_run_has_the_same_bits_on_any_layout(strategy, ranks):
    assert_close(check_models(strategy, ranks, exact=True), all_fitted("single", {"exact": True}), 0)


def in_a_session(strategy):
    with abreast.Session(strategy=strategy, micro_batches_per_step=K, logger=False, enable_progress_bar=False) as run:
        model = run.setup_model(Contrastive())
        optimizer = run.setup_optimizer(model.configure_optimizers())

        def contrastive(batch):
            return model.contrast(*run.across_batch(model.towers[0](batch[0]), model.towers[1](batch[0].flip(1))))

        for batch in run.setup_loader(rows(ROWS, BATCH)).until(epoch=2):
            run.forward_backward(batch, lambda micro: model.towers[0](micro[0]).square().mean())
            run.forward_backward(batch, contrastive)
            run.optimizer_step(optimizer, max_norm=0.5)
        sizes = run.evaluate(rows(8, BATCH), lambda batch: {"rows": len(run.across_batch(batch[0]))})
        return run.full_state_dict(), sizes


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), extended("fsdp", 3)])
def test_a_session_adds_it_to_another_loss_and_evaluates_batch_by_batch(strategy, ranks):
    class Both(Contrastive):
        def loss(self, batch):
            return super().loss(batch) + self.towers[0](batch[0]).square().mean()

    weights, sizes = run_ranks(in_a_session, ranks, strategy)[0]
    assert_close(weights, one_pass_each(Both()), 2e-6)
    assert sizes == {"rows": BATCH}


class Noisy(Contrastive):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(6), torchmetrics.SumMetric()
        self.register_buffer("calls", torch.tensor(0))
        self.generator = torch.Generator().manual_seed(3)
        self.passes, self.graphs = 0, weakref.WeakSet()

    def encode(self, inputs):
        self.calls += 1
        noise = torch.rand(inputs.shape, generator=self.generator)
        return [each(functional.dropout(self.norm(inputs + noise), 0.3)) for each in self.towers]

    def training_step(self, batch, batch_idx):
        self.passes += 1
        self.seen.update(len(batch[0]))
        self.log("seen", self.seen)
        self.log("batches", 1, reduce_fx="sum")
        left, right = self.encode(batch[0])
        assert not self.graphs, "An earlier pass's activations are still alive."
        self.graphs.add(left)
        return self.contrast(*self.across_batch(left, right))


class Hooks(Callback):
    def __init__(self):
        self.calls = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.calls.append(("start", index))
        module.log("started", 1, reduce_fx="sum")

    def on_train_batch_end(self, trainer, module, output, batch, index):
        self.calls.append(("end", index))


def test_the_first_pass_has_the_same_noise_and_leaves_no_trace():
    module, reference, hooks = Noisy(), Noisy(), Hooks()
    job = trainer(micro_batches_per_step=K, callbacks=[hooks])
    job.fit(module, rows(ROWS, BATCH))
    optimizer, batches = reference.configure_optimizers(), list(enumerate(rows(ROWS, BATCH)))
    for start in range(0, len(batches), K):
        encoded = []
        for index, batch in batches[start : start + K]:
            Seeds(0, "training/0").apply("step", 0, index, 0)
            encoded.append(reference.encode(batch[0]))
        optimizer.zero_grad()
        reference.contrast(*map(torch.cat, zip(*encoded, strict=True))).backward()
        optimizer.step()
    assert_close(module.state_dict(), reference.state_dict(), 2e-6)
    assert job.callback_metrics == {"seen": ROWS, "batches": 12, "started": 12}
    assert hooks.calls == [(hook, index) for index in range(12) for hook in ("start", "end")]
    # Two for each micro-batch, and the one that found the call.
    assert module.passes == 2 * 12 + 1


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true"])
def test_other_precisions_match_one_big_batch(precision):
    for kind in Contrastive, Centred:
        job = trainer(max_epochs=2, precision=precision, gradient_clip_val=0.5)
        job.fit(whole := kind(), rows(ROWS, BATCH * K))
        assert_close(fitted(kind, precision=precision), whole.state_dict(), 1e-12 if "64" in precision else 5e-3)


class Manual(Centred):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def manually():
    job = trainer(strategy="ddp", gradient_clip_val=0.5, max_epochs=2)
    job.fit(Manual(), rows(ROWS, BATCH * K // 2))
    return job.full_state_dict()


def test_manual_optimization_joins_the_ranks_rows():
    assert_close(run_ranks(manually, 2)[0], one_pass_each(Centred()), 2e-6)


def step_of(function):
    return type("Step", (Contrastive,), {"training_step": function})


def drifting(self, batch, index):
    self.count = getattr(self, "count", 0) + 1
    return self.across_batch(self.towers[0](batch[0] * self.count)).square().mean()


def differentiating(self, batch, index):
    joined = self.across_batch(hidden := self.towers[0](batch[0]))
    return torch.autograd.grad(joined.square().sum(), hidden, create_graph=True)[0].square().mean()


def sometimes(self, batch, index):
    hidden = self.towers[0](batch[0])
    return (self.across_batch(hidden) if index % 2 else hidden).square().mean()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (step_of(drifting), {}, "the two passes gave it different rows"),
        (step_of(differentiating), {}, "takes a gradient through the result of across_batch"),
        (step_of(sometimes), {}, "another gives a loss with fewer calls"),
        (step_of(lambda self, batch, i: self.across_batch(batch[0][:, : 1 + i])), {}, "(4, 1) in batch 0, and"),
        (step_of(lambda self, batch, i: self.across_batch(batch)), {}, "plain tensors, and was given list"),
        (InABlock, {"activation_checkpointing": True}, "a block that activation checkpointing runs again"),
        (Manual, {"exact": True, "micro_batches_per_step": 1}, "across_batch under manual optimization"),
    ],
)
def test_what_cannot_be_right_is_refused(kind, options, message):
    assert message in error_of(fitted, kind, **options)


def in_a_pipeline():
    class Chain(Contrastive):
        def __init__(self):
            super().__init__()
            self.towers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))

        def loss(self, batch):
            return self.across_batch(self.towers(batch[0])).square().mean()

    return error_of(fitted, Chain, "pipeline")


@pytest.mark.extended
def test_a_pipeline_refuses_it():
    assert "cannot do across_batch. Use strategy='fsdp'" in run_ranks(in_a_pipeline, 2)[1]


def test_outside_a_trainer_it_returns_its_arguments():
    first, second = torch.ones(2), torch.zeros(3)
    module = copy.deepcopy(Contrastive())
    assert module.across_batch(first) is first
    assert [each.shape for each in module.across_batch(first, second, torch.tensor(1.0))] == [(2,), (3,), (1,)]


class Pair(tuple):
    def __new__(cls, inputs, targets):
        return super().__new__(cls, (inputs, targets))


def test_a_step_that_never_calls_it_may_have_batches_and_buffers_that_cannot_be_copied():
    module, batches = Linear(), [Pair(*batch[:2]) for batch in rows(8)]
    module.register_buffer("links", torch.eye(3).to_sparse())
    module.training_step = lambda batch, index: module.loss(batch)
    trainer().fit(module, batches)
    assert_close(module.net.state_dict(), {k.removeprefix("net."): v for k, v in plain_fit(Linear(), batches).items()})
