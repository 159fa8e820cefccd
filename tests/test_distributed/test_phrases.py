"""Each phrase of a hang report, read off real frames without waiting for a hang."""

import bdb
import importlib
import io
import re
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from support import Linear, Rows, rows, trainer, write
from test_parallel.test_sharding import Blocks
from torch import nn
from torch.utils.data import DataLoader

from abreast.distributed.watchdog.stacks import sample_stack
from abreast.metrics.buffer import read_together
from abreast.strategies import DDPStrategy, FSDPStrategy
from abreast.testing import run_ranks
from abreast.testing.tasks import Block
from abreast.utils.spans import span


def here():
    return sample_stack(sys._getframe(1))


@contextmanager
def sampling(is_wanted):
    """Samples the stack at each call of a native function for which `is_wanted(frame, function)` is true."""
    samples = []

    def profile(frame, event, function):
        if event == "c_call" and is_wanted(frame, function):
            samples.append(sample_stack(frame))

    sys.setprofile(profile)
    try:
        yield samples
    finally:
        sys.setprofile(None)


def is_a_wait(frame, function):
    return function.__name__ == "wait"


class WithNormAndMetric(Linear):
    def build(self):
        self.error = torchmetrics.MeanSquaredError()
        return nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2))

    def validation_step(self, batch, batch_idx):
        self.error(self.net(batch[0]), batch[1])
        self.log("error", self.error)


class WithItsOwnCollective(Linear):
    def training_step(self, batch, batch_idx):
        dist.all_reduce(torch.ones(1))
        return self.loss(batch)


def places_of_waits(root):
    jobs = [
        (trainer(strategy=DDPStrategy(sync_batchnorm=True), default_root_dir=root), WithNormAndMetric()),
        (trainer(strategy=FSDPStrategy(wrap_policy=[Block])), Blocks()),
        (trainer(strategy="pipeline", global_batch_size=8), Blocks()),
        (trainer(), WithItsOwnCollective()),
    ]
    with sampling(is_a_wait) as samples:
        for job, model in jobs:
            job.fit(model, rows(8), rows(8))
        job.barrier()
    return {(sample.place, sample.waits) for sample in samples if sample.stuck}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    return set().union(*run_ranks(places_of_waits, 2, tmp_path_factory.mktemp("run")))


@pytest.mark.parametrize(
    "purpose",
    [
        "the gradient reduction",
        "a gather of sharded weights",
        "synchronised BatchNorm",
        "the pipeline",
        "the reduction of metrics",
        "a checkpoint",
        "an exchange about the data",
        "a collective",
    ],
)
def test_a_rank_that_waits_says_what_for(places, purpose):
    assert (f"in {purpose}", True) in places


def test_a_users_collective_is_named_with_its_line(places):
    phrase = r"in all_reduce, a collective that \w+ \(test_phrases.py:\d+\) calls and not all ranks do,"
    assert [waits for place, waits in places if re.fullmatch(phrase, place)] == [False]


def test_the_phrases_of_the_session_and_the_trainer(places):
    assert {("in the end of a step", True), ("in the start of a Trainer call", True)} <= places
    # This needs the "entry" span, or the function that calls the Trainer would be named.
    assert any("a collective that training_step (" in place for place, _ in places)
    with sampling(lambda frame, _: frame.f_code.co_name == "read_together") as samples:
        read_together([torch.ones(())])
    assert {sample.place for sample in samples} == {"reading the latest steps' results from its device"}


class SampledRows(Rows):
    def __getitem__(self, row):
        self.sample = here()
        return super().__getitem__(row)


class Sampled(Linear):
    def configure_model(self):
        self.in_construction = here()

    def loss(self, batch):
        self.in_step = here()
        return super().loss(batch)

    def on_train_epoch_end(self):
        self.in_hook = here()

    def on_save_checkpoint(self, checkpoint):
        self.in_save = here()


def summary(sample):
    return re.sub(r":\d+\)", ")", sample.place), sample.stuck, sample.long_task


def test_steps_and_loaders_are_stuck_and_hooks_are_only_slow(tmp_path):
    model, data = Sampled(), SampledRows(4)
    trainer(default_root_dir=tmp_path).fit(model, DataLoader(data, 4))
    assert summary(data.sample) == ("loading a batch (test_phrases.py)", True, None)
    assert summary(model.in_step) == ("in training_step (test_phrases.py)", True, None)
    assert summary(model.in_hook) == ("in on_train_epoch_end (test_phrases.py)", False, None)
    assert summary(model.in_construction) == ("in configure_model (test_phrases.py)", False, None)
    assert model.in_save.long_task == "saving"


def test_a_rank_that_waits_for_a_loader_worker_says_so():
    main, stop, samples = threading.get_ident(), threading.Event(), []

    class Slow(Rows):
        def __getitem__(self, row):
            time.sleep(0.05)
            return super().__getitem__(row)

    def watch():
        while not stop.wait(0.02):
            samples.append(sample_stack(sys._current_frames()[main]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        trainer().fit(Linear(), DataLoader(Slow(4), 4, num_workers=1))
    finally:
        stop.set()
        watcher.join()
    assert ("loading a batch (waiting for a loader worker)", True, None) in map(summary, samples)


def marked(kind, body="function()"):
    """A function with that span, in a file that is not the user's."""
    namespace = {}
    exec(compile(f"def {kind}(function): return {body}", "site-packages/library.py", "exec"), namespace)
    return span(kind)(namespace[kind])


def test_any_function_may_be_the_step():
    entry, step = marked("entry", "function[0](function[1])"), marked("step")
    assert summary(entry((step, lambda: here()))) == ("in <lambda> (test_phrases.py)", True, None)


def test_a_read_from_the_device():
    assert summary(marked("device")(here)) == ("reading the latest steps' results from its device", True, None)


def test_each_long_task(tmp_path, monkeypatch):
    tasks = []

    def note(result=None):
        tasks.append(here().long_task)
        return result

    class Saved:
        def __reduce__(self):
            return note((int, ()))

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            note()
            self.set_quit()

    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: note(graph))(torch.ones(1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "note_the_task", note, raising=False)
    importlib.import_module(write(tmp_path / "sampled_on_import.py", "import sys; sys.note_the_task()").stem)
    torch.save(Saved(), io.BytesIO())
    Debugger().run("pass")
    assert tasks == ["compiling", "importing a module", "saving", "in a debugger"]
