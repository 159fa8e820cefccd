"""What happens in a fit, and in which order."""

import copy
import json
import pickle
import random
import signal
import threading
import time
import warnings
from multiprocessing.queues import Queue

import numpy as np
import pytest
import torch
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, trainer
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import abreast
from abreast.callbacks import Callback
from abreast.testing import run_ranks
from abreast.testing.data import Rows
from abreast.trainer.hooks import ModuleHooks


def test_one_process_gives_a_plain_loops_bits():
    model = Linear()
    trainer(max_epochs=3).fit(model, rows(37))
    assert_close(model.state_dict(), plain_fit(Linear(), rows(37), 3), 0)


def test_hooks_run_in_order():
    calls = []
    recorder = Callback()
    for name in vars(Callback):
        if name.startswith(("on_", "setup", "teardown")) and name != "on_report":
            setattr(recorder, name, lambda *args, name=name: calls.append(name.removeprefix("on_")))
    trainer(callbacks=[recorder], global_batch_size=8).fit(Linear(), rows(8), rows(4))
    assert calls == [
        *("setup", "fit_start", "train_start", "train_epoch_start"),
        *("train_batch_start", "train_batch_end", "train_batch_start", "before_optimizer_step", "train_batch_end"),
        *("update_end", "step_report", "validation_start", "validation_epoch_start", "validation_batch_start"),
        *("validation_batch_end", "validation_epoch_end", "validation_end"),
        *("train_epoch_end", "train_end", "fit_end", "teardown"),
    ]


def test_a_module_has_the_hooks_of_a_callback():
    hooks = {name for name, hook in vars(Callback).items() if callable(hook) and "state" not in name}
    hooks -= {"on_report", "on_step_report", "on_exception", "on_validation_abort"}
    hooks -= {"on_sanity_check_start", "on_sanity_check_end"}
    assert {name for name in vars(ModuleHooks) if not name.startswith("_")} == hooks


def test_a_misspelt_hook_is_pointed_out():
    class Typo(Callback):
        def on_train_epoch_ends(self, trainer, module): ...

    with pytest.warns(abreast.AbreastWarning, match="Did you mean 'on_train_epoch_end'"):
        trainer(callbacks=[Typo()]).fit(Linear(), rows(4))


class Validations(Callback):
    def __init__(self):
        self.steps = []

    def on_validation_end(self, trainer, module):
        self.steps.append(trainer.global_step)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 2}, [5, 10]),
        ({"max_steps": 7}, [5, 7]),
        ({"max_epochs": 2, "val_check_interval": 4}, [4, 8, 10]),
        ({"max_steps": 8, "val_check_interval": 4}, [4, 8]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [10, 20, 25]),
        ({"max_steps": 0}, []),
    ],
)
def test_when_validation_runs(options, steps):
    seen = Validations()
    trainer(callbacks=[seen], **options).fit(Linear(), rows(20), rows(4))
    assert seen.steps == steps


def test_validation_leaves_training_as_it_was():
    class Noisy(Linear):
        def loss(self, batch):
            return super().loss((nn.functional.dropout(batch[0]), batch[1]))

    quiet, watched = Noisy(), Noisy()
    trainer(max_epochs=2).fit(quiet, rows(20, shuffle=True))
    trainer(max_epochs=2, val_check_interval=2).fit(watched, rows(20, shuffle=True), rows(8, shuffle=True))
    assert_close(quiet.state_dict(), watched.state_dict(), 0)


def several_loaders():
    class Indexed(Linear):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("rows", len(batch[2]), reduce_fx="sum")
            self.log(f"only_{dataloader_idx}", 1.0)

    run, model = trainer(), Indexed()
    run.fit(model, rows(4), [rows(3), rows(21)])
    during_fit = dict(run.callback_metrics)
    return during_fit, run.validate(model, [rows(3), rows(21)]), run.predict(model, [rows(3), rows(9)])


def test_several_evaluation_loaders():
    for during_fit, results, predictions in run_ranks(several_loaders, 2):
        assert results == [{"rows": 3, "only_0": 1}, {"rows": 21, "only_1": 1}]
        assert set(during_fit) == {"loss", "rows/dataloader_idx_0", "rows/dataloader_idx_1", "only_0", "only_1"}
        assert [[len(output) for output in outputs] for outputs in predictions] == [[3], [4, 4, 1]]


class Scheduled(Linear):
    def __init__(self, make, **options):
        super().__init__()
        self.make, self.options = make, options

    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1 / 16)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.make(optimizer), **self.options}}


def halving(optimizer):
    return ExponentialLR(optimizer, 0.5)


def impatient(optimizer):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


@pytest.mark.parametrize(
    ("make", "schedule", "options", "halvings"),
    [
        (halving, {"interval": "step"}, {"max_epochs": 3}, 6),
        (halving, {"interval": "step", "frequency": 4}, {"max_epochs": 3}, 1),
        (halving, {}, {"max_epochs": 3}, 3),
        (halving, {"interval": "epoch"}, {"max_steps": 5}, 2),
        (impatient, {"monitor": "flat"}, {"max_epochs": 4}, 3),
        (impatient, {"monitor": "flat"}, {"max_epochs": 6, "check_val_every_n_epoch": 2}, 2),
        (impatient, {"monitor": "flat", "interval": "step"}, {"max_steps": 9, "val_check_interval": 3}, 2),
    ],
)
def test_schedulers(make, schedule, options, halvings):
    run = trainer(**options)
    run.fit(Scheduled(make, **schedule), rows(8), rows(4))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.5**halvings / 16


def test_a_plateau_monitor_that_was_never_logged():
    message = error_of(trainer().fit, Scheduled(impatient, monitor="flta"), rows(8), rows(4))
    assert "'flta'" in message
    assert "flat, loss" in message


def test_several_optimizers_share_one_loss():
    class Two(Linear):
        def configure_optimizers(self):
            return [torch.optim.SGD([p], lr=0.1, momentum=0.9) for p in self.parameters()]

    model = Two()
    trainer().fit(model, rows(20))
    assert_close(model.state_dict(), plain_fit(Linear(), rows(20)), 0)


def test_a_schedule_can_know_the_number_of_steps():
    class Asking(Linear):
        def configure_optimizers(self):
            self.total = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    model, run = Asking(), trainer(max_epochs=3, global_batch_size=8)
    run.fit(model, rows(37))
    assert model.total == run.global_step == 15


class Modes(Linear):
    def __init__(self):
        super().__init__()
        self.criterion = nn.MSELoss()
        self.modes = []

    def build(self):
        return nn.Sequential(nn.Linear(6, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def loss(self, batch):
        self.modes.append([layer.training for layer in self.net])
        return super().loss(batch)


@pytest.mark.parametrize("whole_module", [True, False])
def test_a_model_in_eval_mode_is_trained_in_train_mode(whole_module):
    model = Modes()
    (model if whole_module else model.net).eval()
    trainer().fit(model, rows(4))
    assert model.modes == [[True] * 4]


def test_a_mix_of_modes_is_kept_across_validation():
    model = Modes()
    model.net[2].eval()
    trainer(max_epochs=2).fit(model, rows(4), rows(4))
    assert model.modes == [[True, True, False, True], [False] * 4] * 2


@pytest.mark.parametrize("hook", ["configure_model", "configure_sharded_model"])
def test_configure_model_runs_once_at_the_start_of_every_call(hook):
    calls = []
    model, run = type("Building", (Linear,), {hook: lambda self: calls.append(self.trainer)})(), trainer()
    assert not calls
    for count, method in enumerate([run.fit, run.test, run.fit, run.validate, run.predict], start=1):
        method(model, rows(4))
        assert calls == [run] * count


def test_a_second_fit_is_a_new_run_from_the_current_weights():
    model, run, twin = Linear(), trainer(max_steps=3), Linear()
    for _ in range(2):
        run.fit(model, rows(12))
        assert run.global_step == 3
        assert_close(run.full_state_dict(), plain_fit(twin, rows(12)), 0)
    assert run.model is run.model_wrapped is model


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    randomness = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), warnings.showwarning, list(warnings.filters)
    return handlers, randomness, modes, threading.enumerate()


def leaves_nothing_behind(fails):
    class Failing(Modes):
        def validation_step(self, batch, batch_idx):
            if fails:
                raise KeyError

    model = Failing()
    model.configure_optimizers()
    run = trainer(sync_batchnorm=True, precision="64-true", enable_progress_bar=True)
    before = process_state()
    try:
        run.fit(model, rows(16, shuffle=True, num_workers=1, persistent_workers=True), rows(8))
    except KeyError:
        assert fails
    assert process_state() == before
    assert not torch.multiprocessing.active_children()
    assert not any(p._post_accumulate_grad_hooks or p.grad is not None for p in model.parameters())
    assert not any("forward" in vars(layer) for layer in model.modules())
    assert model.training


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_leaves_nothing_behind(fails):
    run_ranks(leaves_nothing_behind, 2, fails)


def test_a_call_waits_for_the_threads_that_fed_its_workers(monkeypatch):
    feed = Queue._feed

    def slow_to_end(*arguments):
        feed(*arguments)
        time.sleep(0.2)

    monkeypatch.setattr(Queue, "_feed", staticmethod(slow_to_end))
    before = set(threading.enumerate())
    trainer().fit(Linear(), rows(8, num_workers=1))
    assert set(threading.enumerate()) <= before


def test_a_trained_module_can_be_copied_and_pickled():
    model = Linear()
    trainer().fit(model, rows(8))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.trainer is None
        assert_close(twin.state_dict(), model.state_dict(), 0)


def stopped_by_one_rank(hook):
    def vote(trainer, module, *args):
        if trainer.global_rank == trainer.world_size - 1 and trainer.global_step == 2:
            trainer.should_stop = True

    callback = Callback()
    setattr(callback, hook, vote)
    run = trainer(max_epochs=5, callbacks=[callback], global_batch_size=12)
    run.fit(Linear(), rows(48))
    return run.global_step


@pytest.mark.parametrize(("hook", "step"), [("on_train_batch_start", 3), ("on_update_end", 2)])
def test_one_rank_stops_all_at_the_same_step(hook, step):
    assert run_ranks(stopped_by_one_rank, 3, hook) == [step] * 3


def one_bad_batch():
    class Recording(Modes):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            losses[batch_idx] = loss.item()
            return loss

    run, model, losses = trainer(global_batch_size=8), Recording(), {}
    with recorded_warnings() as messages:
        run.fit(model, DataLoader(Rows(24, poisoned=13), batch_size=4), rows(8))
    return messages, run.global_step, run.callback_metrics, losses, run.full_state_dict()


def test_a_dropped_update_is_named_once_and_poisons_nothing():
    (messages, steps, metrics, losses, weights), (others, _, _, other_losses, _) = run_ranks(one_bad_batch, 2)
    assert messages == [
        "Dropped the update at step 1 (epoch 0), whose gradient is non-finite: "
        "micro-batch 3 on rank 1 has a loss of nan."
    ]
    assert not others
    assert steps == 3
    # Micro-batch 2 has a finite loss, but belongs to the dropped update.
    losses |= other_losses
    assert metrics["loss"] == pytest.approx(np.mean([losses[index] for index in (0, 1, 4, 5)]))
    (final := Modes().eval()).load_state_dict(weights)
    assert metrics["val_loss"] == pytest.approx(final.loss(next(iter(rows(8, 8)))).item())


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize(("options", "limit"), [({}, 10), ({"max_non_finite_steps": 2}, 2)])
def test_non_finite_updates_in_a_row_end_the_run(options, limit):
    class Diverged(Linear):
        def loss(self, batch):
            return (super().loss(batch) * 0).sqrt()

    model = Diverged()
    message = error_of(trainer(**options).fit, model, rows(80))
    assert f"in {limit} update(s) in a row" in message
    assert f"backward pass of micro-batch {limit - 1}" in message
    assert_close(model.state_dict(), Linear().state_dict(), 0)


def test_a_batch_of_no_weight_counts_for_nothing():
    class Empty(Linear):
        def batch_weight(self, batch):
            return 0 if 0 in batch[2] else 4

        def loss(self, batch):
            return super().loss(batch) / (0 not in batch[2])

    model, run = Empty(), trainer(global_batch_size=8)
    run.fit(model, rows(8))
    assert_close(model.state_dict(), plain_fit(Linear(), list(rows(8))[1:]))
    assert run.callback_metrics["loss"] == pytest.approx(Linear().loss(list(rows(8))[1]).item())


def test_metrics_and_settings_go_to_the_runs_folder(tmp_path):
    for number in 1, 2:
        run, model = trainer(logger=True, log_every_n_steps=2), Linear()
        run.fit(model, rows(12), rows(4))
        run.test(model, rows(4))
        assert run.log_dir == tmp_path / "runs" / f"run-00{number}"
    records = [json.loads(line) for line in (run.log_dir / "metrics.jsonl").read_text().splitlines()]
    spans = [(record["step"], record["span"]) for record in records]
    assert spans == [(2, "steps"), (3, "steps"), (3, "validation"), (3, "epoch"), (3, "test")]
    first, second, _, epoch, _ = (record["metrics"].get("loss") for record in records)
    assert epoch == pytest.approx((2 * first + second) / 3)
    settings = json.loads((run.log_dir / "settings.json").read_text())
    assert (settings["seed"], settings["update_size"], settings["strategy"]) == (0, 1, "single")


def test_no_logger_writes_nothing(tmp_path):
    trainer().fit(Linear(), rows(4))
    assert not list(tmp_path.iterdir())


def test_a_failing_logger_warns_once_and_the_run_goes_on():
    class Broken(abreast.loggers.Logger):
        def log_metrics(self, metrics, **place):
            raise OSError("disk full")

    run = trainer(logger=Broken(), log_every_n_steps=1)
    with recorded_warnings() as messages:
        run.fit(Linear(), rows(12))
    assert len(messages) == 1
    assert "disk full" in messages[0]
    assert run.global_step == 3


def test_a_lightning_hook_that_is_never_called_is_pointed_out():
    class Clipping(Linear):
        def configure_gradient_clipping(self, optimizer): ...

    with pytest.warns(abreast.AbreastWarning, match="Use gradient_clip_val"):
        trainer().fit(Clipping(), rows(4))


def test_a_frozen_teacher_stays_in_eval_mode():
    model = Modes()
    model.teacher = model.build().eval().requires_grad_(False)
    model.net.eval()
    trainer().fit(model, rows(4))
    assert (model.net[1].training, model.teacher[1].training) == (True, False)


def test_the_nan_that_a_batch_is_skipped_for_is_not_averaged_in():
    class Careful(Linear):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() else None

    run = trainer()
    run.fit(Careful(), DataLoader(Rows(12, poisoned=5), batch_size=4))
    (first, _, last), plain = rows(12), Linear()
    before = plain.loss(first).item()
    plain_fit(plain, [first])
    assert run.callback_metrics["loss"] == pytest.approx((before + plain.loss(last).item()) / 2)


def sweep(strategy):
    class Failing(Modes):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and self.global_step == 1:
                raise KeyError("the cause")
            return self.loss(batch)

    with pytest.raises((KeyError, abreast.TrainingError)) as caught:
        trainer(strategy=strategy, hang_timeout=600).fit(Failing(), rows(40))
    model, run = Linear(), trainer(strategy=strategy, hang_timeout=600, global_batch_size=12)
    run.fit(model, rows(24))
    return str(caught.value), run.full_state_dict()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_error_that_one_rank_catches_releases_the_others_and_the_script_goes_on(strategy):
    (first, weights), _, (third, _) = run_ranks(sweep, 3, strategy)
    assert "rank 1 left the call with KeyError: 'the cause'" in first
    assert "rank 1 left the call with KeyError: 'the cause'" in third
    assert_close(weights, plain_fit(Linear(), rows(24, batch_size=12)))
