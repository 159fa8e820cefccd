"""Expert parallelism, against one process."""

import copy
from functools import partial

import peft
import pytest
import torch
from sequence_models import Causal, check_against_a_plain_loop, check_resume_under_other_layouts, plainly_fitted, texts
from support import Linear, assert_close, error_of, extended, rows, trainer
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.engine.precision import Precision
from abreast.strategies import AutoStrategy, ExpertParallelStrategy, FSDPStrategy
from abreast.strategies.memory import STATE_SHARE, Footprint
from abreast.testing import run_ranks

LISTED = "blocks.*.experts"


def families_match(families, strategy, options):
    for family in families:
        model = Causal(family, output_router_logits=True)
        check_against_a_plain_loop(model, strategy, **options)
        stacks = [p for name, p in model.named_parameters() if name.endswith("experts.down_proj")]
        assert stacks and all(len(stack.to_local()) < len(stack) for stack in stacks)


@pytest.mark.parametrize(
    ("families", "strategy", "ranks", "options"),
    [
        (["mixtral", "qwen2_moe", "gpt_oss"], "expert", 2, {}),
        (["mixtral"], ExpertParallelStrategy(fsdp=True), 2, {"activation_checkpointing": True}),
        extended(["mixtral"], ExpertParallelStrategy(size=2, fsdp=True), 4, {}),
        extended(["mixtral"], "expert", 4, {}),
    ],
)
def test_transformers_mixtures(families, strategy, ranks, options):
    run_ranks(families_match, ranks, families, strategy, options)


class Mixture(nn.Module):
    """The last expert gets no token, and some micro-batches have none for the one before it."""

    def __init__(self, expert):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(expert() for _ in range(4))

    def forward(self, hidden):
        weights, chosen = (self.gate(hidden) + torch.tensor([0, 0, -0.7, -99])).softmax(-1).max(-1)
        output = hidden.clone()
        for number in chosen.unique().tolist():
            own = chosen == number
            output[own] += self.experts[number](hidden[own]) * weights[own, None]
        return output


def dense(dropout=0.0):
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh())


class Own(abreast.Module):
    def __init__(self, expert=dense):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.blocks = nn.Embedding(29, 8), nn.Sequential(Mixture(expert), Mixture(expert))

    def batch_weight(self, batch):
        return 1

    def loss(self, batch):
        return (self.blocks(self.tokens(batch["input_ids"])) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        # Weight decay moves an expert that is given a zero gradient in place of none.
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5, weight_decay=0.1)


def fitted(model, strategy, **options):
    run = trainer(strategy=strategy, micro_batches_per_step=3, **options)
    run.fit(model, DataLoader(texts(6), None))
    return run.full_state_dict()


def own_lists_match(fsdp):
    check_against_a_plain_loop(model := Own(), ExpertParallelStrategy(LISTED, fsdp=fsdp))
    for options, tolerance in ({"gradient_clip_val": 0.1}, 1e-5), ({"precision": "bf16-mixed"}, 2e-3):
        found, expected = (
            fitted(Own(partial(dense, 0.3)), strategy, **options)
            for strategy in (ExpertParallelStrategy(LISTED, fsdp=fsdp), "single")
        )
        assert_close(found, expected if found else {}, tolerance)
    return [expert[0].weight.is_meta for expert in model.blocks[0].experts]


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_declared_list_with_idle_experts_and_dropout(fsdp):
    assert run_ranks(own_lists_match, 2, fsdp) == [[False, False, True, True], [True, True, False, False]]


def resumes(root):
    check_resume_under_other_layouts(partial(Causal, "mixtral"), ["expert", "fsdp", "expert"], texts(6), root / "a")
    listed = ExpertParallelStrategy(LISTED), "ddp", ExpertParallelStrategy(LISTED, fsdp=True)
    check_resume_under_other_layouts(Own, listed, texts(6), root / "b")


def test_checkpoints_resume_under_other_layouts(tmp_path):
    run_ranks(resumes, 2, tmp_path)


def chosen_by_auto():
    model = Causal("mixtral", intermediate_size=512)
    room = Footprint(model, "cpu", Precision("32-true", torch.device("cpu")), checkpointing=False).experts(2).total
    fitted(model, strategy := AutoStrategy(memory_gb=1.01 * room / STATE_SHARE / 1e9))
    return strategy.name, type(model.net.lm_head.weight).__name__


def test_auto_spreads_experts_that_fsdp_could_not_gather():
    assert run_ranks(chosen_by_auto, 2)[0] == ("expert", "DTensor")


def refusals():
    adapted = Causal("mixtral")
    adapted.net = peft.get_peft_model(adapted.net, peft.LoraConfig(target_modules="all-linear"))
    return [
        error_of(fitted, adapted, "expert"),
        error_of(trainer(strategy="expert").fit, Linear(), rows(8)),
        error_of(fitted, Own(), ExpertParallelStrategy("blocks.*.expert")),
        error_of(fitted, Own(partial(nn.BatchNorm1d, 8)), ExpertParallelStrategy(LISTED)),
    ]


def test_a_model_with_no_experts_to_spread_is_refused_by_name():
    lora, none, misspelt, buffers = run_ranks(refusals, 2)[0]
    assert "has LoRA adapters on its experts' weights" in lora
    assert "Linear holds no mixture of experts" in none
    assert "matches no layer. Did you mean" in misspelt
    assert "blocks.0.experts.0 has buffers" in buffers


def weights_of_copies(model):
    """No constructor has run in this process, and FSDP gives the inner model another class."""
    found = []
    for strategy in "ddp", FSDPStrategy(wrap_policy=type(model.net.model)):
        run = trainer(strategy=strategy, micro_batches_per_step=2)
        run.fit(copy.deepcopy(model), DataLoader(texts(4), None))
        found.append(run.full_state_dict())
    return found


def test_an_unpickled_mixture_keeps_its_balancing_loss():
    model = Causal("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    for weights in run_ranks(weights_of_copies, 2, model)[0]:
        assert_close(weights, plainly_fitted(copy.deepcopy(model), texts(4), 2), 2e-5)
