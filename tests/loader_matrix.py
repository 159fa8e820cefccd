"""Loaders as people write them, against a `for` loop and across resumes."""

import copy
import itertools
import random
import warnings
from pathlib import Path

import numpy as np
import torch
from resuming import checkpoint_at
from support import assert_close, trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from abreast.callbacks import ModelCheckpoint
from abreast.strategies import TensorParallelStrategy
from abreast.testing.data import Rows
from abreast.testing.tasks import TENSOR_PLAN, Regression

SOURCE = Rows(20)
EPOCHS, UPDATE_SIZE = 3, 2
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def batch_of(indices):
    return default_collate([SOURCE[int(index)] for index in indices])


class OwnIterator:
    def __len__(self):
        return 5

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == len(self):
            raise StopIteration
        self.at += 1
        return self.item(self.at - 1)

    def item(self, index):
        return batch_of(range(4 * index, 4 * index + 4))


class OwnIteratorSampler(OwnIterator):
    def item(self, index):
        return list(range(4 * index, 4 * index + 4))


class OwnIteratorRows(OwnIterator, IterableDataset):
    def __len__(self):
        return 20

    def item(self, index):
        return SOURCE[index]


class RefillsItsBatch:
    def __iter__(self):
        batch = batch_of(range(4))
        for start in range(0, 20, 4):
            for tensor, new in zip(batch, batch_of(range(start, start + 4)), strict=True):
                tensor.copy_(new)
            yield batch


class Curriculum(Dataset):
    """Its length and its rows depend on the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12 + 4 * self.epoch

    def __getitem__(self, index):
        return SOURCE[(index + 3 * self.epoch) % 20]


class ChangedByAHook(Dataset):
    shift = 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return SOURCE[(index + self.shift) % 20]


class OwnNoise(ChangedByAHook):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return SOURCE[int(self.generator.integers(20))]


class Budget:
    """A batch sampler whose length depends on the epoch, and whose order builds on the last one's."""

    def __init__(self):
        self.rows, self.size = list(range(20)), 5

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)
        self.size = 5 - epoch

    def __iter__(self):
        return (self.rows[start : start + self.size] for start in range(0, 20, self.size))

    def __len__(self):
        return len(list(iter(self)))


class UnsizedCountingSampler:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(20), 20))


class ToldItsEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (SOURCE[index] for index in random.Random(self.epoch).sample(range(20), 20))


class CountsEpochs(IterableDataset):
    def __init__(self):
        self.progress = {"epochs": 0}

    def __iter__(self):
        yield from (SOURCE[index] for index in random.Random(self.progress["epochs"]).sample(range(20), 20))
        self.progress["epochs"] += 1


class Shuffler:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.shuffler = Shuffler()

    def __iter__(self):
        return (SOURCE[index] for index in torch.randperm(20, generator=self.shuffler.generator).tolist())


class ShufflesInPlace(IterableDataset):
    """With more rows than a checkpoint takes."""

    def __init__(self):
        self.generator, self.rows = random.Random(0), list(range(12_000))

    def __iter__(self):
        self.generator.shuffle(self.rows)
        return (SOURCE[row % 20] for row in self.rows[:20])


class KeepsAnIterator:
    def __init__(self):
        self.rows = itertools.cycle(range(19))

    def __iter__(self):
        return (batch_of(itertools.islice(self.rows, 4)) for _ in range(5))


def prepared_by_accelerate():
    """What `Accelerator.prepare` gives in one process."""
    from accelerate.data_loader import DataLoaderShard

    return DataLoaderShard(Curriculum(), batch_size=4)


LOADERS = {
    "its own iterator": OwnIterator,
    "a dataset that is its own iterator": lambda: DataLoader(OwnIteratorRows(), 4),
    "a sampler that is its own iterator": lambda: DataLoader(SOURCE, batch_sampler=OwnIteratorSampler()),
    "refills its batch": RefillsItsBatch,
    "a curriculum": lambda: DataLoader(Curriculum(), 4),
    "a token budget": lambda: DataLoader(SOURCE, batch_sampler=Budget()),
    "a sampler with no length that counts": lambda: DataLoader(SOURCE, 4, sampler=UnsizedCountingSampler()),
    "a stream that counts its epochs": lambda: DataLoader(CountsEpochs(), 4),
    "a stream with a generator": lambda: DataLoader(OwnGenerator(), 4),
    "a stream that shuffles a long list": lambda: DataLoader(ShufflesInPlace(), 4),
    "a stream that keeps an iterator": KeepsAnIterator,
    "prepared by Accelerate": prepared_by_accelerate,
}
# The `for` loop reads these with no workers.
WITH_PERSISTENT_WORKERS = {
    "a curriculum": Curriculum,
    "changed by a hook": ChangedByAHook,
    "a stream that is told its epoch": ToldItsEpoch,
    "a stream that counts its epochs": CountsEpochs,
}


class Task(Regression):
    def __init__(self, loader):
        torch.manual_seed(0)
        super().__init__()
        self.dataset = [getattr(loader, "dataset", None)]

    def start_epoch(self, epoch):
        if type(self.dataset[0]) is ChangedByAHook:
            self.dataset[0].shift = 7 * epoch

    def on_train_epoch_start(self):
        self.start_epoch(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def for_loop(loader, kind=Task):
    """The weights, and the step at which each epoch ends."""
    task = kind(loader)
    optimizer, ends = task.configure_optimizers(), [0]
    for epoch in range(EPOCHS):
        for part in (getattr(loader, name, None) for name in ("dataset", "batch_sampler")):
            getattr(part, "set_epoch", lambda _: None)(epoch)
        getattr(loader, "set_epoch", lambda _: None)(epoch)
        task.start_epoch(epoch)
        batches = [copy.deepcopy(batch) for batch in loader]
        for start in range(0, len(batches), UPDATE_SIZE):
            group = [(float(task.batch_weight(batch)), batch) for batch in batches[start : start + UPDATE_SIZE]]
            optimizer.zero_grad()
            (sum(w * task.loss(batch, 0) for w, batch in group) / sum(w for w, _ in group)).backward()
            optimizer.step()
        ends.append(ends[-1] + -(-len(batches) // UPDATE_SIZE))
    return task.state_dict(), ends[1:]


def check_loader(make, make_plain, strategy, root, kind=Task, **options):
    """It trains as a `for` loop does, and resumes bit for bit at an epoch's end and within the last one."""

    def fit(name, ckpt_path=None):
        job = trainer(
            strategy=TensorParallelStrategy(TENSOR_PLAN) if strategy == "tensor_parallel" else strategy,
            default_root_dir=root / name,
            max_epochs=EPOCHS,
            micro_batches_per_step=UPDATE_SIZE,
            callbacks=ModelCheckpoint(every_n_epochs=1, every_n_train_steps=ends[1] + 1, save_top_k=-1),
            **options,
        )
        job.fit(kind(loader := make()), loader, ckpt_path=ckpt_path)
        return job.full_state_dict()

    expected, ends = for_loop(make_plain(), kind)
    if whole := fit("whole"):
        assert_close(whole, expected)
    for step in ends[0], ends[1] + 1:
        assert_close(fit(f"from {step}", checkpoint_at(root / "whole", step)), whole, 0)


def check_loaders(strategy, *, with_workers, **options):
    """On each rank, for all of them in one launch."""
    warnings.filterwarnings("error", "(?s).*does not give this epoch the order")
    cases = {name: (make, make) for name, make in LOADERS.items()}
    if with_workers:
        cases |= {
            f"{name}, with workers": (
                lambda k=kind: DataLoader(k(), 4, **PERSISTENT),
                lambda k=kind: DataLoader(k(), 4),
            )
            for name, kind in WITH_PERSISTENT_WORKERS.items()
        }
    for name, makers in cases.items():
        try:
            check_loader(*makers, strategy, Path(name).absolute(), **options)
        except Exception as error:
            raise AssertionError(f"{name}, under {strategy}: {error}") from error
