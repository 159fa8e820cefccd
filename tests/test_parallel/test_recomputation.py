"""Activation checkpointing runs a block again with the random numbers of its first pass, wherever they came from."""

import random

import numpy as np
import pytest
import torch
from support import Linear, rows, trainer
from torch import nn

SOURCES = {
    "dropout": lambda block, x: nn.functional.dropout(x),
    "numpy": lambda block, x: x * np.random.rand(),
    "random": lambda block, x: x * random.random(),
    "own generator": lambda block, x: x * torch.rand(x.shape, generator=block.generator).to(x.device),
}


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.source, self.generator = source, torch.Generator().manual_seed(0)

    def forward(self, hidden):
        return hidden + self.second(SOURCES[self.source](self, self.first(hidden)))


def gap_with_checkpointing(source, accelerator):
    class ByKeyword(Linear):
        def build(self):
            return nn.ModuleList(Block(source) for _ in range(3))

        def loss(self, batch):
            hidden = batch[0]
            for block in self.net:
                hidden = block(hidden=hidden)
            return hidden.square().mean()

    ends = []
    for checkpointing in False, True:
        job = trainer(accelerator=accelerator, devices=1, activation_checkpointing=checkpointing)
        job.fit(ByKeyword(), rows(12))
        ends.append(job.full_state_dict())
    return max(float((ends[0][name] - value).abs().max()) for name, value in ends[1].items())


@pytest.mark.parametrize("source", SOURCES)
def test_the_second_pass_draws_what_the_first_did(source):
    assert gap_with_checkpointing(source, "cpu") == 0
