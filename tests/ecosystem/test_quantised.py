"""Frozen 4-bit weights beside trainable adapters, and optimizers with 8-bit state."""

import bitsandbytes
import pytest
import torch
import torchao.optim
from resuming import interrupted
from support import assert_close, error_of, plain_fit, rows, trainer
from torch import nn
from torchao.quantization import to_nf4

import abreast
from abreast.testing import preload, run_ranks

preload("bitsandbytes", "torchao")
WIDTH = 64


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, hidden):
        return hidden + torch.tanh(self.base(hidden) + self.up(self.down(hidden)))


class WithBitsAndBytes(abreast.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(6, WIDTH), *(Adapted(self.base()) for _ in range(2)), nn.Linear(WIDTH, 2))

    def base(self):
        return bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, quant_type="nf4").to("cpu")

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, momentum=0.9)


class WithTorchao(WithBitsAndBytes):
    def base(self):
        layer = nn.Linear(WIDTH, WIDTH, bias=False)
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 4), requires_grad=False)
        return layer


def plain(state):
    """What a quantised tensor stands for."""
    return {name: getattr(value, "get_original_weight", lambda v=value: v)() for name, value in state.items()}


def fitted(kind, strategy):
    job = trainer(strategy=strategy, global_batch_size=8)
    # Each rank quantises weights of its own, and must take rank 0's.
    job.fit(kind(job.global_rank), rows(24))
    if weights := job.full_state_dict():
        expected = plain_fit(kind(), rows(24, batch_size=8))
        assert [type(value) for value in weights.values()] == [type(expected[name]) for name in weights]
        assert_close(plain(weights), plain(expected))


def resumed(kind, strategy, root):
    (broken, _), (whole, _) = interrupted(root, strategy, [2], {"kind": kind, "max_epochs": 1})
    assert_close(plain(broken), plain(whole), 0)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded", "fsdp"])
@pytest.mark.parametrize("kind", [WithBitsAndBytes, WithTorchao])
def test_adapters_train_as_in_a_plain_loop_and_the_full_state_dict_is_complete(tmp_path, kind, strategy):
    run_ranks(fitted, 2, kind, strategy)
    run_ranks(resumed, 2, kind, strategy, tmp_path)


class With8BitAdam(WithBitsAndBytes):
    def base(self):
        return nn.Linear(WIDTH, WIDTH)

    def configure_optimizers(self):
        return bitsandbytes.optim.AdamW8bit(self.parameters(), 0.01)


def with_8_bit_adam(strategy, root):
    resumed(With8BitAdam, strategy, root)
    job = trainer(strategy=strategy, global_batch_size=8)
    job.fit(With8BitAdam(), rows(24))
    return job.full_state_dict()


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp"])
def test_an_8_bit_optimizer(tmp_path, strategy):
    found = run_ranks(with_8_bit_adam, 2, strategy, tmp_path / strategy)[0]
    assert_close(found, with_8_bit_adam("single", tmp_path / "single"))


def test_a_checkpoint_of_other_quantised_weights_is_refused(tmp_path):
    trainer(default_root_dir=tmp_path).fit(WithBitsAndBytes(), rows(8))
    message = error_of(trainer().fit, WithBitsAndBytes(seed=1), rows(8), ckpt_path=tmp_path)
    assert "net.1.base.weight was quantised from other values" in message


class WithLowBitState(With8BitAdam):
    def configure_optimizers(self):
        return torchao.optim.AdamW8bit(self.parameters(), 0.01)


def test_optimizer_state_that_is_a_tensor_subclass_resumes(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        resumed(WithLowBitState, "single", tmp_path)
