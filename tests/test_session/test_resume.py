"""A resumed run against one that was never interrupted."""

import copy
import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from resuming import Rich, attempt, checkpoint_at, interrupted, noisy, steps_saved
from support import Linear, assert_close, error_of, extended, recorded_warnings, rows, trainer
from test_trainer.test_manual import GAN
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info, random_split

import abreast
from abreast.callbacks import Callback, EarlyStopping, ModelCheckpoint
from abreast.strategies import PipelineStrategy, TensorParallelStrategy
from abreast.testing import run_ranks
from abreast.testing.data import Rows, Stream
from abreast.testing.tasks import TENSOR_PLAN

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

# In an epoch, at its last step, and at the first of the next.
STOPS = [2, 4, 5, 10]


def assert_exact(results):
    for broken, whole in results:
        assert_close(broken, whole, 0)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        ("ddp", 3),
        ("dp", 2),
        ("ddp_sharded", 2),
        ("fsdp", 3),
        (PipelineStrategy(["net.blocks.1"]), 2),
        extended(TensorParallelStrategy(TENSOR_PLAN, size=2, fsdp=True), 4),
    ],
)
def test_repeated_resumes_are_bit_for_bit(tmp_path, strategy, ranks):
    assert_exact(run_ranks(interrupted, ranks, tmp_path, strategy, STOPS))


def test_any_strategy_and_rank_count_takes_over_from_any_other(tmp_path):
    attempts = [("fsdp", 2, 2), ("ddp", 3, 5), (PipelineStrategy(["net.blocks.1"]), 2, 6), ("ddp_sharded", 2, 9)]
    for strategy, ranks, stop in attempts:
        run_ranks(attempt, ranks, tmp_path / "moved", strategy, stop)
    assert_close(attempt(tmp_path / "moved")[:2], attempt(tmp_path / "whole")[:2])


def test_without_a_global_batch_size_the_first_runs_is_kept(tmp_path):
    run_ranks(partial(attempt, global_batch_size=None), 3, tmp_path / "moved", "ddp", 2)
    assert_close(attempt(tmp_path / "moved", global_batch_size=None)[:2], attempt(tmp_path / "whole")[:2])


@pytest.mark.parametrize("options", [{"precision": "16-mixed"}, {"precision": "bf16-true"}, {"val_check_interval": 2}])
def test_settings(tmp_path, options):
    assert_exact([interrupted(tmp_path, "single", STOPS, options)])


def test_a_crash_resumes_from_a_periodic_checkpoint_and_logs_no_step_twice(tmp_path):
    class Crash(Callback):
        def on_update_end(self, trainer, module):
            assert trainer.global_step != 7

    options = {"logger": True, "log_every_n_steps": 1}
    with pytest.raises(AssertionError):
        attempt(tmp_path / "a", callbacks=[Crash(), ModelCheckpoint(every_n_train_steps=5)], **options)
    resumed, whole = attempt(tmp_path / "a", **options), attempt(tmp_path / "b", **options)
    assert_close(resumed[:2], whole[:2], 0)
    assert resumed[2] == whole[2][13:]
    logs = [(tmp_path / name / "runs/run-001/metrics.jsonl").read_text() for name in "ab"]
    assert logs[0] == logs[1]


@pytest.mark.parametrize("limit", [2, 4, 7])
def test_a_raised_step_limit_goes_on_as_if_there_had_been_none(tmp_path, limit):
    attempt(tmp_path / "a", max_steps=limit)
    assert attempt(tmp_path / "a", max_steps=limit)[2] == []
    assert_close(attempt(tmp_path / "a", max_steps=11)[:2], attempt(tmp_path / "b", max_steps=11)[:2], 0)


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "one cycle": lambda optimizer, steps: schedulers.OneCycleLR(optimizer, 0.1, steps),
    "function": lambda optimizer, steps: schedulers.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "warm-up": lambda optimizer, steps: schedulers.SequentialLR(
        optimizer,
        [schedulers.LinearLR(optimizer, 0.1, total_iters=steps // 2), schedulers.CosineAnnealingLR(optimizer, steps)],
        [steps // 2],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_of_the_runs_length_follows_a_raised_limit(tmp_path, name):
    class Scheduled(Linear):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = SCHEDULES[name](optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    rates = []
    for root, limit in ("a", 5), ("a", 14), ("b", 14):
        trainer(default_root_dir=tmp_path / root, max_steps=limit).fit(Scheduled(), rows(16), ckpt_path="last")
    assert rates[5:14] == rates[19:]


class Counted(Rows):
    reads = 0

    def __getitem__(self, row):
        Counted.reads += 1
        return super().__getitem__(row)


def test_indexed_data_seeks_without_loading_what_it_skips(tmp_path):
    options = {"data": lambda: DataLoader(Counted(38), 4, shuffle=True)}
    attempt(tmp_path, stop=11, **options)
    Counted.reads = 0
    attempt(tmp_path, **options)
    assert Counted.reads == 2


class OwnGenerators:
    def __init__(self):
        self.first, self.second = random.Random(1), np.random.default_rng(2)

    def __len__(self):
        return 38

    def __iter__(self):
        return iter(self.second.permutation(self.first.sample(range(38), 38)).tolist())


class CountsEpochs(OwnGenerators):
    def __init__(self):
        self.runs = 0

    def __iter__(self):
        self.runs += 1
        return iter(random.Random(self.runs).sample(range(38), 38))


class Stateful(IterableDataset):
    """Shared among its workers, unevenly. Reading it from the start again would show in `reads`."""

    reads = 0

    def __init__(self, rows=range(38)):
        self.source, self.rows, self.start, self.next = Rows(38, noise=0.1), rows, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        own = self.rows if worker is None else [self.rows[:13], self.rows[13:]][worker.id]
        self.next, self.start = self.start, 0
        while self.next < len(own):
            self.next += 1
            Stateful.reads += 1
            yield self.source[own[self.next - 1]]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


LOADERS = {
    "workers": partial(noisy, 2),
    "persistent workers": partial(noisy, 2, persistent_workers=True),
    "generator": lambda: noisy(generator=torch.Generator().manual_seed(3)),
    "own generators": lambda: DataLoader(Rows(38), 4, sampler=OwnGenerators()),
    "counts epochs": lambda: DataLoader(Rows(38), 4, sampler=CountsEpochs()),
    "stream": lambda: DataLoader(Stream(38), 4),
    "stateful stream": lambda: DataLoader(Stateful(), 4),
    "stateful stream with workers": lambda: DataLoader(Stateful(), 4, num_workers=2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(tmp_path, name):
    assert_exact([interrupted(tmp_path, "single", [1, *STOPS, 11], {"data": LOADERS[name]})])
    # From the end of an epoch.
    for epochs in 1, 2, 3:
        resumed = attempt(tmp_path / "epochs", max_epochs=epochs, data=LOADERS[name])
    assert_close(resumed[0], attempt(tmp_path / "whole", data=LOADERS[name])[0], 0)


def test_the_number_of_workers_may_change(tmp_path):
    attempt(tmp_path / "a", stop=6, data=partial(noisy, 2))
    assert_close(attempt(tmp_path / "a")[:2], attempt(tmp_path / "b")[:2], 0)


@pytest.mark.parametrize(("name", "replayed"), [("stream", True), ("stateful stream", False)])
def test_a_stream_is_replayed_with_a_notice_unless_it_has_state(tmp_path, capsys, name, replayed):
    attempt(tmp_path, stop=10, data=LOADERS[name])
    Stateful.reads = 0
    attempt(tmp_path, data=LOADERS[name])
    assert ("its first 6 batches are read again" in capsys.readouterr().err) == replayed
    assert replayed or Stateful.reads == 38 - 24


def own_share(kind):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    share = [range(9), range(9, 38)][rank]
    if kind == "sampler":
        return DataLoader(dataset := Rows(38), 4, sampler=DistributedSampler(dataset))
    return DataLoader(Stateful(share) if kind == "stateful" else Stream(38, share), 4)


@pytest.mark.parametrize("kind", ["sampler", "stream", "stateful"])
def test_data_that_the_user_split(tmp_path, kind):
    assert_exact(run_ranks(interrupted, 2, tmp_path, "ddp", [1, 3, 7], {"data": partial(own_share, kind)}))


def test_split_data_cannot_change_its_rank_count_within_an_epoch(tmp_path):
    run_ranks(partial(attempt, data=partial(own_share, "stream")), 2, tmp_path, "ddp", 1)
    assert "number of data ranks" in error_of(attempt, tmp_path, data=partial(own_share, "stream"))


class Vectors(Linear):
    """Each rank's buffers follow its own batches, and spectral norm's reach the weights."""

    def build(self):
        return nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6), nn.Linear(6, 2)
        )


def test_buffers_that_differ_between_ranks(tmp_path):
    assert_exact(run_ranks(interrupted, 2, tmp_path, "ddp", [2, 5], {"kind": Vectors}))


def adversarial(root, limits):
    for limit in limits:
        job = trainer(strategy="ddp", default_root_dir=root, max_steps=limit)
        job.fit(GAN(), rows(29), ckpt_path="last")
    return job.full_state_dict()


def test_manual_optimization_with_two_optimizers(tmp_path):
    results = [run_ranks(adversarial, 2, tmp_path / str(len(limits)), limits)[0] for limits in ([3, 7], [7])]
    assert_close(*results, 0)


class Staged(Linear):
    """Its hooks change weights, rates and what is trained, which a resume must neither lose nor do twice."""

    def build(self):
        return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Dropout(), nn.Linear(6, 2))

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch
        self.net[2].weight.data.mul_(0.9)
        self.optimizers().param_groups[0]["lr"] *= 0.8
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.net[0].requires_grad_().parameters(), "lr": 0.01})
            self.net[1].eval()

    def loss(self, batch):
        return super().loss(batch) / getattr(self, "scale", 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[2].parameters(), lr=0.1, momentum=0.9)


def test_staged_fine_tuning(tmp_path):
    assert_exact([interrupted(tmp_path, "single", STOPS, {"kind": Staged})])


class Average(Callback):
    weights = None

    def on_train_start(self, trainer, module):
        self.weights = {name: p.detach().clone() for name, p in module.named_parameters()}

    def on_update_end(self, trainer, module):
        for name, parameter in module.named_parameters():
            self.weights[name].lerp_(parameter.detach(), 0.5)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def averaged(root, strategy, stop):
    average = Average()
    attempt(root, strategy, stop, callbacks=[average])
    return {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in average.weights.items()}


def test_a_callbacks_sharded_state(tmp_path):
    run_ranks(averaged, 2, tmp_path / "a", "fsdp", 3)
    assert_close(run_ranks(averaged, 3, tmp_path / "a", "fsdp", None)[0], averaged(tmp_path / "b", "single", None))


def test_early_stopping_keeps_its_count_and_a_stopped_run_stays_stopped(tmp_path):
    def steps(root, patience, stop=None):
        result = attempt(tmp_path / root, stop=stop, callbacks=[EarlyStopping("rows", patience=patience)], max_epochs=9)
        return result and steps_saved(tmp_path / root)[-1]

    steps("a", 2, stop=9)
    assert steps("a", 2) == steps("b", 2) == steps("b", 2) == 12
    assert steps("b", 3) == 16


def test_a_signal_during_a_long_validation_does_not_wait_for_its_end(tmp_path):
    class Preempted(Rich):
        rounds = 0

        def validation_step(self, batch, batch_idx):
            self.rounds += 1
            self.trainer.run_state.signals.add("termination")
            super().validation_step(batch, batch_idx)

    def fit(model, root):
        job = trainer(default_root_dir=tmp_path / root, max_epochs=2)
        job.fit(model, rows(16), rows(60, batch_size=1), ckpt_path="last")
        return job.full_state_dict(), job.callback_metrics

    with pytest.raises(SystemExit):
        fit(model := Preempted(), "a")
    assert model.rounds == 15
    assert_close(fit(Rich(), "a"), fit(Rich(), "b"), 0)


@pytest.mark.parametrize("hook", ["on_update_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start"])
def test_a_checkpoint_that_a_hook_saves_resumes_exactly(tmp_path, hook):
    def save(self):
        getattr(Rich, hook)(self)
        if self.current_epoch == 1:
            self.trainer.save_checkpoint(tmp_path / "by hand")

    whole = attempt(tmp_path / "a", kind=type("Saving", (Rich,), {hook: save}))
    assert_close(attempt(tmp_path / "b", ckpt_path=tmp_path / "by hand")[:2], whole[:2], 0)


def test_an_unseeded_run_resumes_with_its_own_seed(tmp_path):
    attempt(tmp_path / "a", stop=3, seed=77)
    assert_close(attempt(tmp_path / "a", seed=None)[0], attempt(tmp_path / "b", seed=77)[0], 0)


class Wider(Rich):
    def __init__(self):
        super().__init__()
        self.experts[3] = nn.Linear(2, 5)


class OtherOptimizer(Rich):
    configure_optimizers = Linear.configure_optimizers


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": lambda: rows(40)}, "dataset's length was 38 and is now 40"),
        ({"data": lambda: rows(38, batch_size=6)}, "batch size was 4 and is now 6"),
        ({"global_batch_size": 8}, "global_batch_size was 12 and is now 8"),
        ({"seed": 5}, "seed was 0 and is now 5"),
        ({"kind": Wider}, "experts.3.weight has the shape (2, 2) there and (5, 2) here"),
        ({"kind": OtherOptimizer}, "['AdamW'], and configure_optimizers gives ['SGD']"),
    ],
)
def test_a_changed_run_is_an_error_that_says_what_differs(tmp_path, change, words):
    attempt(tmp_path, stop=2)
    message = error_of(attempt, tmp_path, **change)
    assert words in message
    assert "weights_only=True" in message
    assert steps_saved(tmp_path) == [2]


def test_an_unseeded_split_is_not_resumed_into_the_validation_rows(tmp_path):
    def data(seed):
        return lambda: DataLoader(random_split(Rows(50), [38, 12], torch.Generator().manual_seed(seed))[0], 4)

    attempt(tmp_path, stop=2, data=data(1))
    assert "random_split" in error_of(attempt, tmp_path, data=data(2))


def test_weights_only_starts_a_new_run_from_the_weights_that_fit(tmp_path):
    trained, *_ = attempt(tmp_path)
    model = Wider()
    fresh, job = copy.deepcopy(model.state_dict()), trainer(default_root_dir=tmp_path, max_steps=0)
    with recorded_warnings() as messages:
        job.fit(model, rows(7), ckpt_path=checkpoint_at(tmp_path, 12), weights_only=True)
    assert ["experts.3.weight has the shape" in message for message in messages] == [True]
    assert_close(model.state_dict(), trained | {key: fresh[key] for key in ("experts.3.weight", "experts.3.bias")}, 0)
    assert (job.global_step, job.log_dir.name) == (0, "run-002")


class Unusual(Linear):
    def build(self):
        self.table = nn.Embedding(40, 6, sparse=True)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex64))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0]).expand(3, 2))
        self.notes = {"count": 0, 3: (b"\xff", {1.5, None})}
        return nn.LazyLinear(2)

    def loss(self, batch):
        self.notes["count"] += self.training
        return nn.functional.mse_loss(self.net(batch[0] * self.table(batch[2])), batch[1]) / (1 + self.notes["count"])

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_sparse_lazy_and_extra_state(tmp_path):
    (broken, _), (whole, _) = interrupted(tmp_path, "single", [2, 5], {"kind": Unusual})
    assert broken.pop("_extra_state") == whole.pop("_extra_state") == {"count": 30, 3: (b"\xff", {1.5, None})}
    assert_close(broken, whole, 0)


def test_a_datamodules_state(tmp_path):
    class Data(abreast.DataModule):
        level = 0

        def train_dataloader(self):
            return rows(8)

        def state_dict(self):
            return {"level": np.float32(3)}

        def load_state_dict(self, state):
            self.level = state["level"]

    for limit in 1, 2:
        trainer(default_root_dir=tmp_path, max_steps=limit).fit(Linear(), data := Data(), ckpt_path="last")
    assert data.level == 3
    assert json.loads((checkpoint_at(tmp_path, 2) / "manifest.json").read_text())["datamodule"] == {"level": 3}
