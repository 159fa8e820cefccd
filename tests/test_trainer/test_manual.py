"""Manual optimization."""

import pytest
import torch
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, trainer
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from abreast.strategies import DDPStrategy
from abreast.testing import run_ranks
from abreast.testing.data import Rows


class GAN(Linear):
    automatic_optimization = False

    def build(self):
        return nn.ModuleList(nn.Sequential(nn.Linear(a, 8), nn.Tanh(), nn.Linear(8, b)) for a, b in [(6, 2), (2, 1)])

    def iterate(self, batch, optimizers, scheduler, backward):
        (generator, critic), (for_generator, for_critic) = self.net, optimizers
        fake = generator(batch[0])
        for_critic.zero_grad()
        backward(softplus(-critic(batch[1])).mean())
        backward(softplus(critic(fake.detach())).mean())
        nn.utils.clip_grad_norm_(critic.parameters(), 0.2)
        for_critic.step()
        critic[0].weight.data.clamp_(-0.5, 0.5)
        for_generator.zero_grad()
        backward(softplus(-critic(fake)).mean())
        for_generator.step()
        scheduler.step()

    def training_step(self, batch, batch_idx):
        self.iterate(batch, self.optimizers(), self.lr_schedulers(), self.manual_backward)
        self.log("rows", len(batch[2]), reduce_fx="sum")

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.01) for part in self.net]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


def fitted(kind, options=None, count=29):
    model, run = kind(), trainer(**{"max_epochs": 2, **(options or {})})
    with recorded_warnings() as messages:
        run.fit(model, rows(count))
    assert not messages
    return model.state_dict(), run.global_step, run.callback_metrics


def refusal(kind):
    return error_of(fitted, kind)


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [(1, "single"), (3, "ddp"), (3, DDPStrategy(bucket_cap_mb=1e-5, find_unused_parameters=False))],
)
def test_a_gan_matches_a_plain_loop_and_max_steps_counts_its_iterations(ranks, strategy):
    model = GAN()
    optimizers, (scheduler,) = model.configure_optimizers()
    batches = [*rows(29, batch_size=4 * ranks)] * 2
    for batch in batches:
        model.iterate(batch, optimizers, scheduler, torch.Tensor.backward)
    options = {"strategy": strategy, "max_steps": len(batches), "max_epochs": None}
    for weights, steps, metrics in run_ranks(fitted, ranks, GAN, options):
        assert_close(weights, model.state_dict())
        assert (steps, metrics) == (len(batches), {"rows": 29})


class ByHand(Linear):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class PlainBackward(ByHand):
    def manual_backward(self, loss):
        loss.backward()


class AssignedGradients(ByHand):
    def manual_backward(self, loss):
        for parameter, gradient in zip(self.parameters(), torch.autograd.grad(loss, [*self.parameters()]), strict=True):
            parameter.grad = gradient


class WithClosure(ByHand):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure)


@pytest.mark.parametrize("kind", [PlainBackward, AssignedGradients, WithClosure])
def test_other_ways_to_make_a_gradient(kind):
    expected = plain_fit(Linear(), rows(29, batch_size=12), 2)
    for weights, *_ in run_ranks(fitted, 3, kind):
        assert_close(weights, expected)


class LineSearch(WithClosure):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def test_a_line_search_sees_the_global_loss():
    alone = LineSearch()
    trainer(max_epochs=2).fit(alone, rows(24, batch_size=8))
    assert_close(run_ranks(fitted, 2, LineSearch, None, 24)[1][0], alone.state_dict(), 1e-4)


class ReturningEarly(ByHand):
    def training_step(self, batch, batch_idx):
        if batch_idx not in (0, 3):
            super().training_step(batch, batch_idx)


def test_a_rank_that_returns_early_follows_the_others():
    expected = plain_fit(Linear(), DataLoader(Rows(24), batch_sampler=[range(4, 8), range(8, 12), range(16, 24)]), 2)
    for weights, *_ in run_ranks(fitted, 2, ReturningEarly, None, 24):
        assert_close(weights, expected)


class TakingTurns(GAN):
    def training_step(self, batch, batch_idx):
        self.optimizers()[batch_idx % 2].step()


class UnevenSchedule(GAN):
    def training_step(self, batch, batch_idx):
        self.optimizers()[0].step()
        if batch_idx == 0:
            self.lr_schedulers().step()


@pytest.mark.parametrize(
    ("kind", "cause"), [(TakingTurns, "another steps optimizer 1"), (UnevenSchedule, "learning rates")]
)
def test_ranks_that_part_ways_get_an_error_and_not_a_hang(kind, cause):
    for message in run_ranks(refusal, 2, kind):
        assert cause in message
        assert "self.global_step" in message


class Accumulating(ByHand):
    by = "batch_idx"

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if (batch_idx if self.by == "batch_idx" else self.global_step) % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def accumulating():
    with recorded_warnings() as messages:
        trainer().fit(Accumulating(), rows(32))
    return messages, fitted(type("ByStep", (Accumulating,), {"by": "global_step"}), count=32)[0]


def test_accumulating_by_batch_idx_gets_a_warning_and_by_global_step_the_weights_of_one_process():
    (message,), weights = run_ranks(accumulating, 2)[0]
    assert message.startswith("At step 0, a rank called manual_backward and returned")
    trainer(max_epochs=2).fit(alone := Accumulating(), rows(32, batch_size=8))
    assert_close(weights, alone.state_dict())


def poisoned():
    model = ByHand()
    with recorded_warnings() as messages:
        trainer().fit(model, DataLoader(Rows(16, poisoned=5), batch_size=4))
    return model.state_dict(), messages


def test_a_non_finite_gradient_drops_the_step():
    weights, messages = run_ranks(poisoned, 2)[0]
    assert_close(weights, plain_fit(Linear(), DataLoader(Rows(16), batch_sampler=[range(8, 16)])))
    assert "micro-batch 1 on rank 1" in messages[0]


def test_the_trainer_steps_a_scheduler_that_names_an_interval():
    class Scheduled(ByHand):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    run = trainer()
    run.fit(Scheduled(), rows(8))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.025


def test_accumulation_is_refused_before_the_first_step():
    assert "a rank cannot accumulate" in error_of(trainer(global_batch_size=8).fit, ByHand(), rows(8))
