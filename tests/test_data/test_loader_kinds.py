"""Data is read as a `for` loop reads it, resumed or not."""

import functools
import json
import random
import warnings

import pytest
import torch
from loader_matrix import (
    PERSISTENT,
    SOURCE,
    Budget,
    Curriculum,
    OwnGenerator,
    OwnIterator,
    OwnNoise,
    ShufflesInPlace,
    batch_of,
    check_loader,
    check_loaders,
)
from resuming import attempt, checkpoint_at, interrupted
from support import Linear, assert_close, error_of, extended, recorded_warnings, trainer
from torch.utils.data import DataLoader, IterableDataset

from abreast.checkpoint.format.manifest import encode_manifest
from abreast.testing import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("single", 1),
        *(extended(name, 2) for name in ("ddp", "dp", "ddp_sharded", "fsdp", "tensor_parallel", "pipeline")),
        extended("hsdp", 4),
    ],
)
def test_each_kind_trains_as_in_a_for_loop_and_resumes(strategy, ranks):
    check = functools.partial(check_loaders, with_workers=strategy in ("single", "ddp", "fsdp"))
    run_ranks(check, ranks, strategy, timeout=280)


def test_a_datasets_own_generator_resumes(tmp_path):
    check_loader(make := lambda: DataLoader(OwnNoise(), 4), make, "single", tmp_path)


def test_validation_reads_a_loader_that_is_its_own_iterator():
    class Seen(Linear):
        def validation_step(self, batch, batch_idx):
            self.seen += batch[2].tolist()

    trainer().validate(model := Seen(), OwnIterator())
    assert model.seen == list(range(20))


def test_a_generator_that_workers_copy_is_named(tmp_path):
    def to_a_file(_):
        warnings.showwarning = lambda message, *_: (tmp_path / "warning").write_text(str(message))

    trainer().fit(Linear(), DataLoader(OwnNoise(), 4, num_workers=1, worker_init_fn=to_a_file))
    assert "its own copy of dataset.generator, which no checkpoint can hold" in (tmp_path / "warning").read_text()


class Draws(Curriculum):
    def set_epoch(self, epoch):
        self.order = torch.randperm(20).tolist()

    def __getitem__(self, index):
        return SOURCE[self.order[index]]


def test_what_set_epoch_draws_is_the_same_in_workers_on_ranks_and_after_a_resume(tmp_path):
    alone = attempt(tmp_path / "alone", data=lambda: DataLoader(Draws(), 4))[0]
    options = {"data": functools.partial(DataLoader, Draws(), 4, **PERSISTENT)}
    (broken, _), (whole, _) = run_ranks(interrupted, 2, tmp_path, "ddp", [1], options)[0]
    assert_close(broken, whole, 0)
    assert_close(whole, alone)


@pytest.mark.parametrize(("kind", "replayed"), [(OwnGenerator, False), (ShufflesInPlace, True)])
def test_earlier_epochs_are_read_again_only_where_no_checkpoint_can_hold_the_state(tmp_path, capsys, kind, replayed):
    for stop in 5, None:
        attempt(tmp_path, stop=stop, data=lambda: DataLoader(kind(), 4))
    assert ("the earlier epochs are read again" in capsys.readouterr().err) == replayed


class Lazy(IterableDataset):
    """A flag that must not be restored without the rows that it stands for."""

    is_loaded, epochs = False, 0

    def __iter__(self):
        if not self.is_loaded:
            self.is_loaded, self.rows = True, list(range(50_000))
        self.epochs += 1
        return (SOURCE[(self.rows[index] * self.epochs) % 20] for index in range(20))


def test_a_stream_that_loads_its_rows_at_the_first_epoch(tmp_path):
    check_loader(make := lambda: DataLoader(Lazy(), 4), make, "single", tmp_path)


def test_a_generator_goes_on_where_a_limit_left_it(tmp_path):
    def endless():
        generator = random.Random(0)
        return (batch_of(generator.sample(range(20), 4)) for _ in iter(int, 1))

    options = {"data": endless, "limit_train_batches": 6, "global_batch_size": None, "micro_batches_per_step": 3}
    assert_close(*interrupted(tmp_path, "single", [3, 4], options), 0)


def test_state_that_no_attribute_shows_gets_a_warning_on_resume(tmp_path):
    def data():
        generator = random.Random(0)

        class Hidden(IterableDataset):
            def __iter__(self):
                return (SOURCE[index] for index in generator.sample(range(20), 20))

        return DataLoader(Hidden(), 4)

    attempt(tmp_path, stop=3, data=data)
    with recorded_warnings() as messages:
        attempt(tmp_path, data=data)
    assert ["stream does not give this epoch the order" in message for message in messages] == [True]


def test_lengths_that_depend_on_the_epoch_resume_from_a_checkpoint_that_has_only_the_latest(tmp_path):
    options = {"data": lambda: DataLoader(Curriculum(), 4)}
    attempt(tmp_path / "old", stop=2, **options)
    path = checkpoint_at(tmp_path / "old", 2) / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"], manifest["ranks"][0]["data"]["first_lengths"]
    path.write_bytes(encode_manifest(manifest))
    assert_close(attempt(tmp_path / "old", **options)[0], attempt(tmp_path / "whole", **options)[0], 0)


def test_a_changed_dataset_is_still_refused(tmp_path):
    options = {"global_batch_size": None, "micro_batches_per_step": 2}
    attempt(tmp_path, stop=3, data=lambda: DataLoader(SOURCE, batch_sampler=Budget()), **options)
    longer = {"data": lambda: DataLoader([*SOURCE, SOURCE[0]], batch_sampler=Budget())}
    assert "dataset's length was 20 and is now 21" in error_of(attempt, tmp_path, **longer, **options)
