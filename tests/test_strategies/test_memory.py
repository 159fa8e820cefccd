"""`abreast plan`, the automatic choice of a strategy, and running out of memory."""

import contextlib
import io
import re
import sys

import pytest
import torch
import transformers
from support import Linear, assert_close, plain_fit, rows, trainer
from torch import nn

import abreast
from abreast.cli import main
from abreast.strategies import AutoStrategy
from abreast.testing import run_ranks


class Huge(abreast.Module):
    """100 layers of a billion weights each: far more than this machine could allocate."""

    def __init__(self, optimizer: str = "AdamW", frozen: int = 0):
        super().__init__()
        self.optimizer, self.frozen = optimizer, frozen

    def configure_model(self):
        self.layers = nn.Sequential(
            *(nn.Linear(*[(25_000, 40_000), (40_000, 25_000)][i % 2], bias=False) for i in range(100))
        )
        self.layers[: self.frozen].requires_grad_(False)

    def train_dataloader(self):
        return [torch.zeros(10, 25_000)]

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.layers(batch).mean())
        return loss

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return getattr(torch.optim, self.optimizer)(self.parameters())


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        main(
            [
                "plan",
                "--model=test_strategies.test_memory.Huge",
                "--trainer.accelerator=cuda",
                "--memory_gb=80",
                *arguments,
            ]
        )
        output = capsys.readouterr().out
        return {cells[0]: cells[1:] for line in output.splitlines() if len(cells := re.split(r"  +", line)) > 2}, output

    return run


def test_a_plan_for_a_thousand_devices_that_are_not_here(plan):
    table, output = plan("--devices=1000")
    assert "100,000,000,000 parameters, 32-true, AdamW" in output
    assert table["ddp"][:3] == ["400 GB", "400 GB", "800 GB"]
    assert table["ddp_sharded"][:3] == ["400 GB", "400 GB", "8.00 GB"]
    assert table["fsdp"] == ["400 MB", "400 MB", "800 MB", "16.0 GB", "130 MB", "17.7 GB", "yes"]
    assert table["hsdp (shard_size=8)"][0] == "50.0 GB"
    assert table["pipeline (stages=8)"][0] == "52.0 GB"
    # The first rank keeps 8 of 8 stages' activations, or 23 of 16.
    schedules = "pipeline (stages=8)", "pipeline (stages=8, zero_bubble)", "pipeline (stages=8, interleaved)"
    assert [table[name][4] for name in schedules] == ["130 MB", "130 MB", "187 MB"]
    assert table["ddp"][-1] == "no"
    assert "would pick fsdp" in output


def test_the_plan_follows_the_optimizer_the_precision_and_frozen_layers(plan):
    table, _ = plan("--model.optimizer=SGD", "--model.frozen=90", "--trainer.precision=bf16-true", "--devices=1")
    assert table["single"][:3] == ["200 GB", "20.0 GB", "0 kB"]


class Wide(Linear):
    """4.2 MB of weights, so 17 MB of training state."""

    def build(self):
        return nn.Sequential(nn.Linear(6, 256), *(nn.Linear(256, 256) for _ in range(16)), nn.Linear(256, 2))

    def forward(self, *_):
        raise AssertionError("Choosing a strategy must not run the model")


def choices():
    expected, said = plain_fit(Wide(), rows(16, batch_size=8)), []
    for memory_gb in None, 0.02, 0.015:
        run = trainer(strategy=AutoStrategy(memory_gb=memory_gb))
        with contextlib.redirect_stderr(io.StringIO()) as output:
            run.fit(Wide(), rows(16))
        if weights := run.full_state_dict():
            assert_close(weights, expected)
        said.append((run.strategy.name, output.getvalue()))
    return said


def test_auto_picks_the_simplest_strategy_that_fits_and_says_why():
    names, lines = zip(*run_ranks(choices, 2)[0], strict=True)
    assert names == ("ddp", "ddp_sharded", "fsdp")
    assert re.search(
        r"fsdp on 2 CPU processes \(auto: needs .* of 11.2 MB; ddp would need 17.* MB; ddp_sharded", lines[2]
    )


def too_greedy(strategy):
    class Greedy(Wide):
        def loss(self, batch):
            if self.global_rank == 1:
                torch.empty(1 << 60, dtype=torch.uint8)
            return super().loss(batch)

    with pytest.raises(abreast.TrainingError) as caught:
        trainer(strategy=strategy).fit(Greedy(), rows(16))
    return str(caught.value), isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.parametrize(("strategy", "advice"), [("ddp", "strategy='fsdp'"), ("fsdp", "cpu_offload=True")])
def test_running_out_of_memory_names_what_to_change_and_hangs_no_rank(strategy, advice):
    (waiting, _), (message, is_torchs) = run_ranks(too_greedy, 2, strategy)
    assert is_torchs
    assert all(words in message for words in ("Rank 1 ran out of memory", "smaller batch_size", advice))
    assert "rank 1 left the call" in waiting


class Pretrained(abreast.Module):
    def configure_model(self):
        self.net = transformers.AutoModelForCausalLM.from_pretrained("only-a-config", dtype=torch.float32)


def test_a_pretrained_model_is_planned_from_its_config(plan):
    transformers.LlamaConfig().save_pretrained("only-a-config")
    assert "6,738,415,616 parameters" in str(plan("--model=test_strategies.test_memory.Pretrained", "--devices=8"))


def test_the_plan_has_rows_for_a_sequence_and_for_experts_where_the_model_has_them(plan):
    assert not [name for name in plan("--devices=8")[0] if name.startswith(("context", "expert"))]
    transformers.MixtralConfig().save_pretrained("only-a-config")
    table, output = plan("--model=test_strategies.test_memory.Pretrained", "--devices=8")
    # An eighth of 46.7 billion weights of 4 bytes.
    assert [table[name][0] for name in ("context (size=8, fsdp)", "expert (size=8, fsdp)")] == ["23.4 GB"] * 2
    # FSDP would gather each block's experts, so it needs more for a step.
    assert "would pick expert" in output
