"""Settings, and the errors that bad ones get."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, error_of, rows, trainer
from torch.utils.data import DataLoader

import abreast
from abreast.config import Settings
from abreast.strategies import DDPStrategy, register
from abreast.testing import run_ranks
from abreast.testing.data import Rows


def test_the_trainer_takes_keywords_only():
    kinds = {parameter.kind for parameter in inspect.signature(abreast.Trainer).parameters.values()}
    assert kinds == {inspect.Parameter.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strategy": "dpp"}, "Did you mean 'dp'?"),
        ({"strategy": "DDP"}, "Did you mean 'ddp'?"),
        ({"strategy": DDPStrategy}, "DDPStrategy()"),
        ({"accelerator": "cdua"}, "Did you mean 'cuda'?"),
        ({"accelerator": "cuda", "devices": 99}, "accelerator='cpu'"),
        ({"precision": "bf16-mix"}, "Did you mean 'bf16-mixed'?"),
        ({"devices": 0}, "not a device count"),
        ({"devices": "cuda"}, "`accelerator`"),
        ({"devices": [0, 1]}, "Use devices=2"),
        ({"devices": 2, "strategy": "single"}, "strategy='ddp'"),
        (
            {"devices": 2, "strategy": DDPStrategy(devices=3)},
            "Trainer(devices=2) contradicts the strategy DDPStrategy(devices=3)",
        ),
        ({"sync_batchnorm": False, "strategy": DDPStrategy(sync_batchnorm=True)}, "contradicts"),
        ({"num_nodes": 2}, "abreast run --nnodes 2"),
        ({"launcher": "rey"}, "Did you mean 'ray'?"),
        ({"max_epochs": 1.5}, "whole number"),
        ({"gradient_clip_val": -1}, "above 0"),
        ({"hang_timeout": 0}, "above 0"),
        ({"sync_batchnorm": "no"}, "True or False"),
        ({"val_check_interval": 2, "check_val_every_n_epoch": 2}, "Keep one"),
        ({"callbacks": [abreast.callbacks.EarlyStopping]}, "Call it"),
        ({"default_root_dir": 3}, "a path or a URL"),
    ],
)
def test_bad_settings_get_one_line_with_the_way_out(options, words):
    message = error_of(trainer, **options)
    assert words in message
    assert "\n" not in message


def changed(**methods):
    return type("Task", (Linear,), methods)()


def logging(*args, **kwargs):
    return changed(training_step=lambda self, batch, batch_idx: self.log(*args, **kwargs))


def optimizing(make):
    return changed(configure_optimizers=lambda self: make(torch.optim.SGD(self.parameters(), 0.1)))


@pytest.mark.parametrize(
    ("model", "loader", "options", "words"),
    [
        (Linear(), rows(8), {"global_batch_size": 10, "devices": 2}, "Try global_batch_size=8 or 12"),
        (Linear(), list(rows(8)), {"global_batch_size": 8}, "micro_batches_per_step"),
        (Linear(), rows(8), {"global_batch_size": 8, "accumulate_grad_batches": 3}, "set twice"),
        (Linear(), rows(8), {"val_check_interval": 2}, "no validation data"),
        (Linear(), rows(8), {"logger": True, "default_root_dir": "/dev/null/x"}, "another default_root_dir"),
        (Linear(), Rows(8), {}, "DataLoader(dataset"),
        (Linear(), None, {}, "no training data"),
        (Linear(), [rows(4), rows(4)], {}, "one training loader"),
        (Linear(), rows(3, drop_last=True), {}, "drop_last"),
        (torch.nn.Linear(1, 1), rows(8), {}, "abreast.Module"),
        (abreast.Module(), rows(8), {}, "training_step"),
        (changed(training_step=lambda self, batch, batch_idx, optimizer_idx: 0), rows(8), {}, "automatic_optimization"),
        (changed(training_step=lambda self, batch, batch_idx: batch[0]), rows(8), {}, "shape (4, 6)"),
        (changed(training_step=lambda self, batch, batch_idx: {"los": 1}), rows(8), {}, "['los']"),
        (changed(training_step=lambda self, batch, batch_idx: 1.0), rows(8), {}, "a float"),
        (changed(batch_weight=lambda self, batch: -1), rows(8), {}, "batch_weight gave -1"),
        (changed(), DataLoader([object()], batch_size=None), {}, "Define batch_weight"),
        (logging("x", torch.ones(2)), rows(8), {}, "one number"),
        (logging("x", "text"), rows(8), {}, "one number"),
        (logging("x", 1, reduce_fx="mena"), rows(8), {}, "Did you mean 'mean'?"),
        (logging("x", tm.MeanMetric()), rows(8), {}, "not an attribute"),
        (optimizing(lambda optimizer: None), rows(8), {}, "where an optimizer belongs"),
        (optimizing(lambda optimizer: {"optimizer": optimizer, "lr_schedule": 1}), rows(8), {}, "'lr_scheduler'?"),
        (optimizing(lambda o: ([o], [torch.optim.lr_scheduler.ReduceLROnPlateau(o)])), rows(8), {}, "'monitor'"),
        (optimizing(lambda o: torch.optim.LBFGS(o.param_groups[0]["params"])), rows(8), {}, "closure"),
    ],
)
def test_a_bad_fit_is_refused_and_the_weights_are_untouched(model, loader, options, words):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert words in error_of(trainer(**options).fit, model, loader)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(batch=st.integers(1, 64), count=st.integers(1, 64), ranks=st.integers(1, 16))
def test_the_update_size_ignores_the_ranks_only_when_it_is_given(batch, count, ranks):
    assert Settings(global_batch_size=batch * count).micro_batches_per_update(batch, ranks) == count
    assert Settings(micro_batches_per_step=count).micro_batches_per_update(None, ranks) == count
    assert Settings(accumulate_grad_batches=count).micro_batches_per_update(batch, ranks) == count * ranks
    assert Settings().micro_batches_per_update(batch, ranks) == ranks


class Forgetful(DDPStrategy):
    def __init__(self):
        self.own_option = 1


@pytest.mark.parametrize("strategy", [DDPStrategy(), Forgetful()])
def test_a_strategy_object_takes_what_it_left_unset_from_each_trainer(strategy):
    run = trainer(strategy=strategy, devices=2, sync_batchnorm=True)
    assert run.strategy is strategy
    assert (strategy.devices, strategy.num_nodes, strategy.sync_batchnorm, run.world_size) == (2, 1, True, 2)
    trainer(strategy=strategy).fit(Linear(), rows(4))
    assert (strategy.devices, strategy.sync_batchnorm) == (1, False)


def test_a_strategy_object_keeps_its_own_settings():
    run = trainer(strategy=DDPStrategy(devices=3, sync_batchnorm=True))
    assert (run.world_size, run.strategy.sync_batchnorm) == (3, True)


def test_a_registered_name():
    register("small_buckets", DDPStrategy, bucket_cap_mb=1)
    assert trainer(strategy="small_buckets").strategy.bucketing.cap_mb == 1
    assert "taken" in error_of(register, "ddp", Forgetful)


@pytest.mark.parametrize(("devices", "name", "size"), [("auto", "ddp", 4), (1, "single", 1), ([3, 1], "ddp", 2)])
def test_auto_uses_every_gpu_that_torch_reports(monkeypatch, devices, name, size):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    run = abreast.Trainer(devices=devices)
    assert (run.strategy.name, run.world_size) == (name, size)
    assert abreast.Trainer(accelerator="cpu").world_size == 1


def contradictions():
    return error_of(trainer, devices=3), error_of(trainer(max_steps=1 + dist.get_rank()).fit, Linear(), rows(8))


def test_settings_that_contradict_the_job_or_another_rank():
    for job, ranks in run_ranks(contradictions, 2):
        assert "devices=3, but this process is in a job of 2 ranks" in job
        assert "max_steps: rank 0 has 1 and rank 1 has 2" in ranks
