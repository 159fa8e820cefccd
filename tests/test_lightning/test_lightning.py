"""`abreast.lightning` with no Lightning installed. `engines/test_lightning_parity.py` compares the two."""

import csv
import importlib.metadata
import os
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from lightning_scripts import QUIET, classifier, fit, gan, loader, package, staged, warmed_up
from resuming import Signal
from safetensors.torch import load_file
from support import assert_close, error_of, recorded_warnings, run, write
from torch import nn
from torch.distributed import ReduceOp

import abreast
import abreast.lightning as L
from abreast.cli import main
from abreast.engine import torch_engine as engine
from abreast.lightning.plugins import DDPPlugin
from abreast.testing import run_ranks

HERE = "abreast.lightning"

SCRIPT = """
    import abreast.lightning as L
    import pytorch_lightning as pl
    import torch
    from lightning.pytorch.callbacks.early_stopping import EarlyStopping
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.utilities.rank_zero import rank_zero_only
    from pytorch_lightning.callbacks import ModelCheckpoint
    from pytorch_lightning.plugins import DDPPlugin
    from lightning_scripts import classifier

    L.seed_everything(3)
    _, model, data = classifier(pl)
    saving = ModelCheckpoint("saved", "best", "val_loss", save_last=True)
    logger = CSVLogger("logs", name="try")
    logger.log_hyperparams({"note": "first"})
    callbacks = [saving, EarlyStopping("val_loss")]
    trainer = L.Trainer(num_processes=2, plugins=[DDPPlugin()], max_epochs=2, logger=logger, callbacks=callbacks)
    trainer.fit(model, **data)
    trainer.strategy.barrier()
    trainer.test(**data)
    again = type(model).load_from_checkpoint(saving.best_model_path)
    rank_zero_only(print)("loaded", dict(again.hparams), torch.equal(again.net[0].weight, model.net[0].weight))
"""


def test_a_script_with_one_changed_line_runs_on_two_ranks(tmp_path):
    assert not {"lightning", "pytorch-lightning"} & {each.name for each in importlib.metadata.distributions()}
    code, output = run(write(tmp_path / "train.py", SCRIPT), cwd=tmp_path)
    assert (code, output.count("loaded {'width': 5, 'lr': 0.01} True")) == (0, 1), output
    assert "ddp on 2 CPU processes" in output
    assert "test_loss/dataloader_idx_1" in output
    assert sorted(os.listdir("saved")) == ["best.ckpt", "last.ckpt", "runs"]
    assert os.listdir("logs/try") == ["version_0"]
    assert Path("logs/try/version_0/hparams.yaml").read_text() == "lr: 0.01\nnote: first\nwidth: 5\n"
    columns = next(csv.reader(Path("logs/try/version_0/metrics.csv").read_text().splitlines()))
    assert {"train_loss_step", "train_loss_epoch", "val_acc"} < set(columns)
    assert "train_loss" not in columns


def weights_under(script, strategy, **options):
    return fit(HERE, script, strategy=strategy, logger=False, enable_checkpointing=False, **options)[
        0
    ].full_state_dict()


def on_ranks(script):
    sharded = L.strategies.FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type="sharded")
    strategies = "ddp", "ddp_sharded", sharded, L.strategies.ModelParallelStrategy(2, 1)
    return [weights_under(script, strategy, global_batch_size=8) for strategy in strategies]


@pytest.mark.parametrize("script", [classifier, warmed_up])
def test_ranks_give_the_weights_of_one_process(script):
    alone = weights_under(script, "auto", accumulate_grad_batches=2)
    for weights in run_ranks(on_ranks, 2, script)[0]:
        assert_close(weights, alone)


@pytest.mark.parametrize(("script", "stop"), [(classifier, 8), (gan, 6), (staged, 6), (staged, 10)])
def test_a_preempted_run_resumes_exactly_and_goes_on_in_its_log(script, stop):
    with pytest.raises(SystemExit):
        fit(HERE, script, callbacks=lambda _: [Signal(stop)], logger=L.loggers.CSVLogger("."), log_every_n_steps=2)
    _, model = fit(HERE, script, ckpt_path="last", logger=L.loggers.CSVLogger("."), log_every_n_steps=2)
    assert_close(model.state_dict(), weights_under(script, "auto"), 0)
    assert os.listdir("lightning_logs") == ["version_0"]


def test_a_second_run_takes_no_name_from_the_first_and_a_name_resumes():
    for epochs in 1, 2:
        policy = L.callbacks.ModelCheckpoint("saved", "model")
        fit(HERE, classifier, callbacks=lambda _, policy=policy: [policy], max_epochs=epochs)
    assert [L.read_checkpoint(f"saved/model{v}.ckpt")["global_step"] for v in ("", "-v1")] == [6, 12]
    assert_close(
        fit(HERE, classifier, ckpt_path="saved/model.ckpt")[1].state_dict(), weights_under(classifier, "auto"), 0
    )


class Small(L.LightningModule):
    def __init__(self, config=None, layer=None, **kwargs):
        super().__init__()
        self.save_hyperparameters(*([config] if config else []))
        self.net = nn.Linear(6, 3)

    def training_step(self, batch, batch_idx):
        self.log("index", batch_idx)
        self.log("hidden", 1, logger=False)
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TwoPasses(Small):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.step(optimizer_closure)


class Child(Small):
    def __init__(self, depth=1, **kwargs):
        super().__init__(**kwargs)


def saved(model):
    trainer = L.Trainer(**QUIET, max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, loader(4))
    trainer.save_checkpoint("a.ckpt")
    return type(model).load_from_checkpoint("a.ckpt")


def test_hyperparameters_in_each_form_come_back():
    assert saved(Small(Namespace(a=1, b=(2, Path("c"))))).hparams == {"a": 1, "b": (2, Path("c"))}
    assert saved(Child(3, extra="x")).hparams == {"depth": 3, "config": None, "layer": None, "extra": "x"}
    with recorded_warnings() as messages:
        assert saved(Small(layer=nn.ReLU())).hparams.layer is None
    assert any("not the hyperparameter layer" in message for message in messages)


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class Shell:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_ckpt_file_runs_no_code():
    model = Small()
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": {"layer": nn.ReLU(), "extra": 2}}, "a.ckpt")
    with recorded_warnings() as messages:
        loaded = Small.load_from_checkpoint("a.ckpt")
    assert (loaded.hparams.layer, loaded.hparams.extra, len(messages)) == (None, 2, 1)
    assert_close(loaded.state_dict(), model.state_dict(), 0)
    torch.save({"state_dict": model.state_dict(), "other": Planted()}, "planted.ckpt")
    torch.save({"state_dict": {}, "other": Shell()}, "shell.ckpt")
    Path("cut.ckpt").write_bytes(Path("a.ckpt").read_bytes()[:500])
    for name in "planted.ckpt", "shell.ckpt", "cut.ckpt":
        assert "damaged, or cannot be read without running code" in error_of(Small.load_from_checkpoint, name)
    assert not Path("ran").exists()


def test_hooks_see_the_latest_values_and_a_users_logger_gets_lightnings_calls():
    class Recording(L.loggers.Logger):
        def log_hyperparams(self, params):
            rows.append(params)

        def log_metrics(self, metrics, step):
            rows.append((step, metrics))

    rows, seen = [], []
    noting = L.callbacks.LambdaCallback(
        on_train_batch_end=lambda t, *_: seen.append(t.callback_metrics["index"].item())
    )
    L.Trainer(**QUIET, max_epochs=1, logger=Recording(), callbacks=noting, log_every_n_steps=3).fit(
        Small({"a": 1}), loader(12)
    )
    assert seen == [0, 1, 2]
    assert rows == [{"a": 1}, *[(3, {"index": 1, "epoch": 0})] * 2]


def test_a_quick_trial_writes_nothing_and_the_tuner_sets_the_rate():
    trainer, _ = fit(HERE, classifier, fast_dev_run=2)
    assert (trainer.global_step, os.listdir()) == (2, [])
    _, model, data = classifier(package(HERE))
    sweep = L.tuner.Tuner(L.Trainer(**QUIET)).lr_find(model, **data)
    assert (model.hparams.lr, os.listdir()) == (sweep.suggestion(), [])
    assert 1e-3 < model.hparams.lr < 1


@pytest.mark.parametrize(
    ("options", "strategy", "ranks"),
    [
        ({"gpus": 0, "precision": 64}, "single", 1),
        ({"accelerator": "ddp_cpu", "num_processes": 2}, "ddp_spawn", 2),
        ({"accelerator": "ddp", "plugins": "ddp_sharded", "num_processes": 3}, "ddp_sharded", 3),
        ({"plugins": [DDPPlugin(find_unused_parameters=False)], "devices": 2, "accelerator": "cpu"}, "ddp", 2),
    ],
)
def test_older_spellings(options, strategy, ranks):
    trainer = L.Trainer(**options)
    assert (trainer.strategy.name, trainer.world_size) == (strategy, ranks)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: L.Trainer(overfit_batches=2), "Use limit_train_batches"),
        (lambda: L.Trainer(max_epoch=2), "Did you mean 'max_epochs'?"),
        (lambda: L.Trainer(profiler="simple"), "abreast report"),
        (lambda: L.Trainer(gpus=2, accelerator="cpu"), "contradicts"),
        (lambda: L.Trainer(tpu_cores=8), "torch-xla"),
        (lambda: L.Trainer(max_time="5 minutes"), "DD:HH:MM:SS"),
        (lambda: L.Trainer(val_check_interval=3, accumulate_grad_batches=2), "middle of an update"),
        (lambda: L.strategies.DDPStrategy(timeout=5), "hang_timeout"),
        (lambda: L.callbacks.StochasticWeightAveraging, "WeightAveraging(decay=None)"),
        (lambda: L.Trainer().fit(type("Own", (Small,), {"backward": lambda *_: 0})()), "Use manual optimization"),
        (lambda: saved(TwoPasses()), "cannot run the model again"),
        (lambda: Small().to_onnx("a.onnx"), "torch.onnx.export"),
        (lambda: Small().to_torchscript(), "torch.export.export"),
    ],
)
def test_what_is_not_honoured_is_refused_with_the_way_out(make, words):
    assert words in error_of(make)


class Accumulating(Small):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.net(batch[0]).square().mean())
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_end(self):
        self.gathered = [self.all_gather(torch.ones(count)).shape for count in (2, 1 + self.global_rank)]


def accumulated(size):
    L.seed_everything(0)
    L.Trainer(**QUIET, max_epochs=1, logger=False).fit(model := Accumulating(), loader(32, size=size))
    return model.state_dict(), model.gathered


def test_manual_accumulation_by_batch_idx_and_gathers_on_two_ranks():
    weights, gathered = run_ranks(accumulated, 2, 4)[0]
    assert_close(weights, accumulated(8)[0])
    assert gathered == [(2, 2), (1, 3)]


def through_the_strategy():
    class Reducing(Small):
        def training_step(self, batch, batch_idx):
            indices.append(batch_idx)
            return super().training_step(batch, batch_idx)

        def on_train_end(self):
            strategy = self.trainer.strategy
            own = torch.tensor([1 + strategy.global_rank, 5])
            found.extend(strategy.reduce(own.clone(), reduce_op=op).tolist() for op in ("mean", ReduceOp.MAX))
            strategy.reduce(own, reduce_op="sum")
            found.append(own.tolist())
            found.extend(strategy.reduce_boolean_decision(strategy.is_global_zero, all) for all in (True, False))

    found, indices = [], []
    L.Trainer(**QUIET, max_epochs=1, logger=False, use_distributed_sampler=False).fit(Reducing(), loader(12))
    return found, indices


def test_reductions_through_the_strategy_and_loaders_that_each_rank_reads_whole():
    assert run_ranks(through_the_strategy, 2) == [([[1.5, 5], [2, 5], [3, 10], False, True], [0, 1, 2])] * 2


def test_a_dropped_update_does_not_reach_optimizer_step_and_a_wrapper_keeps_its_inner_optimizer(monkeypatch):
    class Counting(Small):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 1 else 1)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            seen.append((batch_idx, self.optimizers().optimizer))
            optimizer.step(optimizer_closure)

        def configure_optimizers(self):
            (outer := super().configure_optimizers()).optimizer = "inner"
            return outer

    seen = []
    monkeypatch.setattr(engine, "_RUN_BEHIND_THE_HOST", ("cpu",))
    with recorded_warnings():
        L.Trainer(**QUIET, max_epochs=1, logger=False).fit(Counting(), loader(12))
    assert seen == [(0, "inner"), (2, "inner")]


def with_switches():
    class Rooted(Small):
        def training_step(self, batch, batch_idx):
            return (0 * self.net(batch[0])).sqrt().mean()

    assert not torch.are_deterministic_algorithms_enabled()
    (timed := L.Trainer(accelerator="cpu", barebones=True, max_time={"seconds": 0.2})).fit(Small(), loader(8))
    assert (timed.global_step > 0, timed.max_epochs, timed.loggers, os.listdir()) == (True, None, [], [])
    with pytest.raises(RuntimeError, match="Backward0' returned nan"), recorded_warnings():
        L.Trainer(**QUIET, detect_anomaly=True, deterministic=True).fit(Rooted(), loader(8))
    assert (torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()) == (False, True)


def test_the_switches_for_time_and_debugging():
    run_ranks(with_switches, 1)


def test_a_trained_module_can_be_exported_by_torch():
    _, model = fit(HERE, classifier, max_epochs=1)
    inputs = torch.randn(2, 6)
    assert_close(torch.export.export(model, (inputs,)).module()(inputs), model(inputs), 0)


def test_the_trainers_attributes_as_scripts_use_them():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(loader(8).dataset)

    class Noting(Small):
        def training_step(self, batch, batch_idx):
            lasts.append(self.trainer.is_last_batch)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1)

        def predict_step(self, batch, batch_idx):
            return torch.rand(1).item()

    lasts, stream = [], torch.utils.data.DataLoader(Stream(), 4)
    stopping = L.callbacks.EarlyStopping("val_loss", patience=2, check_on_train_epoch_end=True)
    trainer = L.Trainer(**QUIET, accumulate_grad_batches=2, val_check_interval=2, callbacks=stopping)
    trainer.limit_train_batches = 4
    trainer.fit(model := Noting(), loader(40), stream)
    assert lasts == [False, False, False, True] * 3
    assert (trainer.max_steps, trainer.val_dataloaders) == (-1, stream)
    assert trainer.predict(model, loader(4)) != trainer.predict(model, loader(4))


def test_the_best_checkpoint_of_an_averaged_run_is_the_model_that_was_scored():
    policy = L.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer, model = fit(HERE, classifier, callbacks=lambda _: [L.callbacks.EMAWeightAveraging(decay=0.9), policy])
    loaded, data = type(model).load_from_checkpoint(policy.best_model_path), trainer.datamodule
    for (result,) in trainer.validate(ckpt_path="best"), L.Trainer(**QUIET).validate(loaded, data):
        assert result["val_loss"] == pytest.approx(policy.best_model_score.item())
    main(["export", policy.best_model_path, "out"])
    assert_close(load_file("out/model.safetensors"), loaded.state_dict(), 0)


class OwnData(Small):
    def __init__(self, count: int = 8):
        super().__init__()

    def train_dataloader(self):
        return loader(self.hparams.count)


def test_the_command_runs_a_lightning_module_and_the_cores_trainer_refuses_one():
    flags = (
        "--model=test_lightning.test_lightning.OwnData",
        "--model.count=12",
        "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu",
    )
    main(["fit", *flags, "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.every_n_train_steps=1"])
    assert L.read_checkpoint("runs/run-001")["global_step"] == 3
    assert "Use abreast.lightning.Trainer" in error_of(abreast.Trainer().fit, OwnData())
