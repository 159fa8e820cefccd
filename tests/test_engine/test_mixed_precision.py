"""Under FSDP, mixed precision gathers in 16 bits, and still gives the results of a plain autocast loop."""

import pytest
import torch
from mixed_precision import (
    BLOCKS,
    COMPILABLE,
    Block,
    Functional,
    Normalised,
    Router,
    Stack,
    by_hand,
    gaps_to_a_plain_loop,
    memory_and_traffic,
)
from support import assert_close, extended, rows, trainer
from torch import nn

from abreast.engine.precision import Precision
from abreast.strategies import FSDPStrategy, MeshStrategy
from abreast.strategies.memory import Footprint
from abreast.testing import run_ranks


@pytest.mark.parametrize(
    ("strategy", "options", "blocks"),
    [
        ("fsdp", {}, (*BLOCKS, Functional)),
        extended("fsdp", {"activation_checkpointing": True}, BLOCKS),
        extended(FSDPStrategy(reshard_after_forward=False), {}, BLOCKS),
        extended("fsdp", {"compile": "aot_eager"}, COMPILABLE),
    ],
)
def test_any_use_of_a_weight_gives_what_autocast_gives(strategy, options, blocks):
    gaps = run_ranks(gaps_to_a_plain_loop, 2, "cpu", blocks, strategy, options, timeout=240)[0]
    assert gaps == dict.fromkeys(gaps, 0.0)


@pytest.mark.parametrize("options", [{}, extended({"compile": "aot_eager"})])
def test_no_copy_of_the_weights_is_kept_for_backward_and_gathers_travel_in_16_bits(options):
    kept, sent = run_ranks(memory_and_traffic, 2, "cpu", "bf16-mixed", options)[0]
    assert kept < 0.1
    assert sent == pytest.approx(2, abs=0.05)


def cut_and_sharded(block):
    plan = {"net.1.*.down": "colwise_rep"}
    job = trainer(
        strategy=MeshStrategy(shard_size=2, tensor_size=2, tensor_plan=plan),
        precision="bf16-mixed",
        global_batch_size=8,
    )
    job.fit(model := Stack(block), rows(20))
    with torch.no_grad():
        return job.full_state_dict(), model.net(torch.ones(1, 6))


@pytest.mark.extended
def test_weights_that_are_also_cut():
    weights, output = run_ranks(cut_and_sharded, 4, Router)[0]
    assert_close(weights, by_hand(Router, "cpu", 20), 2e-3)
    (whole := Stack(Router)).load_state_dict(weights)
    assert_close(output, whole.net(torch.ones(1, 6)))


def used_in_float32_afterwards():
    job = trainer(strategy="fsdp", precision="bf16-mixed")
    job.fit(model := Stack(Normalised), rows(16))
    weights = job.full_state_dict()
    with torch.no_grad():
        output = model.net(torch.ones(1, 6))
    losses = [trainer(strategy="fsdp", precision=name).validate(model, rows(8)) for name in ("32-true", "bf16-mixed")]
    return weights, output, losses


def test_the_model_goes_on_in_another_precision():
    weights, output, losses = run_ranks(used_in_float32_afterwards, 2)[0]
    (whole := Stack(Normalised)).load_state_dict(weights)
    assert_close(output, whole.net(torch.ones(1, 6)), 0)
    assert_close(losses, [trainer(precision=name).validate(whole, rows(8)) for name in ("32-true", "bf16-mixed")], 1e-6)


def test_the_estimate_counts_autocasts_copies():
    with torch.device("meta"):
        net = nn.Sequential(*(Block(1000) for _ in range(10))).requires_grad_(False)

    def transient(precision, checkpointing=False):
        footprint = Footprint(net, "cuda", Precision(precision, torch.device("cpu")), checkpointing=checkpointing)
        return footprint.replicated().transient / 1e6, footprint.fsdp(2).transient / 1e6

    # A block has 8 MB. FSDP holds two gathered ones, and two copies of a gradient.
    assert transient("32-true") == pytest.approx((0, 32), abs=0.1)
    assert transient("bf16-mixed") == pytest.approx((40, 24), abs=0.1)
    assert transient("bf16-mixed", checkpointing=True) == pytest.approx((0, 24), abs=0.1)
