"""The models and batches that all contenders train on, and the clock, which is inside the model."""

import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional

RATE = 1e-3


class Clocked(nn.Module):
    """Returns its loss. The times of its forward passes show a whole step, whoever drives it."""

    def __init__(self):
        super().__init__()
        self.times, self.turns = [], None

    def forward(self, inputs, labels):
        if self.turns is not None:
            self.turns.before_step()
        if inputs.is_cuda and len(self.times) in self.clocked_steps:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return self.loss(inputs, labels)

    def loss(self, inputs, labels):
        return functional.cross_entropy(self.logits(inputs).flatten(0, -2), labels.flatten())

    def seconds_per_step(self):
        first, last = self.clocked_steps
        return (self.times[last] - self.times[first]) / (last - first)


class MLP(Clocked):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def logits(self, inputs):
        return self.net(inputs)


class Branching(Clocked):
    """Each batch takes one of eight experts."""

    def __init__(self):
        super().__init__()
        self.entry, self.head = nn.Linear(64, 128), nn.Linear(128, 10)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(8))

    def logits(self, inputs):
        return self.head(self.experts[int(inputs[0, :8].argmax())](self.entry(inputs)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.heads = max(4, width // 64)

    def forward(self, hidden):
        parts = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Transformer(Clocked):
    def __init__(self, layers=4, width=128, vocabulary=256, context=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def logits(self, inputs):
        return self.head(self.norm(self.blocks(self.tokens(inputs) + self.positions)))


def gpt():
    model = Transformer(12, 768, 50304, 1024)
    model.head.weight = model.tokens.weight
    nn.init.normal_(model.tokens.weight, std=0.02)
    return model


def points(generator):
    inputs = torch.randn(32, 64, generator=generator)
    return {"inputs": inputs, "labels": inputs[:, :10].argmax(1)}


def text(rows, length):
    def batch(generator):
        tokens = (torch.randint(256, (rows, 1), generator=generator) + 3 * torch.arange(length + 1)) % 256
        return {"inputs": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}

    return batch


class OwnDataset(list):
    """A user's class may draw random numbers, so Abreast seeds the generators before it reads a batch."""


@dataclass
class Work:
    build: object
    batch: object
    warm_steps: int
    clocked_steps: int
    device: str = "cpu"
    # The timed steps in a turn. The MLP's 50 include one report.
    turn: int = 2
    dataset: type = list

    @property
    def steps(self):
        return self.warm_steps + self.clocked_steps + 1

    def model(self):
        torch.manual_seed(0)
        model = self.build()
        model.clocked_steps = self.warm_steps, self.steps - 1
        return model

    def batches(self, count):
        """Ready ones, so that the figures show the trainers and not the collating of samples."""
        generator = torch.Generator().manual_seed(1)
        return [self.batch(generator) for _ in range(count)]


WORK = {
    "mlp": Work(MLP, points, 20, 800, turn=50),
    "mlp, from a dataset class": Work(MLP, points, 20, 800, turn=50, dataset=OwnDataset),
    "branching": Work(Branching, points, 20, 200),
    "transformer": Work(Transformer, text(4, 64), 3, 25),
    "transformer, briefly": Work(Transformer, text(4, 64), 3, 12),
    # XLA runs a step while the next is traced, so a turn must be longer.
    "transformer, in long turns": Work(Transformer, text(4, 64), 4, 48, turn=5),
    "32 blocks": Work(partial(Transformer, 32, 64), text(2, 64), 3, 12),
    # These count passes, of which four make an update.
    "transformer, accumulating": Work(Transformer, text(4, 64), 8, 40),
    "gpt": Work(gpt, text(16, 1024), 5, 20, "cuda"),
    "transformer, on a GPU": Work(Transformer, text(4, 64), 10, 100, "cuda"),
}
