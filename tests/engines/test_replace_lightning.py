"""The real Lightning under `replace_trainer`, against Lightning's own loop in one process."""

import csv
import os
import re
import runpy
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from lightning_scripts import QUIET, SCRIPTS, autoencoder, classifier, fit, gan, language_model, loader
from support import ROOT, assert_close, error_of, recorded_warnings, run, write
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast.integrations.imports import warn_of_untested
from abreast.testing import preload, run_ranks

preload("lightning.pytorch")


class Net(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
        self.accuracy, self.outputs = torchmetrics.Accuracy("multiclass", num_classes=3), []
        self.losses = [[]]

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.losses[0].append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log(
            "norm", L.utilities.grad_norm(self, 2)["grad_2.0_norm_total"], on_step=False, on_epoch=True, batch_size=1
        )

    def on_train_epoch_end(self):
        self.log("second loss", self.losses[0][1])
        self.log("losses", float(len(self.losses[0])), reduce_fx="sum", sync_dist=True)
        self.losses[0].clear()

    def validation_step(self, batch, batch_idx):
        self.accuracy(logits := self.net(batch[0]), batch[1])
        self.outputs.append(logits[:, 0])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_acc": self.accuracy})
        self.log("rows", float(len(logits)), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
        self.log("gathered", float(self.all_gather(torch.cat(self.outputs)).numel()))
        self.outputs.clear()

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7), "interval": "step"}]


def shuffled(count=38):
    return DataLoader(loader(count).dataset, batch_size=4, shuffle=True)


def replaced(options):
    return nullcontext() if options is None else abreast.replace_trainer(**options)


def train(options, model=None, data=None, ckpt_path=None, **arguments):
    """With `options=None`, on Lightning's own loop."""
    L.seed_everything(0, verbose=False)
    with replaced(options):
        trainer = L.Trainer(**QUIET | {"max_epochs": 2, "logger": False, "enable_checkpointing": False} | arguments)
    model = Net() if model is None else model
    trainer.fit(model, loader(38) if data is None else data, loader(18, 1), ckpt_path=ckpt_path)
    return SimpleNamespace(weights=model.state_dict(), metrics=trainer.callback_metrics, step=trainer.global_step)


def assert_same_run(actual, expected, tolerance=1e-6):
    assert actual.step == expected.step
    assert_close(actual.weights, expected.weights, tolerance)
    assert_close(actual.metrics, expected.metrics, tolerance)


@pytest.mark.parametrize("script", SCRIPTS)
def test_one_process_has_lightnings_weights_hooks_and_metrics(script):
    theirs, their_model = fit("lightning", script, their_calls := [])
    with abreast.replace_trainer():
        ours, our_model = fit("lightning", script, our_calls := [])
    assert ours.strategy.strategy_name == "abreast"
    assert our_calls == their_calls
    assert_close(our_model.state_dict(), their_model.state_dict(), 1e-6)
    assert (ours.current_epoch, ours.global_step) == (theirs.current_epoch, theirs.global_step)
    assert_close(ours.callback_metrics, theirs.callback_metrics, 1e-6)


def scripts_on_ranks(strategy):
    with abreast.replace_trainer(strategy=strategy, micro_batches_per_step=2):
        return [fit("lightning", each)[1].state_dict() for each in (classifier, autoencoder, language_model)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_have_the_weights_of_lightning_with_accumulation(strategy):
    scripts = classifier, autoencoder, language_model
    expected = [fit("lightning", each, accumulate_grad_batches=2)[1].state_dict() for each in scripts]
    for weights in run_ranks(scripts_on_ranks, 2, strategy):
        assert_close(weights, expected, 2e-6)


def manual_on_ranks():
    with abreast.replace_trainer():
        return fit("lightning", gan)[1].state_dict()


def test_manual_optimization_on_two_ranks_is_one_process_with_both_batches():
    def doubled(*arguments):
        return *gan(*arguments)[:2], {"train_dataloaders": loader(16, size=8)}

    assert_close(run_ranks(manual_on_ranks, 2)[0], fit("lightning", doubled)[1].state_dict(), 1e-5)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(38).dataset)


def with_each_kind_of_data(options, **arguments):
    combined = CombinedLoader([loader(38), loader(11, 2)], "max_size_cycle")

    class Both(Net):
        def training_step(self, batch, batch_idx):
            return sum(super(Both, self).training_step(part, batch_idx) for part in batch)

    jobs = (Net(), loader(38)), (Net(), DataLoader(Stream(), 4)), (Both(), combined)
    return [train(options, *job, gradient_clip_val=0.3, **arguments) for job in jobs]


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 3), ("ddp_sharded", 2), ("fsdp", 3)])
def test_metrics_and_lists_count_each_row_once_on_every_rank(strategy, ranks):
    expected = with_each_kind_of_data(None, accumulate_grad_batches=ranks)
    assert expected[0].metrics["rows"] == expected[0].metrics["gathered"] == 18
    for runs in run_ranks(with_each_kind_of_data, ranks, {"strategy": strategy}):
        for actual, own in zip(runs, expected, strict=True):
            assert_same_run(actual, own, 2e-6)


def noisy(options, folder=None, ckpt_path=None):
    saving = [] if folder is None else [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]
    options = options | {"global_batch_size": 12}
    return train(options, Net(0.3), shuffled(), ckpt_path, callbacks=saving, enable_checkpointing=bool(saving))


def resumed_from_each(options, paths):
    return [noisy(options, None, path) for path in paths]


@pytest.mark.parametrize("exact", [False, True])
def test_a_random_job_is_the_same_on_any_layout_and_after_any_resume(tmp_path, exact):
    one, tolerance = noisy({"exact": exact}, tmp_path / "one"), 0 if exact else 2e-6
    sharded = {"exact": exact, "strategy": "fsdp"}
    assert_same_run(run_ranks(noisy, 2, sharded, tmp_path / "two")[1], one, tolerance)
    # In the middle of an epoch, at its end, and in the next one.
    ones, twos = ([tmp_path / f"{name}/step={step}.ckpt" for step in (2, 4, 7)] for name in ("one", "two"))
    for resumed in resumed_from_each({"exact": exact}, ones):
        assert_same_run(resumed, one, 0)
    for resumed in *resumed_from_each({"exact": exact}, twos), *run_ranks(resumed_from_each, 2, sharded, ones)[0]:
        assert_same_run(resumed, one, tolerance)


def test_a_checkpoint_of_version_1_resumes():
    """The file is never written again."""
    assert_same_run(noisy({}, None, ROOT / "tests/fixtures/replaced-v1/lightning.ckpt"), noisy({}), 2e-6)


def test_last_never_gives_one_fit_the_checkpoint_of_another():
    def two_folds():
        with abreast.replace_trainer(ckpt_path="last"):
            saving = (ModelCheckpoint("saved", save_last=True) for _ in range(2))
            options = ({"callbacks": [each], "enable_checkpointing": True} for each in saving)
            return [train(None, data=loader(16, seed), **each).weights for seed, each in enumerate(options)]

    expected = [train(None, data=loader(16, seed)).weights for seed in range(2)]
    assert_close([two_folds(), two_folds()], [expected] * 2, 1e-6)


class Signal(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_step, trainer.global_rank, trainer.ckpt_path) == (1, 1, None):
            os.kill(os.getpid(), signal.SIGTERM)


def signalled_and_resumed():
    options = {"global_batch_size": 12, "ckpt_path": "last"}
    with pytest.raises(SystemExit) as end:
        train(options, Net(0.3), shuffled(), callbacks=[Signal()])
    return end.value.code, torch.load("last.ckpt")["global_step"], train(options, Net(0.3), shuffled())


def test_a_signal_saves_a_run_that_saves_nothing_else():
    code, step, resumed = run_ranks(signalled_and_resumed, 2)[0]
    assert (code, step) == (128 + signal.SIGTERM, 2)
    assert_same_run(resumed, noisy({}), 2e-6)


def saving_each_epoch(options, folder, **arguments):
    return train(options, callbacks=[ModelCheckpoint(folder, save_top_k=-1)], enable_checkpointing=True, **arguments)


def test_checkpoints_go_both_ways(tmp_path):
    whole = saving_each_epoch(None, tmp_path / "theirs", accumulate_grad_batches=2)
    run_ranks(saving_each_epoch, 2, {"strategy": "fsdp"}, tmp_path / "ours")
    assert sorted(os.listdir("ours")) == sorted(os.listdir("theirs")) == ["epoch=0-step=5.ckpt", "epoch=1-step=10.ckpt"]
    assert_close(Net.load_from_checkpoint("ours/epoch=1-step=10.ckpt").state_dict(), whole.weights, 2e-6)
    assert_same_run(train(None, ckpt_path="ours/epoch=0-step=5.ckpt", accumulate_grad_batches=2), whole, 2e-6)
    path = tmp_path / "theirs/epoch=0-step=5.ckpt"
    assert_same_run(run_ranks(train, 2, {"strategy": "fsdp"}, None, None, path)[0], whole, 2e-6)


def saved_on_one_rank(path):
    with abreast.replace_trainer(strategy="fsdp"):
        trainer = L.Trainer(**QUIET, max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model := Net(), loader(38))
    if trainer.is_global_zero:
        trainer.save_checkpoint(path)
    trainer.validate(model, loader(8), verbose=False)


def test_rank_0_alone_can_save_after_a_sharded_fit(tmp_path):
    run_ranks(saved_on_one_rank, 2, tmp_path / "a.ckpt")
    assert_same_run(train({}, ckpt_path="a.ckpt"), train(None, accumulate_grad_batches=2), 2e-6)


def test_a_fit_that_had_ended_gives_its_metrics_again(tmp_path):
    whole = saving_each_epoch({}, tmp_path)
    assert_same_run(train({}, ckpt_path="epoch=1-step=20.ckpt"), whole, 0)


def test_a_fit_that_max_steps_ends_validates_as_under_lightning():
    plan = {"max_steps": 4, "val_check_interval": 3, "accumulate_grad_batches": 2}
    assert_close(*(train(options, **plan).metrics["val_loss"] for options in ({}, None)))


def test_a_compiled_module_trains():
    class Silent(Net):
        """torch cannot compile Lightning's `log`."""

        def log(self, *args, **kwargs):
            pass

    train({}, torch.compile(model := Silent(), backend="eager"), limit_val_batches=0)
    assert_close(model.state_dict(), train(None).weights, 1e-6)


class Gathering(L.Callback):
    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.sizes.append(len(batch[0]))

    def on_validation_epoch_start(self, trainer, module):
        self.sizes = []

    def on_validation_epoch_end(self, trainer, module):
        torch.distributed.all_gather_object(everyones := [None] * trainer.world_size, self.sizes)
        self.log("gathered", float(sum(map(sum, everyones))))


class Counting(Net):
    rows = 0

    def validation_step(self, batch, batch_idx):
        self.rows += len(batch[0])

    def on_validation_epoch_end(self):
        self.log("rows", float(self.rows), reduce_fx="sum", sync_dist=True)
        self.rows = 0


def counted_and_averaged():
    with recorded_warnings() as messages:
        metrics = train({}, Counting(), callbacks=[Gathering()]).metrics
    return metrics, messages, error_of(train, {"strategy": "fsdp"}, callbacks=[L.callbacks.EMAWeightAveraging()])


def test_what_stays_on_one_rank_is_named():
    metrics, messages, refusal = run_ranks(counted_and_averaged, 2)[0]
    assert metrics["rows"] == metrics["gathered"] == 18
    assert any("Steps change Counting.rows" in message for message in messages)
    assert "EMAWeightAveraging needs whole weights" in refusal


class Average(L.Callback):
    """The usual way to keep an average of the weights."""

    def on_train_start(self, trainer, module):
        self.bias = module.net[0].bias.detach().clone()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self.bias.lerp_(module.net[0].bias.detach(), 0.3)


def averaged(options, accumulation):
    train(options, data=loader(48), callbacks=[average := Average()], accumulate_grad_batches=accumulation)
    return average.bias


def test_a_hook_finds_the_end_of_an_update_on_every_rank():
    assert_close(run_ranks(averaged, 2, {}, 2), [averaged(None, 4)] * 2, 1e-6)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        torch.save((predictions, batch_indices), f"predictions-{trainer.global_rank}.pt")


def predicted_and_logged(options, **arguments):
    train(options, model := Net(), logger=CSVLogger("."), log_every_n_steps=2, **arguments)
    with replaced(options):
        trainer = L.Trainer(**QUIET, logger=False, callbacks=[Writer("epoch")])
    predictions = trainer.predict(model, loader(18, 1))
    trainer.strategy.barrier()
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]
    return predictions, [torch.load(path) for path in Path().glob("predictions-*")], rows


def test_predictions_and_logs_are_those_of_one_process():
    expected = predicted_and_logged(None, accumulate_grad_batches=2)
    assert_close(run_ranks(predicted_and_logged, 2, {})[0], expected, 2e-6)


class Tuned(Net):
    lr = 0.5

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def tuned(options, **arguments):
    with replaced(options):
        trainer = L.Trainer(**QUIET, logger=False, max_epochs=1, enable_checkpointing=False, **arguments)
    Tuner(trainer).lr_find(model := Tuned(), loader(160), min_lr=1e-3, num_training=15)
    trainer.fit(model, loader(38))
    return model.lr, model.state_dict()


def test_the_tuner_finds_one_rate_on_any_layout():
    expected = tuned(None, accumulate_grad_batches=2)
    assert_close(tuned({"micro_batches_per_step": 2}), expected, 1e-6)
    assert expected[0] != Tuned.lr
    assert_close(run_ranks(tuned, 2, {}), [expected] * 2, 2e-6)


def test_a_notebook_gets_the_trained_model_and_the_metrics_back():
    assert_same_run(noisy({"devices": 2, "launcher": "spawn"}), noisy({}), 2e-6)


def test_a_trainer_outside_the_block_is_lightnings_own():
    with abreast.replace_trainer(max_steps=3):
        inside = L.Trainer(**QUIET, max_steps=100)
    outside = L.Trainer(**QUIET, max_steps=100)
    assert (inside.max_steps, outside.max_steps, outside.strategy.strategy_name) == (3, 100, "single_device")


class TakesIterator(Net):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class ScalesLoss(Net):
    def backward(self, loss):
        (2 * loss).backward()


class KeepsGradients(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        pass


class OwnStrategy(L.strategies.DDPStrategy):
    pass


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"model": TakesIterator()}, "dataloader_iter"),
        ({"model": ScalesLoss()}, "ScalesLoss.backward"),
        ({"model": KeepsGradients()}, "KeepsGradients.optimizer_zero_grad"),
        ({"strategy": OwnStrategy()}, "OwnStrategy"),
        ({"plugins": [L.plugins.TorchSyncBatchNorm()]}, "TorchSyncBatchNorm"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, name):
    assert name in error_of(train, {}, **arguments)


def with_a_sampled_dropout():
    return error_of(train, {}, Net(0.1 * torch.distributed.get_rank()))


def test_a_value_that_each_rank_has_chosen_for_itself_is_refused():
    assert "hparams.dropout is 0.0 on rank 0 and 0.1 on rank 1" in run_ranks(with_a_sampled_dropout, 2)[0]


def test_another_version_gets_a_warning(monkeypatch):
    monkeypatch.setattr(L, "__version__", "2.4.0")
    warn_of_untested.cache_clear()
    with recorded_warnings() as messages, abreast.replace_trainer():
        L.Trainer(**QUIET)
    assert any("this is 2.4.0" in message for message in messages)


SCRIPT = """
    import os, signal, torch, pytorch_lightning as pl
    from pytorch_lightning.cli import LightningCLI
    from torch.utils.data import DataLoader

    class Model(pl.LightningModule):
        def __init__(self, kill_at: int = -1):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
            self.kill_at = kill_at

        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step == self.kill_at and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return (self.net(batch) - batch[:, :1]).square().mean()

        def train_dataloader(self):
            return DataLoader(torch.arange(160.0).view(40, 4).sin(), batch_size=4, shuffle=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01, eps=1e-4)

    class Trainer(pl.Trainer):
        pass

    defaults = {"max_epochs": 3, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    cli = LightningCLI(Model, trainer_class=Trainer, trainer_defaults=defaults, seed_everything_default=1,
                       save_config_callback=None)
    if cli.trainer.is_global_zero:
        torch.save(cli.model.state_dict(), "weights.pt")
"""


def test_a_script_survives_a_lost_rank(tmp_path, monkeypatch):
    script = write(tmp_path / "train.py", SCRIPT)
    command = "-m", "abreast", "run", "--replace-trainer", "--trainer.devices", 2, "--trainer.strategy=fsdp"
    code, output = run(*command, script, "fit", "--model.kill_at", 12, cwd=tmp_path)
    assert (code, output.count("replacing the loop of Trainer | fsdp on 2 CPU processes")) == (0, 2), output
    assert re.findall(r"resuming at step (\d+)", output) == ["10"]
    weights = torch.load("weights.pt")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit"])
    with abreast.replace_trainer(global_batch_size=8):
        runpy.run_path(str(script))
    assert_close(weights, torch.load("weights.pt"), 2e-6)


STUCK = """
    import time, torch, lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            while self.global_rank == 1:
                time.sleep(1)
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    L.Trainer(accelerator="cpu", max_epochs=1).fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 4), 4))
"""


def test_the_watchdog_names_a_rank_that_is_stuck(tmp_path):
    options = "--max-restarts", 0, "--trainer.devices", 2, "--trainer.hang_timeout", 5
    script = write(tmp_path / "train.py", STUCK)
    code, output = run("-m", "abreast", "run", "--replace-trainer", *options, script, cwd=tmp_path)
    assert code != 0, output
    assert re.search(r"(?is)rank 1.*training_step", output), output


FORGETFUL = """
    import lightning as L, torch

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.updates = torch.nn.Linear(4, 1), 0

        def training_step(self, batch, batch_idx):
            return (self.net(batch) - self.updates).square().mean()

        def on_before_optimizer_step(self, optimizer):
            self.updates += 1

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    saving = L.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=1)
    trainer = L.Trainer(accelerator="gpu", devices=8, precision="16-mixed", max_epochs=9, callbacks=[saving])
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True))
    open("result", "w").close()
"""


def test_check_finds_state_that_a_resume_loses_and_writes_nothing(tmp_path):
    code, output = run("-m", "abreast", "check", write(tmp_path / "train.py", FORGETFUL), cwd=tmp_path)
    assert code == 1, output
    assert re.search(r"1 process against 2 under ddp +same", output), output
    assert re.search(r"resumed at step 2 against unbroken +DIFFERS +first after step 3, in net", output), output
    assert os.listdir() == ["train.py"]
