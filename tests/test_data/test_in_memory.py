"""Tensors in memory are read with no seed, and must give what torch's loader gives."""

import random
from collections import UserDict

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import abreast


def batches_of(loader):
    with abreast.Session(accelerator="cpu", devices=1, seed=0, enable_progress_bar=False) as run:
        model = run.setup_model(torch.nn.Linear(1, 1))
        optimizer, seen = run.setup_optimizer(torch.optim.SGD(model.parameters(), 0.1)), []
        for batch in run.setup_loader(loader, weight=lambda _: 1):
            run.forward_backward(batch, lambda micro: seen.append(micro) or model.weight.sum())
            run.optimizer_step(optimizer)
    return seen


def described(batch):
    items = batch.items() if isinstance(batch, dict) else enumerate(batch)
    return type(batch), [(k, v.dtype, v.stride(), v.requires_grad, v.tolist()) for k, v in items]


@pytest.mark.parametrize("seed", range(12))
def test_a_tensor_dataset_gives_torchs_batches(seed):
    draw = random.Random(seed)
    rows = draw.randint(1, 9)
    images = torch.arange(rows * 12.0).view(rows, 3, 2, 2)
    columns = [images, images.long(), images.half()[:, 0], torch.arange(rows) > 2, torch.zeros(rows, 0)]
    columns += [images.contiguous(memory_format=torch.channels_last), images.clone().requires_grad_()]
    keys = [draw.randrange(-rows, rows) for _ in range(7)]
    dataset = TensorDataset(*draw.sample(columns, draw.randint(1, 2)))
    loader = DataLoader(dataset, batch_size=draw.randint(1, 4), sampler=keys)
    assert list(map(described, batches_of(loader))) == list(map(described, loader))


def test_images_with_one_channel_have_torchs_strides():
    loader = DataLoader(TensorDataset(torch.zeros(3, 2, 2, 1).permute(0, 3, 1, 2)), 2)
    assert list(map(described, batches_of(loader))) == list(map(described, loader))


def test_a_tensor_dataset_of_dtypes_that_torch_cannot_index():
    dtypes = torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.bfloat16, torch.complex64
    loader = DataLoader(TensorDataset(*(torch.arange(6).view(3, 2).to(dtype) for dtype in dtypes)), 2)
    assert list(map(described, batches_of(loader))) == list(map(described, loader))


@pytest.mark.parametrize("kind", [dict, list, tuple])
def test_a_ready_batch_is_a_copy_like_torchs(kind):
    stored = {"x": torch.ones(2), "y": torch.zeros(2)}
    loader = DataLoader([stored if kind is dict else kind(stored.values())], batch_size=None)
    (batch,) = batches_of(loader)
    assert described(batch) == described(next(iter(loader))) and batch is not loader.dataset[0]


def test_a_batch_that_runs_code_is_still_seeded():
    class Noisy(UserDict):
        def __getitem__(self, key):
            return torch.rand(2)

    loader, runs = DataLoader([Noisy(x=None)], batch_size=None), []
    for _ in range(2):
        runs.append(batches_of(loader)[0].data["x"].tolist())
    subclassed = DataLoader(type("Rows", (list,), {})(loader.dataset), batch_size=None)
    assert runs[0] == runs[1] == batches_of(subclassed)[0].data["x"].tolist()
