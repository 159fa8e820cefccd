"""Runs that log all kinds of things, under names and with text that must stay text."""

import time

import pytest
import torch
from resuming import Signal
from support import Linear, rows, trainer
from torch.utils.data import DataLoader

from abreast.callbacks import ModelCheckpoint
from abreast.testing.data import Rows

TEXT = '=1+1, "quoted"\n</script><img src=x onerror="document.title=1">é'
ODD_NAME = "=<b>odd</b>"
IMAGE = torch.tensor([[[0.0, 1.0]], [[0.2, 0.0]], [[1.0, 0.0]]])
PIXELS = [[[0, 51, 255], [255, 0, 0]]]


class Talkative(Linear):
    crash_at = None

    def training_step(self, batch, batch_idx):
        if self.global_step == self.crash_at:
            raise RuntimeError(TEXT)
        self.log("step_now", self.global_step + 1, on_epoch=False)
        self.log(ODD_NAME, 1.0)
        return super().training_step(batch, batch_idx)

    def on_update_end(self):
        if self.global_step % 3 == 0:
            self.trainer.log_text("sample", TEXT)
            self.trainer.log_image("picture", IMAGE)


def crash_and_resume(make_logger):
    """8 steps, of which the 5th to the 7th are taken and logged twice."""
    for crash_at in 7, None:
        saving = ModelCheckpoint(every_n_train_steps=4)
        job = trainer(max_steps=8, log_every_n_steps=1, logger=make_logger(), default_root_dir=".", callbacks=saving)
        model = Talkative()
        model.crash_at = crash_at
        try:
            job.fit(model, rows(40), rows(4), ckpt_path="last")
        except RuntimeError as error:
            assert str(error) == TEXT
    assert job.global_step == 8
    return job


def end_in_each_way(make_logger):
    """Three runs: one finishes, one crashes and one is preempted."""
    trainer(logger=make_logger(), max_steps=2).fit(Talkative(), rows(40))
    model = Talkative()
    model.crash_at = 1
    with pytest.raises(RuntimeError):
        trainer(logger=make_logger()).fit(model, rows(40))
    with pytest.raises(SystemExit):
        trainer(logger=make_logger(), callbacks=Signal(2)).fit(Talkative(), rows(40))


class SlowRows(Rows):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


class Troubled(Talkative):
    lag = 0.0

    def training_step(self, batch, batch_idx):
        time.sleep(self.lag * self.global_rank)
        return super().training_step(batch, batch_idx) * (float("nan") if self.global_step == 1 else 1)


def troubled(root, trouble):
    """On each rank: a run with a skipped step and a restart, and a straggler or a slow loader."""
    model = Troubled()
    model.lag = 0.3 * (trouble == "straggler")
    data = DataLoader((SlowRows if trouble == "loader" else Rows)(48), 4)
    options = {"default_root_dir": root, "logger": True, "log_every_n_steps": 1}
    with pytest.raises(SystemExit):
        trainer(**options, callbacks=Signal(3)).fit(model, data, rows(4))
    trainer(**options).fit(model, data, rows(4), ckpt_path="last")
