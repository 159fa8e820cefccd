"""The work of a step and a save does not grow with the number of checkpoints that are kept."""

import os
import random
import sys
import threading
from pathlib import Path

import pytest
from resuming import checkpoint_at, steps_saved
from support import Linear, rows, trainer

import abreast.lightning as L
from abreast.callbacks import Callback, ModelCheckpoint

ALL = {"every_n_train_steps": 1, "save_top_k": -1}
SCORES = random.Random(0).sample(range(1000), 200)


class Scored(Linear):
    def on_update_end(self):
        self.log("score", float(SCORES[self.global_step]))


class CountLines(Callback):
    """Counts the lines run by the code that keeps checkpoints, in all threads, from step to step."""

    def __init__(self):
        self.lines, self.at_step = 0, {}

    def trace(self, frame, event, argument):
        if frame.f_code.co_filename.endswith(("keeper.py", "checkpoint.py", "saved.py", "runs.py", "folder.py")):
            self.lines += 1
            return self.trace
        return None

    def on_train_start(self, trainer, module):
        sys.settrace(self.trace)
        threading.settrace(self.trace)

    def on_update_end(self, trainer, module):
        trainer.current_session.checkpoints.wait()
        self.at_step[trainer.global_step] = self.lines

    def teardown(self, trainer, module, stage):
        sys.settrace(None)
        threading.settrace(None)

    on_exception = teardown

    def least_for_a_step(self, first):
        return min(self.at_step[step + 1] - self.at_step[step] for step in range(first, first + 8))


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda handle: None)


@pytest.mark.parametrize("monitor", [None, "score"])
def test_a_save_does_the_same_work_beside_a_top_k_and_after_a_resume(tmp_path, monitor):
    counter = CountLines()
    for steps in 30, 60:
        policies = [ModelCheckpoint(**ALL, monitor=monitor), ModelCheckpoint(monitor="score", mode="max", save_top_k=2)]
        job = trainer(default_root_dir=tmp_path, max_steps=steps, callbacks=[counter, *policies], log_every_n_steps=1)
        job.fit(Scored(), rows(400), ckpt_path="last")
    assert counter.least_for_a_step(50) <= counter.least_for_a_step(5) + 10
    assert steps_saved(tmp_path) == [saved.step for saved in policies[0].saved] == list(range(1, 61))
    if monitor:
        assert policies[0].best_model_path == str(checkpoint_at(tmp_path, min(range(1, 61), key=SCORES.__getitem__)))


class Lit(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.inner = Linear().net

    def training_step(self, batch, batch_idx):
        self.log("score", float(SCORES[self.global_step + 1]))
        return self.inner(batch[0]).square().mean()

    configure_optimizers = Linear.configure_optimizers


def test_lightnings_links_cost_the_same_and_are_known_after_a_resume(tmp_path):
    counter = CountLines()
    for steps in 30, 60:
        every = L.callbacks.ModelCheckpoint("all", "same", save_last=True, **ALL)
        best = L.callbacks.ModelCheckpoint("best", "{step}", "score", every_n_train_steps=1, save_top_k=2)
        options = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "log_every_n_steps": 1}
        job = L.Trainer(default_root_dir=tmp_path, max_steps=steps, callbacks=[counter, every, best], **options)
        job.fit(Lit(), rows(120), ckpt_path="last")
    assert counter.least_for_a_step(50) <= counter.least_for_a_step(5) + 10
    sizes = [(checkpoint_at(tmp_path, step) / "manifest.json").stat().st_size for step in (12, 58)]
    assert sizes[1] < sizes[0] + 100
    links = {path.name: int(path.resolve().name[5:]) for path in Path("all").iterdir()}
    assert links == {"same.ckpt": 1, "last.ckpt": 60} | {f"same-v{step - 1}.ckpt": step for step in range(2, 61)}
    expected = [str(tmp_path / f"best/step={step}.ckpt") for step in sorted(range(1, 61), key=SCORES.__getitem__)[:2]]
    assert list(best.best_k_models) == expected
    assert sorted(map(str, (tmp_path / "best").iterdir())) == sorted(expected)
