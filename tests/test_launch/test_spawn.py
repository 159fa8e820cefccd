"""Calls that get ranks of their own, as all with several devices do under pytest."""

import os
import threading
import warnings
from pathlib import Path

import cluster_job
import pytest
import torch
from support import Linear, assert_close, error_of, plain_fit, rows, run, trainer, write
from torch import nn

import abreast
from abreast.callbacks import Callback, EarlyStopping


def children():
    return [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]


def test_the_caller_ends_with_the_weights_the_metrics_and_the_callbacks_state(capsys, subtests):
    """One launch serves all the checks. Each is a subtest, so that a failure names its feature."""

    class Notes(Callback):
        def __init__(self, steps):
            self.steps = steps

        def on_update_end(self, trainer, module):
            self.steps.append(trainer.global_step)
            self.module, self.lock = module, threading.Lock()

    class Task(Linear):
        def __init__(self):
            super().__init__()
            self.rotary = nn.Identity()
            self.rotary.length = 0

        def setup(self, stage):
            self.added = nn.Linear(1, 1).requires_grad_(False)
            self.net.temperature = 0.5
            self.rotary.length = 9
            self.rotary.register_buffer("cache", torch.ones(9), persistent=False)
            print("hello from", self.global_rank)
            warnings.warn("a warning of the ranks", stacklevel=1)

    before, steps, model = children(), [], Task()
    weight, notes, stopping = model.net.weight, Notes(steps), EarlyStopping("val_loss")
    options = {"global_batch_size": 8, "max_epochs": 2, "default_root_dir": "root", "enable_progress_bar": True}
    job = trainer(devices=2, callbacks=[notes, stopping], **options)
    with pytest.warns(UserWarning, match="of the ranks|Notes.lock") as caught:
        job.fit(model, rows(37), rows(9))
    shown, expected = capsys.readouterr(), Linear()
    plain_fit(expected, rows(37, 8), 2)
    loss = expected.loss(next(iter(rows(9, 9)))).item()

    with subtests.test("each warning of the ranks is shown once"):
        assert len(caught) == 2
    with subtests.test("the trained weights come back"):
        assert_close(model.net.state_dict(), expected.net.state_dict())
    with subtests.test("parameters are updated in place"):
        assert model.net.weight is weight
    with subtests.test("a layer that setup added comes back, still frozen"):
        assert model.added.weight.requires_grad is False
    with subtests.test("a layer's plain attribute comes back"):
        assert model.net.temperature == 0.5
    with subtests.test("a layer that keeps a cache is left as it was"):
        assert model.rotary.length == 0
    with subtests.test("a callback's reference to the module leads to the caller's module"):
        assert notes.module is model
    with subtests.test("a callback's list is updated in place"):
        assert steps == list(range(1, 11))
    with subtests.test("a built-in callback's state comes back"):
        assert stopping.best_score == pytest.approx(loss, abs=1e-5)
    with subtests.test("the counters come back"):
        assert (job.global_step, model.current_epoch, model.trainer) == (10, 2, job)
    with subtests.test("the metrics come back"):
        assert job.callback_metrics["val_loss"] == pytest.approx(loss, abs=1e-5)
    with subtests.test("the last checkpoint's path comes back"):
        assert job.checkpoint_callback.last_model_path == str(job.log_dir / "checkpoints/step-00000010")
    with subtests.test("full_state_dict works after the ranks have ended"):
        assert_close(job.full_state_dict(), model.state_dict(), 0)
    with subtests.test("no process or process group is left"):
        assert (children(), torch.distributed.is_initialized()) == (before, False)
    with subtests.test("the ranks' output reaches the caller"):
        assert "ddp on 2 CPU processes" in shown.err
        assert all(words in shown.out for words in ("hello from 0", "hello from 1", "Trained for 10 steps"))
    with subtests.test("a checkpoint that the caller saves can be resumed"):
        job.save_checkpoint("by-hand")
        with pytest.warns(UserWarning, match="of the ranks"):
            trainer(**options | {"max_epochs": 3}).fit(resumed := Task(), rows(37), ckpt_path="by-hand")
        assert_close(resumed.net.weight, plain_fit(Linear(), rows(37, 8), 3)["net.weight"])
    with subtests.test("after the weights change, a checkpoint holds only the weights"):
        model.net.reset_parameters()
        with pytest.warns(abreast.AbreastWarning, match="holds the weights alone"):
            job.save_checkpoint("changed")


class Deferred(Linear):
    def build(self):
        return None

    def configure_model(self):
        if self.net is None:
            self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.extended
def test_a_model_that_was_built_in_shards_comes_back_whole_and_further_calls_start_from_it():
    model, alone = Deferred(), Deferred()
    options = {"global_batch_size": 8, "precision": "64-true"}
    job = trainer(devices=2, strategy="fsdp", **options)
    job.fit(model, rows(37))
    trainer(**options).fit(alone, rows(37))
    assert_close(model.state_dict(), alone.state_dict())
    assert_close(job.predict(model, rows(9)), [alone.net(batch[0].double()) for batch in rows(9)])


class Peculiar(Exception):
    pass


class Fails(Linear):
    def training_step(self, batch, batch_idx):
        if batch_idx == 3:
            self.fail()
        return super().training_step(batch, batch_idx)

    def fail(self):
        raise Peculiar("the cause")


class Killed(Fails):
    def fail(self):
        os.kill(os.getpid(), 9)


def test_a_ranks_error_is_raised_in_the_caller_with_its_traceback():
    before = children()
    with pytest.raises(Peculiar, match="the cause") as caught:
        trainer(devices=2).fit(Fails(), rows(37, num_workers=1))
    assert "on rank 1" in str(caught.value.__cause__)
    assert "in training_step" in str(caught.value.__cause__)
    assert children() == before


@pytest.mark.extended
def test_a_killed_rank_is_named():
    assert "rank 1 was killed by SIGKILL" in error_of(trainer(devices=2).fit, Killed(), rows(37))


def test_what_cannot_be_sent_is_named_before_any_rank_starts():
    model = Linear()
    assert "the argument train_dataloaders cannot be sent" in error_of(trainer(devices=2).fit, model, iter(rows(8)))
    model.lock = threading.Lock()
    assert "Linear.lock cannot be sent" in error_of(trainer(devices=2).fit, model, rows(8))


SCRIPT = """
import cluster_job
print("the script runs")
job, model = cluster_job.train(".", devices=2, strategy={strategy!r})
print(job.test(model, cluster_job.rows(9))[0].keys())
"""


@pytest.mark.extended
@pytest.mark.parametrize("strategy", ["ddp_spawn", "auto"], ids=["ddp_spawn_in_a_script", "python_-c"])
def test_the_ranks_run_no_other_part_of_the_program(tmp_path, strategy):
    code = SCRIPT.format(strategy=strategy)
    exit_code, output = run(*(["-c", code] if strategy == "auto" else [write(tmp_path / "a.py", code)]), cwd=tmp_path)
    assert (exit_code, output.count("the script runs"), output.count("test_loss")) == (0, 1, 1), output
    cluster_job.assert_trained(tmp_path, ranks=2, reporters=1)
