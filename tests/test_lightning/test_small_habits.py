"""Small things that Lightning scripts do, on `abreast.lightning`."""

import functools
import os

import pytest
import torch
from lightning_scripts import QUIET, loader
from support import assert_close, error_of
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import abreast.lightning as L
from abreast.testing import run_ranks


class Net(L.LightningModule):
    def __init__(self, activation=nn.Tanh, optimizer=torch.optim.SGD, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 4), activation(), nn.Linear(4, 3))

    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0)

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters(), self.hparams.rate)


def fit(model=None, val=None, ckpt_path=None, **options):
    trainer = L.Trainer(**QUIET | {"max_epochs": 2, "logger": False} | options)
    trainer.fit(model or Net(), loader(16), val or loader(8), ckpt_path=ckpt_path)
    return trainer


def test_a_callback_logs():
    class Logs(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log_dict({"mine": 3.0})

    assert fit(callbacks=[Logs()]).callback_metrics["mine"] == 3


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"monitor": "step", "every_n_train_steps": 5}, ["epoch=1-step=5", "epoch=2-step=10"]),
        ({"monitor": "epoch"}, ["epoch=1-step=8", "epoch=2-step=12"]),
    ],
)
def test_a_counter_can_be_monitored(options, names):
    fit(callbacks=[L.callbacks.ModelCheckpoint("saved", mode="max", save_top_k=2, **options)], max_epochs=3)
    assert sorted(name[:-5] for name in os.listdir("saved") if name.endswith(".ckpt")) == names


def test_every_n_epochs_0_saves_nothing():
    assert fit(callbacks=[L.callbacks.ModelCheckpoint(every_n_epochs=0)]).checkpoint_callback.best_model_path == ""


def test_a_subclass_ignores_what_its_base_has_saved():
    class Child(Net):
        def __init__(self, rate):
            super().__init__(rate=rate)
            self.save_hyperparameters(ignore=["rate", "optimizer"])

    assert list(Child(1.0).hparams) == ["activation"]


def test_validation_samplers_are_told_the_epoch():
    class Told(SequentialSampler):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs, rows = [], loader(8).dataset
    fit(val=DataLoader(rows, 4, sampler=Told(rows)), num_sanity_val_steps=0)
    assert epochs == [0, 1]


def test_a_step_may_pass_its_arguments_on_and_inner_modules_know_the_epoch():
    class Outer(Net):
        def validation_step(self, *args, **kwargs):
            super().validation_step(*args, **kwargs)
            self.log("inner", float(self.inner.current_epoch))

    model = Outer()
    model.inner = Net()
    assert fit(model).callback_metrics["inner"] == 1
    assert model.inner.trainer is None


def test_a_trainer_that_only_tests():
    class Looks(Net):
        def test_step(self, batch, batch_idx):
            self.log("rows", float(len(self.trainer.test_dataloaders.dataset)))

    trainer = L.Trainer(**QUIET, logger=False, limit_train_batches=0, precision="64-true")
    with trainer.init_module():
        model = Looks()
    assert (model.dtype, torch.get_default_dtype()) == (torch.float64, torch.float32)
    assert trainer.test(model, loader(8), verbose=False) == [{"rows": 8}]


def test_classes_and_partials_come_back_as_hyperparameters():
    model = Net(nn.ReLU, functools.partial(torch.optim.Adam, betas=(0.5, 0.9)))
    loaded = Net.load_from_checkpoint(fit(model).checkpoint_callback.best_model_path)
    assert type(loaded.net[1]) is nn.ReLU
    assert loaded.configure_optimizers().defaults["betas"] == (0.5, 0.9)


def any_activation():
    return nn.ELU()


def test_other_code_needs_trust_and_is_never_replaced_by_the_default():
    path = fit(Net(any_activation)).checkpoint_callback.best_model_path
    assert "any_activation" in error_of(Net.load_from_checkpoint, path)
    assert type(Net.load_from_checkpoint(path, weights_only=False).net[1]) is nn.ELU
    path = fit(Net(lambda: nn.ELU())).checkpoint_callback.best_model_path
    assert "Pass activation=" in error_of(Net.load_from_checkpoint, path, weights_only=False)
    assert type(Net.load_from_checkpoint(path, activation=nn.ELU).net[1]) is nn.ELU


class Slim(Net):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        del weights["net.0.bias"]
        weights["head"] = weights.pop("net.2.weight")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.2.weight"] = checkpoint["state_dict"].pop("head")


class Doubling(Slim):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head"] = 2 * checkpoint["state_dict"].pop("net.2.weight")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.2.weight"] = checkpoint["state_dict"].pop("head") / 2


def edited(kind, strategy):
    torch.manual_seed(0)
    path = (half := fit(kind(), strategy=strategy, max_epochs=1)).checkpoint_callback.best_model_path
    resumed = fit(kind(), ckpt_path=path, strategy=strategy).full_state_dict()
    torch.manual_seed(0)
    expected = half.full_state_dict(), fit(Net(), strategy=strategy, enable_checkpointing=False).full_state_dict()
    return (kind.load_from_checkpoint(path).state_dict(), resumed), expected, set(L.read_checkpoint(path)["state_dict"])


@pytest.mark.parametrize("kind", [Slim, Doubling])
def test_hooks_edit_the_state_dict(kind):
    actual, expected, names = edited(kind, "auto")
    assert_close(actual, expected, 0)
    assert names >= {"head", "net.0.weight"} and "net.2.weight" not in names


def edited_in_shards():
    return edited(Slim, "fsdp"), error_of(edited, Doubling, "fsdp")


def test_hooks_of_a_sharded_model_may_rename_weights_and_not_compute_with_them():
    (actual, expected, _), error = run_ranks(edited_in_shards, 2)[0]
    assert_close(actual, expected, 0)
    assert "on_save_checkpoint computes head" in error
