"""What is there for speed alone must leave the results as they are."""

import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from resuming import Signal
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, trainer, wait_until
from torch import nn
from torch.utils.data import DataLoader

from abreast.callbacks import GradientNormMonitor
from abreast.data.direct import Permutation, direct_order
from abreast.engine import torch_engine as engine
from abreast.engine.precision import LossScale
from abreast.recipes.batching import LengthGroupedSampler
from abreast.testing import run_ranks
from abreast.testing.data import Rows


class WithAdam(Linear):
    options = ()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4, **dict(self.options))


@pytest.mark.parametrize(
    ("options", "fused"), [({}, True), ({"amsgrad": True}, True), ({"fused": False}, False), ({"foreach": True}, None)]
)
def test_adam_is_fused_unless_its_user_chose(options, fused):
    kind = type("Chosen", (WithAdam,), {"options": options})
    (job := trainer(max_epochs=2)).fit(model := kind(), rows(40))
    assert job.optimizers[0].param_groups[0]["fused"] is fused
    assert_close(model.state_dict(), plain_fit(kind(), rows(40), 2), 1e-6)


class Replaced(WithAdam):
    def on_before_optimizer_step(self, optimizer):
        self.net.weight.grad = self.net.weight.grad.t().contiguous().t()


class Strided(WithAdam):
    def build(self):
        layer = nn.Linear(6, 2)
        layer.weight = nn.Parameter(torch.randn(2, 12)[:, ::2])
        return layer


@pytest.mark.parametrize("kind", [Replaced, Strided])
def test_tensors_that_the_fused_kernel_would_misread(kind):
    trainer().fit(model := kind(), rows(40))
    assert_close(model.state_dict(), plain_fit(kind(), rows(40)), 1e-6)


def test_autograd_still_notices_weights_that_were_stepped_under_it():
    class Stale(WithAdam):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            late = self.net.weight.square().sum()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.manual_backward(late)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trainer().fit(Stale(), rows(4))


class Poisoned(WithAdam):
    """The batch with row 12 has a loss of NaN, with no branch on the device's values."""

    def build(self):
        return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * torch.where((batch[2] == 12).any(), torch.nan, 1.0)
        self.log("loss", loss)
        return loss


def poisoned_by_hand(size, kind=Poisoned):
    model = kind()
    optimizer = model.configure_optimizers()
    for batch in (batch for batch in rows(40, size) if 12 not in batch[2]):
        optimizer.zero_grad()
        model.loss(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict()


class PoisonedNorm(Poisoned):
    def build(self):
        return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))


class PoisonedSGD(Poisoned):
    configure_optimizers = Linear.configure_optimizers


def judged_in_both_places(root, strategy, kind):
    """A GPU's way of dropping updates, run on the CPU beside the CPU's own, with a resume after the bad one."""
    results = []
    for devices in (), ("cpu",):
        engine._RUN_BEHIND_THE_HOST = devices
        with recorded_warnings() as messages:
            for stop in 3, None:
                options = {
                    "global_batch_size": 8,
                    "gradient_clip_val": 0.5,
                    "default_root_dir": root / str(len(devices)),
                }
                job = trainer(strategy=strategy, callbacks=[GradientNormMonitor(), Signal(stop)], **options)
                try:
                    job.fit(kind(), rows(40), ckpt_path="last")
                except SystemExit:
                    assert job.past_calls.latest.engine.judges_on_device == bool(devices)
        results.append((job.full_state_dict(), job.callback_metrics, [m for m in messages if "Dropped" in m]))
    return results


@pytest.mark.parametrize(
    ("strategy", "ranks", "kind"),
    [("single", 1, PoisonedNorm), ("ddp_sharded", 2, Poisoned), ("ddp_sharded", 2, PoisonedSGD), ("fsdp", 2, Poisoned)],
)
def test_updates_that_the_device_drops_are_those_that_the_host_would(tmp_path, strategy, ranks, kind):
    by_host, by_device = run_ranks(judged_in_both_places, ranks, tmp_path, strategy, kind)[0]
    assert_close(by_device[0], by_host[0] if kind is PoisonedNorm else poisoned_by_hand(8, kind))
    assert by_device[1] == pytest.approx(by_host[1], rel=1e-5)
    assert by_device[2] == by_host[2]
    assert len(by_device[2]) == 1


class LateLayer(Linear):
    """Its first update is bad, and one layer gets its first gradient, a sparse one, later than the other."""

    def build(self):
        return nn.ModuleList([nn.Linear(6, 2), nn.Embedding(3, 2)])

    def loss(self, batch):
        late = nn.functional.embedding(batch[2] % 3, self.net[1].weight, sparse=True) if batch[2][0] > 16 else 0
        return nn.functional.mse_loss(self.net[0](batch[0]) + late, batch[1]) * (1 if batch[2][0] else torch.nan)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, nesterov=True)


def test_the_device_drops_sgds_updates_too(monkeypatch):
    monkeypatch.setattr(engine, "_RUN_BEHIND_THE_HOST", ("cpu",))
    with recorded_warnings():
        (job := trainer()).fit(LateLayer(), rows(40))
    assert job.past_calls.latest.engine.judges_on_device
    assert_close(job.full_state_dict(), plain_fit(LateLayer(), list(rows(40))[1:]))


def test_a_run_that_the_device_only_drops_ends_at_its_next_report(monkeypatch):
    monkeypatch.setattr(engine, "_RUN_BEHIND_THE_HOST", ("cpu",))
    job = trainer(max_steps=100, log_every_n_steps=4, max_non_finite_steps=3)
    with recorded_warnings():
        assert "3 update(s) in a row, the last at step 2" in error_of(job.fit, Poisoned(), [list(rows(16))[3]] * 100)
    assert job.global_step == 4


def reduced():
    (job := trainer()).fit(Linear(), rows(4))
    generator = torch.Generator().manual_seed(job.global_rank)
    found = []
    for size in 1, 7, 100_000:
        for op in "sum", "min", "max":
            job.past_calls.latest.comm.all_reduce(total := (own := torch.randn(size, generator=generator)).clone(), op)
            found.append((own, total))
    return found


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_direct_exchange_gives_every_rank_the_same_bits(ranks):
    for number, results in enumerate(zip(*run_ranks(reduced, ranks), strict=True)):
        parts = torch.stack([own for own, _ in results])
        assert_close(results[0][1], (parts.sum, parts.amin, parts.amax)[number % 3](0), 1e-6)
        assert all(torch.equal(total, results[0][1]) for _, total in results)


class Counted(Rows):
    def __init__(self, count):
        super().__init__(count, noise=0.1)
        self.reads = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


def with_and_without_workers(root):
    class Waiting(Linear):
        def on_train_epoch_end(self):
            if workers and self.current_epoch == 0:
                wait_until(lambda: data.reads.value > 38, 20)

    found = []
    for workers, stop in (0, None), (2, 5), (2, None):
        loader = DataLoader(data := Counted(38), 4, True, num_workers=workers, persistent_workers=bool(workers))
        job = trainer(
            max_epochs=3, micro_batches_per_step=3, default_root_dir=root / str(workers), callbacks=Signal(stop)
        )
        try:
            job.fit(Waiting(), loader, ckpt_path="last")
        except SystemExit:
            continue
        found.append(job.full_state_dict())
    return found


def test_persistent_workers_begin_the_next_epoch_early_and_the_run_is_the_same(tmp_path):
    assert_close(*run_ranks(with_and_without_workers, 1, tmp_path)[0], 0)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 9000), st.integers(1, 3000), st.integers(0, 99))
def test_a_computed_shuffle_has_each_row_once_in_whatever_order_it_is_read(count, size, seed):
    whole, by_parts = (Permutation(count, torch.Generator().manual_seed(seed)) for _ in range(2))
    parts = [by_parts[start : start + size] for start in reversed(range(0, count, size + count // 50))]
    assert sorted(whole[:]) == list(range(count))
    assert parts[::-1] == [whole[:][start : start + size] for start in range(0, count, size + count // 50)]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(1, 700), st.integers(1, 9))
def test_batches_grouped_by_length_can_be_read_by_their_number(count, size):
    lengths = np.random.default_rng(count).integers(1, 99, count)
    sampler, orders = DataLoader(range(count), size, sampler=LengthGroupedSampler(lengths, size)).batch_sampler, []
    for read in list, lambda sampler: list(direct_order(sampler)):
        torch.manual_seed(0)
        orders.append(read(sampler))
    assert orders[0] == orders[1]
    assert sorted(row for batch in orders[1] for row in batch) == list(range(count))


def test_a_huge_data_set_is_shuffled_evenly_and_anew_in_each_epoch():
    sampler, orders = DataLoader(range(10**10), 20_000, shuffle=True).batch_sampler, []
    for seed in 0, 1:
        torch.manual_seed(seed)
        orders.append(torch.tensor(direct_order(sampler)[499_999], dtype=torch.float64))
    assert orders[0].histc(10, 0, 10**10).sub(2000).abs().max() < 200
    series = torch.stack([orders[0][1:], orders[0][:-1], orders[1][1:], torch.arange(19_999.0)])
    assert (series.corrcoef() - torch.eye(4)).abs().max() < 0.03


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=30), st.integers(1, 3), st.sampled_from([None, 1, 3]))
def test_the_loss_scale_follows_one_policy_on_the_host_and_on_a_device(updates, patience, interval):
    host, device = (LossScale(start=8.0, floor=2.0, interval=interval, patience=patience) for _ in range(2))
    for is_finite, loss_is_finite in updates:
        overflowed = host.note_good_step() if is_finite else loss_is_finite and host.back_off()
        assert device.judge_on_device(torch.tensor(is_finite), torch.tensor(loss_is_finite)) == bool(overflowed)
        assert device.factor == host.factor
    device.fetch()
    assert vars(device) == vars(host)
