"""Horovod, on its own collectives."""

import json
import shutil
from functools import partial

import optimizer_matrix
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from loader_matrix import check_loaders
from resuming import interrupted
from support import Linear, assert_close, error_of, plain_fit, rows, run, trainer, write
from test_engine.test_running_statistics import check_statistics
from test_session.test_across_batch import check_models
from test_trainer.test_features import check_column, read_table

from abreast.callbacks import EarlyStopping
from abreast.testing import CASES, check_conformance, preload, run_ranks

preload("horovod.torch")


@pytest.mark.parametrize("ranks", [2, 3])
def test_matches_a_plain_loop(ranks):
    check_conformance("horovod", CASES, ranks, through=("trainer", "session") if ranks == 2 else "trainer")


def test_the_table_is_true():
    run_ranks(check_column, 2, "horovod", read_table()["horovod"])


class Watched(Linear):
    """Rank 0's score improves for ever, and rank 1's gets worse twice as fast."""

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def validation_step(self, batch, batch_idx):
        self.error.update(self.net(batch[0]).contiguous(), batch[1])
        self.log("error", self.error)
        self.log("score", self.current_epoch * (2 if batch_idx else -1))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}


def watched(strategy):
    job = trainer(strategy=strategy, max_epochs=20, global_batch_size=8, callbacks=EarlyStopping("score", patience=2))
    job.connect()
    # From here on, nothing may go through torch.distributed.
    for name in "all_reduce", "broadcast", "all_gather", "all_gather_object", "broadcast_object_list":
        setattr(dist, name, None)
    model = Watched()
    job.fit(model, rows(21), rows(7))
    return job.global_step, job.optimizers[0].param_groups[0]["lr"], job.callback_metrics, model.net.state_dict()


def test_metrics_plateaus_and_early_stopping_go_through_horovod():
    (expected,) = run_ranks(watched, 1, "single")
    assert expected[:2] == (9, 0.025)
    for result in run_ranks(watched, 2, "horovod"):
        assert_close(result, expected)


def after_an_error():
    class Failing(Linear):
        def loss(self, batch):
            return trainer(max_steps=-5) if self.global_rank == 1 else super().loss(batch)

    message = error_of(trainer(strategy="horovod").fit, Failing(), rows(16))
    model = Linear()
    trainer(strategy="horovod").fit(model, rows(16))
    assert_close(model.state_dict(), plain_fit(Linear(), rows(16, batch_size=8)))
    return message


def test_an_error_that_one_rank_catches_releases_the_other_and_later_calls_work():
    assert "rank 1 left the call with ConfigurationError" in run_ranks(after_an_error, 2)[0]


SCRIPT = """
    import json, sys, time, horovod.torch as hvd
    from support import Linear, rows, trainer

    class Task(Linear):
        def loss(self, batch):
            if sys.argv[1:] and self.global_rank == 1 and self.global_step == 1:
                assert sys.argv[1] == "hang", "it broke"
                time.sleep(1000)
            return super().loss(batch)

    model = Task()
    job = trainer(strategy="horovod", devices=2, global_batch_size=12, hang_timeout=5, default_root_dir=".")
    job.fit(model, rows(29))
    assert (hvd.size(), hvd.rank()) == (2, job.global_rank)
    with open(f"{job.global_rank}.json", "w") as file:
        json.dump(model.net.weight.tolist(), file)
"""


@pytest.fixture(params=["python", "horovodrun"])
def launch(request, tmp_path):
    horovodrun = [shutil.which("horovodrun"), "--gloo", "-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo"]
    start = [*horovodrun, "python"] if request.param == "horovodrun" else []
    return lambda *arguments: run(*start, write(tmp_path / "train.py", SCRIPT), *arguments, cwd=tmp_path)


def test_a_script_runs_under_either_launcher(launch, tmp_path):
    code, output = launch()
    assert code == 0, output
    assert output.count("horovod on 2 CPU processes") == 1
    for rank in range(2):
        weight = torch.tensor(json.loads((tmp_path / f"{rank}.json").read_text()))
        assert_close(weight, plain_fit(Linear(), rows(29, batch_size=12))["net.weight"])


def test_a_failure_is_shown_once_and_ends_the_job(launch):
    code, output = launch("fail")
    assert code != 0
    assert output.count("AssertionError: it broke") == 1, output
    assert "RankLostError" not in output


def test_repeated_resumes_are_bit_for_bit(tmp_path):
    for broken, unbroken in run_ranks(interrupted, 3, tmp_path, "horovod", [2, 4, 9]):
        assert_close(broken, unbroken, 0)


def test_a_hang_is_reported(launch):
    code, output = launch("hang")
    assert code != 0
    assert output.count("rank 1 has been in training_step") == 1, output
    assert "rank 0 waits in the gradient reduction" in output


def test_the_table_of_optimizers_is_true():
    optimizer_matrix.check_column(optimizer_matrix.in_development, "horovod", 2, optimizer_matrix.NOISY)


def test_each_kind_of_loader():
    run_ranks(partial(check_loaders, with_workers=False), 2, "horovod", timeout=200)


def test_across_batch_and_running_statistics_match_a_plain_loop_and_exact_is_refused():
    check_models("horovod", 2)
    check_statistics("horovod", 2)
    assert "cannot be used with Horovod" in error_of(trainer, strategy="horovod", exact=True)
