"""Gathering with gradients, and the Trainer's small collectives."""

import time
from pathlib import Path

import pytest
import torch
from support import Linear, assert_close, error_of, extended, rows, trainer
from torch import nn

from abreast.testing import run_ranks


def contrast(own, everyones):
    return torch.logsumexp(own @ everyones.T, dim=1).mean()


class Contrastive(Linear):
    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

    def loss(self, batch):
        own = self.net(batch[0])
        rows_seen = self.all_gather(batch[2])
        assert set(batch[2].tolist()) <= set(rows_seen.tolist())
        return contrast(own, self.all_gather(own))

    def on_validation_epoch_end(self):
        self.ranks = self.all_gather(torch.tensor(self.trainer.data_rank)).tolist()


def fit_contrastive(strategy, batch_size=4):
    model, job = Contrastive(), trainer(strategy=strategy, max_epochs=2)
    job.fit(model, rows(27, batch_size), rows(15, batch_size))
    return job.full_state_dict(), job.callback_metrics["val_loss"], model.ranks


def plain_contrastive(rows_side_by_side=12):
    model = Contrastive()
    optimizer = model.configure_optimizers()
    for batch in [*rows(27, rows_side_by_side)] * 2:
        optimizer.zero_grad()
        contrast(*[model.net(batch[0])] * 2).backward()
        optimizer.step()
    losses = [contrast(*[model.net(batch[0])] * 2).item() * len(batch[0]) for batch in rows(15, rows_side_by_side)]
    return model.state_dict(), sum(losses) / 15


@pytest.mark.parametrize(("strategy", "batch_size"), [extended("ddp", 4), ("fsdp", 4), ("dp", 12)])
def test_a_contrastive_loss_matches_one_process_though_the_last_round_has_idle_ranks(strategy, batch_size):
    (weights, loss, ranks), *_ = run_ranks(fit_contrastive, 3, strategy, batch_size)
    expected_weights, expected_loss = plain_contrastive()
    assert_close(weights, expected_weights)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert ranks == ([0, 0, 0] if strategy == "dp" else [0, 1, 2])


def gather_from_outside(module, values):
    return module.all_gather(values)


class Indirect(Linear):
    gathers_across_ranks = False

    def loss(self, batch):
        return gather_from_outside(self, self.net(batch[0])).square().mean()


class Ragged(Linear):
    def loss(self, batch):
        return self.all_gather(self.net(batch[0])[:, : 1 + self.global_rank]).sum()


class Waits(Linear):
    def on_train_batch_end(self, *_):
        self.trainer.barrier()


def mistakes():
    return [error_of(trainer().fit, kind(), rows(8)) for kind in (Indirect, Ragged, Waits)]


def test_misuse_is_explained_and_does_not_hang():
    indirect, ragged, waits = run_ranks(mistakes, 2)[0]
    assert "Set gathers_across_ranks = True" in indirect
    assert "(4, 1) on rank 0 and torch.float32 (4, 2) on rank 1" in ragged
    assert "barrier needs all ranks" in waits


class InAHook(Linear):
    def on_fit_start(self):
        self.word = self.trainer.broadcast(f"from {self.global_rank}", src=1)


def use_helpers():
    job = trainer(hang_timeout=0.5)
    with job.one_rank_first():
        was_cached = Path("download").exists()
        if not was_cached:
            time.sleep(1.5)
            Path("download").touch()
    job = trainer()
    Path(f"rank-{job.global_rank}").touch()
    job.barrier()
    seen = len(list(Path().glob("rank-*")))
    job.fit(model := InAHook(), rows(8))
    try:
        with job.one_rank_first():
            raise KeyError("no network")
    except Exception as error:
        failure = repr(error)
    return was_cached, seen, job.broadcast({"rank": job.global_rank}), model.word, failure


def test_one_rank_goes_first_however_long_it_takes_and_ranks_can_wait_and_broadcast():
    first, second = run_ranks(use_helpers, 2)
    assert first == (False, 2, {"rank": 0}, "from 1", "KeyError('no network')")
    assert second[:4] == (True, 2, {"rank": 0}, "from 1")
    assert "Rank 0 ran the block first, and failed with KeyError: 'no network'" in second[4]


def test_alone_the_helpers_do_nothing():
    job, model = trainer(), Contrastive()
    with job.one_rank_first(on_each_node=True):
        job.barrier()
    assert job.broadcast(model) is model
    job.fit(model, rows(27, 12))
    job.fit(model := Contrastive(), [*rows(27, 12)] * 2)
    assert_close(model.state_dict(), plain_contrastive()[0])
