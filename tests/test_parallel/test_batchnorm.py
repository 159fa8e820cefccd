"""Synchronised BatchNorm against BatchNorm over the joined batch."""

import copy

import pytest
import torch
from support import Linear, assert_close, plain_fit, rows, trainer
from torch import nn
from torch.utils.data import DataLoader

from abreast.strategies import DDPStrategy
from abreast.testing import run_ranks
from abreast.testing.data import Rows


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class Normalised(Linear):
    def build(self):
        return nn.Sequential(
            nn.Linear(6, 8),
            NormThenTanh(8),
            nn.Unflatten(1, (2, 2, 2)),
            nn.BatchNorm2d(2, momentum=None, affine=False),
            nn.Flatten(),
            nn.BatchNorm1d(8, track_running_stats=False),
            nn.Linear(8, 2),
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


class Manual(Normalised):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Penalised(Normalised):
    def loss(self, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(inputs).square().sum(), inputs, create_graph=True)
        return slope.square().mean() / 100


def synced(kind, options, count=29, convert=False):
    model = kind()
    if convert:
        model.net[5] = nn.SyncBatchNorm(8, track_running_stats=False)
        model.net[3] = nn.SyncBatchNorm(2, momentum=None, affine=False)
        model.net[1] = nn.Sequential(nn.SyncBatchNorm(8), nn.Tanh())
    types = [type(layer) for layer in model.modules()]
    trainer(max_epochs=2, **options).fit(model, rows(count))
    assert [type(layer) for layer in model.modules()] == types
    return {name.replace("1.0.", "1."): value for name, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Normalised, {"sync_batchnorm": True}),
        (Normalised, {"sync_batchnorm": True, "strategy": DDPStrategy(bucket_cap_mb=1e-5)}),
        (Manual, {"sync_batchnorm": True}),
        (Penalised, {"sync_batchnorm": True}),
    ],
)
def test_unequal_batches_and_an_idle_rank(kind, options):
    # The last update has batches of 4 and 1, and nothing for the third rank.
    expected = plain_fit(kind(), rows(29, batch_size=12), 2)
    for weights in run_ranks(synced, 3, kind, options):
        assert_close(weights, expected)


def test_under_dp_it_is_batchnorm_over_the_loaders_batch():
    expected = plain_fit(Normalised(), rows(28), 2)
    assert_close(run_ranks(synced, 3, Normalised, {"sync_batchnorm": True, "strategy": "dp"}, 28)[2], expected)


def test_torchs_own_layers_work_on_the_cpu_with_no_flag():
    expected = plain_fit(Normalised(), rows(29, batch_size=12), 2)
    assert_close(run_ranks(synced, 3, Normalised, {}, 29, True)[2], expected)


class Branching(Linear):
    """Even rows go through an extra BatchNorm, which some ranks therefore never reach."""

    def build(self):
        return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def loss(self, batch):
        hidden, even = self.net[0](batch[0]), batch[2] % 8 < 4
        if even.any():
            hidden = hidden.index_put((even,), self.net[1](hidden[even]).tanh())
        return nn.functional.mse_loss(self.net[2:](hidden), batch[1])


def test_a_layer_that_only_some_ranks_run():
    expected = plain_fit(Branching(), rows(36, batch_size=12), 2)
    for weights in run_ranks(synced, 3, Branching, {"sync_batchnorm": True}, 36):
        assert_close(weights, expected)


class Skipping(Normalised):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)


def test_a_skipped_batch_is_left_out_of_the_statistics():
    joined = DataLoader(Rows(16), batch_sampler=[range(4), range(8, 16)])
    assert_close(run_ranks(synced, 2, Skipping, {"sync_batchnorm": True}, 16)[1], plain_fit(Normalised(), joined, 2))


def copied_mid_run():
    class Copying(Normalised):
        def on_train_epoch_end(self):
            self.copies = [copy.deepcopy(self.net)]

    model = Copying()
    trainer(sync_batchnorm=True).fit(model, rows(8))
    inputs = Rows(5).inputs
    before = model.net[1].running_mean.clone()
    from_copy = model.copies[0](inputs)
    assert torch.equal(model.net[1].running_mean, before)
    assert_close(from_copy, model.net(inputs), 0)


def test_a_copy_made_during_the_run_is_an_ordinary_model():
    run_ranks(copied_mid_run, 2)


def test_without_it_all_ranks_count_every_micro_batch():
    first, second = run_ranks(synced, 2, Normalised, {}, 32)
    assert_close(first, second, 0)
    assert first["net.1.num_batches_tracked"] == 16
