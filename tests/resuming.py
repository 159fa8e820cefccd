"""A job with everything that a resume must get right, and helpers to interrupt it."""

import os
import signal
from pathlib import Path

import torch
import torchmetrics
from support import trainer
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.testing.data import Rows
from abreast.testing.tasks import Branching


class Rich(Branching):
    """Dropout, branches, tied weights, Adam, two schedulers, a torchmetrics object and state of its own."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        for block in self.net.blocks:
            block.dropout = nn.Dropout(0.2)
        self.experts[1].bias = self.net.head.bias
        self.error = torchmetrics.MeanAbsoluteError()
        self.updates = 0
        self.seen = []

    def criterion(self, output, batch):
        self.error.update(output.detach().contiguous(), batch[1])
        self.log("error" if self.training else "val_error", self.error)
        return super().criterion(output, batch) * (1 + 0.1 * self.updates)

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))
        return super().training_step(batch, batch_idx)

    def on_update_end(self):
        self.updates += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["updates"] = self.updates

    def on_load_checkpoint(self, checkpoint):
        self.updates = checkpoint["updates"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)
        by_step = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7], 0.7)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", factor=0.5, patience=0)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, {"scheduler": plateau, "monitor": "val_loss"}]


def noisy(workers=0, **options):
    """10 batches, so 4 updates of 3 in an epoch."""
    return DataLoader(Rows(38, noise=0.1), batch_size=4, shuffle=True, num_workers=workers, **options)


class Signal(abreast.callbacks.Callback):
    """Sends the last rank a real signal after a step."""

    def __init__(self, step, signum=signal.SIGTERM):
        self.step, self.signum = step, signum

    def on_update_end(self, trainer, module):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), self.signum)


def attempt(root, strategy="auto", stop=None, kind=Rich, data=noisy, callbacks=(), ckpt_path="last", **options):
    """One life of the job. Gives its weights, metrics and model, or None if it was preempted after step `stop`."""
    model = kind()
    options = {"max_epochs": 3, "global_batch_size": 12, "log_every_n_steps": 3, **options}
    callbacks = [*callbacks, *([] if stop is None else [Signal(stop)])]
    job = trainer(strategy=strategy, default_root_dir=root, callbacks=callbacks, **options)
    try:
        job.fit(model, data(), DataLoader(Rows(9), batch_size=4), ckpt_path=ckpt_path)
    except SystemExit as leaving:
        assert (leaving.code, job.global_step) == (143, stop)
        return None
    assert stop is None
    return job.full_state_dict(), job.callback_metrics, getattr(model, "seen", None)


def interrupted(root, strategy, stops, options=None):
    """The results of a run that is preempted after each of `stops`, and of one that is not."""
    for stop in stops:
        attempt(Path(root, "broken"), strategy, stop, **options or {})
    return [attempt(Path(root, name), strategy, **options or {})[:2] for name in ("broken", "whole")]


def steps_saved(root):
    return [int(path.name[5:]) for path in sorted(Path(root).glob("runs/*/checkpoints/step-*"))]


def checkpoint_at(root, step):
    (path,) = Path(root).glob(f"runs/*/checkpoints/step-{step:08}")
    return path
