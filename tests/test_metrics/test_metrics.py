"""`self.log`, torchmetrics and early stopping."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, error_of, recorded_warnings, rows, trainer

from abreast.callbacks import Callback, EarlyStopping
from abreast.config import Topology
from abreast.distributed.communicator import Communicator
from abreast.metrics.buffer import Accumulator
from abreast.strategies import Strategy
from abreast.testing import run_ranks
from abreast.testing.data import Rows

finite = st.floats(-1e3, 1e3)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(finite, st.integers(1, 99)), min_size=1),
    st.integers(0, 9),
    st.sampled_from(["mean", "sum", "min", "max"]),
)
def test_tallies_do_not_depend_on_how_values_are_grouped(pairs, cut, reduce_fx):
    first, second = Accumulator(reduce_fx), Accumulator(reduce_fx)
    for place, (value, weight) in enumerate(pairs):
        (first if place < cut else second).add(value, weight)
    first.merge(second.total, second.weight)
    values, weights = zip(*pairs, strict=True)
    expected = np.average(values, weights=weights) if reduce_fx == "mean" else getattr(np, reduce_fx)(values)
    assert first.value == pytest.approx(expected, abs=1e-9)


class Logging(Linear):
    def test_step(self, batch, batch_idx):
        values = batch[2].double()
        calls = [
            lambda: self.log("mean", values.mean()),
            lambda: self.log("sum", values.sum(), reduce_fx="sum"),
            lambda: self.log("min", values.min().item() + 1, reduce_fx="min"),
            lambda: self.log("max", np.float32(-values.min() - 1), reduce_fx="max"),
            lambda: self.log("by_batch", batch_idx, batch_size=1),
            lambda: self.log("nan", math.nan if batch_idx == 1 else 0, reduce_fx="max"),
            lambda: self.log(f"only_{batch_idx}", torch.tensor([batch_idx])),
        ]
        for call in calls[:: -1 if batch_idx % 2 else 1]:
            call()

    def on_test_epoch_end(self):
        self.log("twice", 2 * self.trainer.callback_metrics["mean"])


def logged():
    return trainer().test(Logging(), rows(5))


def test_ranks_log_different_names_in_any_order():
    expected = {"mean": 2, "sum": 10, "min": 1, "max": -1, "by_batch": 0.5, "only_0": 0, "only_1": 1, "twice": 4}
    for (result,) in run_ranks(logged, 3):
        assert math.isnan(result.pop("nan"))
        assert result == expected


def test_a_logged_tensor_may_be_changed_afterwards():
    class Changing(Linear):
        def test_step(self, batch, batch_idx):
            self.log("value", value := torch.ones(()))
            value += 1

    assert trainer().test(Changing(), rows(4)) == [{"value": 1}]


class Reports(Callback):
    def __init__(self):
        self.reports = []

    def on_report(self, trainer, module, span, metrics):
        self.reports.append((span, trainer.global_step, dict(metrics)))


def test_on_step_and_on_epoch():
    class Spans(Linear):
        def training_step(self, batch, batch_idx):
            self.log("both", batch_idx)
            self.log("steps", batch_idx, on_epoch=False)
            self.log("epoch", batch_idx, on_step=False)

    seen = Reports()
    trainer(callbacks=[seen], log_every_n_steps=2).fit(Spans(), rows(12))
    assert seen.reports == [
        ("steps", 2, {"both": 0.5, "steps": 0.5}),
        ("steps", 3, {"both": 2, "steps": 2}),
        ("epoch", 3, {"both": 1, "epoch": 1}),
    ]


def scores(batch):
    return batch[0][:, 0].sigmoid(), (batch[1][:, 0] > 0).long()


def make_metrics():
    binary = {"task": "binary"}
    return tm.MetricCollection(
        {"accuracy": tm.Accuracy(**binary), "f1": tm.F1Score(**binary), "auroc": tm.AUROC(**binary)}, prefix="x/"
    )


class Measured(Linear):
    def __init__(self):
        super().__init__()
        self.collection = make_metrics()
        self.pearson = tm.PearsonCorrCoef()
        self.retrieval = tm.retrieval.RetrievalMAP()
        self.count = tm.SumMetric()
        self.best = tm.MaxMetric()

    def training_step(self, batch, batch_idx):
        self.count(torch.ones(len(batch[2])))
        self.log("train_rows", self.count)

    def validation_step(self, batch, batch_idx):
        self.collection.update(*scores(batch))
        self.retrieval.update(*scores(batch), indexes=batch[2] % 2)
        self.pearson.update(batch[0][:, 0], batch[1][:, 0])
        self.count(torch.ones(len(batch[2])))
        self.log_dict(self.collection)
        self.log_dict({"map": self.retrieval, "val_rows": self.count})

    def on_validation_epoch_end(self):
        self.log("pearson", self.pearson.compute())
        self.best.update(-self.global_step)
        self.log("best", self.best.compute())
        assert pickle.loads(pickle.dumps(self.count)).compute() == copy.deepcopy(self.count).compute()


def measured(count, strategy="auto"):
    seen, model = Reports(), Measured()
    run = trainer(strategy=strategy, max_epochs=2, callbacks=[seen], val_check_interval=1, global_batch_size=8)
    with recorded_warnings() as messages:
        run.fit(model, rows(13), rows(count))
    assert not messages
    assert "_sync_dist" not in vars(model.count)
    assert model.count.compute_with_cache
    return [(span, metrics) for span, _, metrics in seen.reports if span != "steps"]


def expected_reports(count):
    data = Rows(count)
    batch = data.inputs, data.targets
    values = make_metrics()(*scores(batch)) | {
        "map": tm.retrieval.RetrievalMAP()(*scores(batch), indexes=torch.arange(count) % 2),
        "pearson": tm.PearsonCorrCoef()(data.inputs[:, 0], data.targets[:, 0]),
    }
    validation = pytest.approx(
        {name: v.item() for name, v in values.items()} | {"val_rows": count, "best": -1}, abs=1e-5
    )
    return [("validation", validation), ("validation", validation), ("epoch", {"train_rows": 13})] * 2


@pytest.mark.parametrize(("ranks", "count"), [(1, 19), (3, 19), (3, 7)])
def test_torchmetrics_count_each_sample_once_and_are_reset(ranks, count):
    for reports in run_ranks(measured, ranks, count):
        assert reports == expected_reports(count)


class OverPipes(Communicator):
    """Collectives that do not go through `torch.distributed` at all."""

    def __init__(self, rank, size, store):
        super().__init__(Topology(rank, size, rank, size), torch.device("cpu"))
        self.store, self.calls = store, 0

    def all_gather_object(self, value):
        self.calls += 1
        self.store.set(f"{self.calls}/{self.topology.rank}", pickle.dumps(value))
        return [pickle.loads(self.store.get(f"{self.calls}/{rank}")) for rank in range(self.topology.world_size)]

    def all_reduce(self, tensor, op="sum"):
        reduce = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}[op]
        tensor.copy_(reduce(torch.stack(self.all_gather_object(tensor)), 0))

    def broadcast(self, tensor, source=0):
        tensor.copy_(self.broadcast_object(tensor, source))


class StoreStrategy(Strategy):
    def __init__(self):
        super().__init__()
        self.comm = OverPipes(dist.get_rank(), dist.get_world_size(), dist.FileStore("store", -1))
        dist.barrier()
        dist.destroy_process_group()

    def connect(self, job, settings):
        return self.comm


def over_a_store(function, *args):
    rank, result = dist.get_rank(), function(*args, StoreStrategy())
    dist.init_process_group("gloo", store=dist.FileStore("again", -1), rank=rank, world_size=2)
    return result


def test_metrics_go_through_the_strategys_communicator():
    for reports in run_ranks(over_a_store, 2, measured, 19):
        assert reports == expected_reports(19)


class Curve(Linear):
    """The mean over batches follows `values`, while each batch's own value rises or falls without end."""

    values = (5, 4, 4.5, 3, 3.5, math.nan, 3.1, 1, 0)

    def validation_step(self, batch, batch_idx):
        self.log("score", self.values[self.current_epoch] + (-1) ** batch_idx * 8 * self.current_epoch)


def stopped_early(strategy="auto"):
    stopper = EarlyStopping("score", patience=3)
    run = trainer(max_epochs=9, callbacks=[stopper], strategy=strategy, global_batch_size=8)
    run.fit(Curve(), rows(16), rows(8))
    return run.global_step, stopper.best_score


def test_early_stopping_stops_all_ranks_at_the_same_step():
    assert (
        run_ranks(stopped_early, 2)
        == run_ranks(over_a_store, 2, stopped_early)
        == [stopped_early()] * 2
        == [(14, 3)] * 2
    )


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({"mode": "max", "patience": 2}, 3), ({"patience": 1}, 3), ({"min_delta": 2.5, "patience": 4}, 5)],
)
def test_early_stopping_options_and_reuse(options, epochs):
    run = trainer(max_epochs=9, callbacks=[EarlyStopping("score", **options)])
    for _ in range(2):
        run.fit(Curve(), rows(4), rows(8))
        assert run.global_step == epochs


def test_early_stopping_on_a_training_metric():
    run = trainer(max_epochs=50, callbacks=[EarlyStopping("loss", mode="max", patience=1)])
    run.fit(Linear(), rows(16), rows(4))
    assert run.current_epoch == 2


@pytest.mark.parametrize("options", [{"max_epochs": 50}, {"max_steps": 99, "val_check_interval": 1}])
def test_a_monitor_that_was_never_logged_lists_those_that_were(options):
    run = trainer(callbacks=[EarlyStopping("val_los")], **options)
    assert "Logged so far: loss, val_loss." in error_of(run.fit, Linear(), rows(12), rows(4))
    assert run.global_step <= 3


def test_a_monitor_that_has_no_value_before_the_epoch_ends_is_waited_for():
    class ByEpoch(Linear):
        def training_step(self, batch, batch_idx):
            self.log("late", 1.0, on_step=False, on_epoch=True, sync_dist=True)

    run = trainer(max_epochs=9, val_check_interval=1, callbacks=[EarlyStopping("late", patience=1)])
    run.fit(ByEpoch(), rows(12), rows(4))
    assert run.global_step == 6


def composed():
    class Percent(Linear):
        def __init__(self):
            super().__init__()
            self.mean = tm.MeanMetric()
            self.percent = self.mean * 100

        def test_step(self, batch, batch_idx):
            self.percent.update(batch[2])
            self.log("percent", self.percent)

    return trainer().test(Percent(), rows(5))


def test_a_metric_made_by_arithmetic():
    assert run_ranks(composed, 3) == [[{"percent": 200}]] * 3
