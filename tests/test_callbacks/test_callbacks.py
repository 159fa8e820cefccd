"""The built-in callbacks, the limits and the finders: alone, sharded, and across a resume."""

import itertools
import json
import os
import time
import weakref
from pathlib import Path

import pytest
import torch
from resuming import Signal, attempt
from support import Linear, assert_close, error_of, extended, plain_fit, rows, trainer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import abreast
from abreast import callbacks
from abreast.testing import run_ranks
from abreast.testing.data import Rows
from abreast.testing.tasks import Regression


class Reports(callbacks.Callback):
    def __init__(self):
        self.steps = {}

    def on_report(self, trainer, module, span, metrics):
        if span == "steps":
            self.steps[trainer.global_step] = dict(metrics)


def regression():
    torch.manual_seed(0)
    return Regression()


def watched_by_hand():
    """Two epochs of three updates: the averaged model, and each update's gradient norm and next rate."""
    model, norms, rates = regression(), [], []
    configured = model.configure_optimizers()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))
    for batch in [*rows(24, 8)] * 2:
        model.zero_grad()
        model.loss(batch, 0).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        configured["optimizer"].step()
        configured["lr_scheduler"]["scheduler"].step()
        rates.append(configured["optimizer"].param_groups[0]["lr"])
        average.update_parameters(model)
    return average.module, norms, rates


def watched(root, strategy, stop=None):
    reports = Reports()
    monitors = [callbacks.LearningRateMonitor(), callbacks.GradientNormMonitor(), callbacks.WeightAveraging(0.6)]
    speed = callbacks.ThroughputMonitor(flops_per_item=1e6, peak_flops=1e9)
    job = trainer(
        strategy=strategy,
        default_root_dir=root,
        callbacks=[*monitors, speed, reports, *([Signal(stop)] if stop else [])],
        max_epochs=2,
        global_batch_size=8,
        gradient_clip_val=0.3,
        log_every_n_steps=1,
    )
    try:
        job.fit(regression(), rows(24), rows(8), ckpt_path="last")
    except SystemExit:
        return None
    return job.full_state_dict(), job.callback_metrics["val_loss"], reports.steps


def check_watched(root, first, second, ranks):
    run_ranks(watched, ranks[0], root, first, 4)
    weights, val_loss, reports = run_ranks(watched, ranks[1], root, second)[0]
    average, norms, rates = watched_by_hand()
    assert_close(weights, average.state_dict())
    assert val_loss == pytest.approx(average.loss(next(iter(rows(8, 8))), 0).item(), abs=1e-5)
    for step in 5, 6:
        report = reports[step]
        assert (report["grad_norm"], report["lr"]) == pytest.approx((norms[step - 1], rates[step - 1]), rel=1e-4)
        assert report["items_per_second"] == pytest.approx(8 * report["steps_per_second"])
        assert report["mfu"] == pytest.approx(report["items_per_second"] * 1e6 / (1e9 * ranks[1]))
        assert 0.05 < report["peak_memory_gb"] < 20


@pytest.mark.parametrize(
    ("first", "second", "ranks"),
    [
        ("single", "single", (1, 1)),
        ("fsdp", "fsdp", (2, 3)),
        extended("ddp_sharded", "pipeline", (2, 2)),
        extended("fsdp", "ddp", (2, 2)),
    ],
)
def test_the_average_and_the_monitors_match_a_plain_loop_after_a_resume(tmp_path, first, second, ranks):
    check_watched(tmp_path, first, second, ranks)


def sharded_tools(root):
    model, shown = regression(), []
    callbacks.model_summary.inform = shown.append
    tools = [
        callbacks.ModelSummary(2),
        callbacks.Profiler(skip=1, steps=2),
        callbacks.PredictionWriter(root / "out.jsonl"),
    ]
    options = {"strategy": "fsdp", "default_root_dir": root, "max_epochs": 2, "global_batch_size": 8}
    job = trainer(**options, callbacks=tools)
    before = regression().state_dict()
    rates = abreast.find_learning_rate(job, model, rows(64), low=1e-4, high=10, steps=30)
    size = abreast.find_batch_size(job, model, lambda size: rows(64, size))
    with pytest.raises(SystemExit):
        trainer(**options, callbacks=[*tools, Signal(2)]).fit(model, rows(24))
    job.fit(model := regression(), rows(24), ckpt_path="last")
    return shown[-1], job.predict(model, rows(19)), job.full_state_dict(), before, rates, size


def test_summary_traces_predictions_and_finders_under_sharding_and_across_a_resume(tmp_path, subtests):
    summary, kept, weights, _, rates, size = run_ranks(sharded_tools, 2, tmp_path)[0]
    alone = regression()
    job = trainer(max_epochs=2, global_batch_size=8)
    with subtests.test("find_learning_rate"):
        assert rates.losses == pytest.approx(
            abreast.find_learning_rate(job, alone, rows(64), low=1e-4, high=10, steps=30).losses, rel=1e-2
        )
        assert 1e-3 < rates.suggestion < 1
    with subtests.test("find_batch_size"):
        assert size == 4
    job.fit(alone := regression(), rows(24))
    with subtests.test("the finders leave no trace in the weights"):
        assert_close(weights, alone.state_dict())
    with subtests.test("ModelSummary"):
        assert summary.splitlines()[-1].split()[-2:] == [str(sum(p.numel() for p in alone.parameters()))] * 2
        assert "net.blocks" in summary
    with subtests.test("PredictionWriter"):
        written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert kept == []
        assert_close(torch.tensor(written), alone(next(iter(rows(19, 19)))[0]).detach())
    with subtests.test("Profiler"):
        for rank, (first, count) in itertools.product((0, 1), [(1, 1), (3, 2)]):
            trace = json.loads((tmp_path / f"runs/run-001/traces/step-{first}-rank-{rank}.json").read_text())
            assert sum(event["name"].startswith("Optimizer.step") for event in trace["traceEvents"]) == count


class Hungry(Linear):
    def training_step(self, batch, batch_idx):
        ballast = torch.ones(len(batch[0]), 10_000_000)
        return self.loss(batch) * ballast[0, 0]


def largest_batch():
    from abreast.utils.peak_memory import peak_memory, reset_peak_memory

    job, tried = trainer(global_batch_size=48), []
    job.fit(Linear(), rows(48))
    reset_peak_memory(torch.device("cpu"))
    room = peak_memory(torch.device("cpu")) / 1e9 + 0.4
    return abreast.find_batch_size(
        job, Hungry(), lambda size: tried.append(size) or rows(96, size), memory_gb=room
    ), tried


def test_the_batch_size_finder_stops_before_the_size_that_would_not_fit():
    # 40 MB for each row, so 8 fit and 12 do not.
    assert run_ranks(largest_batch, 1) == [(8, [1, 2, 3, 4, 6, 8])]


def test_the_time_limit_counts_the_time_before_a_resume(tmp_path, monkeypatch):
    class Clock(callbacks.Callback):
        now = 0.0

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            Clock.now += 10

    monkeypatch.setattr(callbacks.time_limit, "time", type("time", (), {"monotonic": lambda: Clock.now}))
    attempt(tmp_path, stop=2, callbacks=[Clock(), callbacks.TimeLimit(140)])
    Clock.now += 1e6
    _, _, seen = attempt(tmp_path, callbacks=[Clock(), callbacks.TimeLimit(140)])
    # 6 batches before, and then the updates of 3, 1, 3 and 3 that it takes to reach 14.
    assert len(seen) == 10


def stopped_by_time():
    job = trainer(max_steps=10**6, callbacks=callbacks.TimeLimit(0.2), strategy="fsdp")
    time.sleep(0.3 * job.global_rank)
    job.fit(regression(), rows(24))
    return job.global_step


def test_the_time_limit_stops_all_ranks_at_one_step():
    first, second = run_ranks(stopped_by_time, 2)
    assert 0 < first == second < 10**6


def limited(root, stop=None):
    model = Linear()
    limits = {"limit_train_batches": 5, "limit_val_batches": 0.5, "limit_predict_batches": 3, "num_sanity_val_steps": 1}
    job = trainer(max_epochs=2, micro_batches_per_step=2, default_root_dir=root, **limits, callbacks=[Signal(stop)])
    try:
        job.fit(model, rows(40), rows(24), ckpt_path="last")
    except SystemExit:
        return None
    return model.state_dict(), job.callback_metrics["val_loss"], len(job.predict(model, rows(40)))


def test_limits_count_the_loaders_batches_on_any_ranks_and_across_a_resume(tmp_path):
    run_ranks(limited, 3, tmp_path, 2)
    weights, val_loss, predicted = run_ranks(limited, 2, tmp_path)[0]
    assert_close(weights, plain_fit(model := Linear(), DataLoader(torch.utils.data.Subset(Rows(40), range(20)), 8), 2))
    assert (val_loss, predicted) == (pytest.approx(model.loss(next(iter(rows(24, 12)))).item(), abs=1e-5), 3)


def test_the_check_before_training_finds_a_fault_at_once_and_otherwise_leaves_no_trace(tmp_path):
    class Faulty(Linear):
        def validation_step(self, batch, batch_idx):
            raise KeyError("label")

    with pytest.raises(KeyError):
        trainer(num_sanity_val_steps=1).fit(model := Faulty(), rows(8), rows(8))
    assert model.seen == []
    checked, plain = (attempt(tmp_path / str(count), num_sanity_val_steps=count) for count in (2, 0))
    assert_close(checked[0], plain[0], 0)
    assert checked[1] == plain[1]


def test_a_quick_trial_runs_each_stage_and_writes_nothing():
    job = abreast.Trainer(accelerator="cpu", fast_dev_run=2, callbacks=callbacks.EarlyStopping("absent"))
    job.fit(model := Linear(), rows(40), rows(40))
    assert (len(model.seen), len(job.predict(model, rows(40))), os.listdir()) == (2, 2, [])
    assert job.callback_metrics["val_loss"] == pytest.approx(model.loss(next(iter(rows(40, 8)))).item())


def test_a_share_of_an_epoch_between_validations():
    class Noting(Linear):
        def on_validation_start(self):
            steps.append(self.global_step)

    steps = []
    trainer(max_epochs=2, val_check_interval=0.5).fit(Noting(), rows(16), rows(4))
    assert steps == [2, 4, 6, 8]
    model, job = Linear(), trainer(val_check_interval=0.5)
    assert (
        "needs an epoch's length" in error_of(job.fit, model, (batch for batch in rows(16)), rows(4)),
        model.seen,
    ) == (True, [])


def test_the_prediction_writer_holds_no_earlier_output():
    class Counting(Linear):
        def predict_step(self, batch, batch_idx):
            assert sum(earlier() is not None for earlier in outputs) == 0
            outputs.append(weakref.ref(output := self.net(batch[0])))
            return output

    outputs = []
    assert trainer(callbacks=callbacks.PredictionWriter("out.jsonl")).predict(Counting(), rows(40)) == []
    assert (len(outputs), len(Path("out.jsonl").read_text().splitlines())) == (10, 40)


def test_predictions_of_several_parts_become_rows_and_an_earlier_file_outlives_a_failure():
    class Parts(Linear):
        short = False

        def predict_step(self, batch, batch_idx):
            return {"row": batch[2], "note": ["é"] * (len(batch[2]) - self.short), "odd": batch[2] / 0}

    job, model = trainer(callbacks=callbacks.PredictionWriter("out.jsonl")), Parts()
    job.predict(model, rows(2, 1))
    model.short = True
    assert "have 2, 1, 2 rows" in error_of(job.predict, model, rows(2))
    assert Path("out.jsonl").read_text(encoding="utf-8").splitlines() == [
        '{"row": 0, "note": "é", "odd": "nan"}',
        '{"row": 1, "note": "é", "odd": "inf"}',
    ]
