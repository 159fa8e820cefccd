"""A step that returns `{"loss": ..., "weight": ...}`."""

import pytest
import torch
from support import Linear, assert_close, error_of, extended, rows, trainer
from torch.utils.data import DataLoader

import abreast
import abreast.lightning as L
from abreast.testing import data, run_ranks
from abreast.testing.reference import plain_run
from abreast.testing.tasks import Language


class Returning(Language):
    batch_weight = abreast.Module.batch_weight

    def training_step(self, batch, batch_idx):
        self.log("rows", len(batch[2]), batch_size=1)
        return {"loss": super().training_step(batch, batch_idx), "weight": Language.batch_weight(self, batch)}

    def validation_step(self, batch, batch_idx):
        loss = self.criterion(self(batch[0]), batch)
        self.log("val_loss", loss)
        return {"loss": loss, "weight": Language.batch_weight(self, batch)}


def sentences(count):
    return DataLoader(data.Sentences(count), 4, collate_fn=data.pad)


def fitted(strategy):
    torch.manual_seed(0)
    job = trainer(strategy=strategy, global_batch_size=12, gradient_clip_val=0.2)
    job.fit(Returning(), sentences(37), sentences(19))
    return job.full_state_dict(), job.callback_metrics


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("single", 1), ("ddp", 2), extended("fsdp", 2), extended("pipeline", 2)]
)
def test_it_takes_the_place_of_batch_weight_in_the_gradient_and_in_the_metrics(strategy, ranks):
    torch.manual_seed(0)
    expected = plain_run(Language(), [sentences(37)], [sentences(19)], 1, 3, 0.2)
    weights, metrics = run_ranks(fitted, ranks, strategy)[0]
    assert_close(weights, expected.weights)
    assert_close(metrics, {"loss": expected.metrics["loss"], "val_loss": expected.metrics["val_loss"], "rows": 3.7})


class PerSample(Linear):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": torch.ones(4)}


def test_one_that_is_no_number_or_comes_too_late_is_refused():
    assert "It must be one finite number" in error_of(trainer().fit, PerSample(), rows(8))
    manual = type("Manual", (PerSample,), {"automatic_optimization": False})
    assert "Define batch_weight" in error_of(trainer().fit, manual(), rows(8))


def test_in_a_lightning_module_the_key_is_the_users_own():
    class Task(L.LightningModule, PerSample):
        pass

    job = L.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    job.fit(Task(), rows(8))
    assert job.global_step == 2
