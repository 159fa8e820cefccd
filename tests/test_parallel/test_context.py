"""Context parallelism, against one process."""

from functools import partial

import pytest
import torch
from sequence_models import Causal, check_against_a_plain_loop, check_resume_under_other_layouts, texts
from support import assert_close, error_of, extended, trainer
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from abreast.strategies import ContextParallelStrategy, MeshStrategy
from abreast.testing import run_ranks


def families_match(families, strategy, options):
    for family in families:
        check_against_a_plain_loop(Causal(family), strategy, **options)


@pytest.mark.parametrize(
    ("families", "strategy", "ranks", "options"),
    [
        (["llama", "gemma3_text", "gpt2", "mixtral"], "context", 2, {}),
        (["llama"], ContextParallelStrategy(fsdp=True), 2, {}),
        (["llama"], "context", 3, {"activation_checkpointing": True}),
        extended(["llama"], ContextParallelStrategy(size=2, fsdp=True), 4, {"activation_checkpointing": True}),
        extended(["llama"], MeshStrategy(context_size=2, tensor_size=2), 4, {}),
    ],
)
def test_transformers_models_on_padded_and_packed_text(families, strategy, ranks, options):
    run_ranks(families_match, ranks, families, strategy, options)


def own_share_of_the_weights():
    class Peeking(Causal):
        def on_train_epoch_end(self):
            # Alone, so the other rank must serve its gathers.
            if self.global_rank == 0:
                self.predict_step(texts(1)[0], 0)

    run = trainer(strategy=ContextParallelStrategy(fsdp=True), callbacks=[abreast.callbacks.GradientNormMonitor()])
    alone = trainer(strategy="single", callbacks=[abreast.callbacks.GradientNormMonitor()])
    for each, model in (alone, Causal("llama")), (run, Peeking("llama")):
        each.fit(model, DataLoader(texts(4), None))
    assert run.callback_metrics["grad_norm"] == pytest.approx(alone.callback_metrics["grad_norm"], rel=1e-4)
    return sum(p.to_local().numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())


def test_fsdp_shards_over_the_ranks_that_share_a_sequence():
    assert run_ranks(own_share_of_the_weights, 2) == pytest.approx([0.5, 0.5], abs=0.01)


def with_transformers_checkpointing():
    for is_reentrant in False, True:
        model = Causal("llama")
        model.net.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        check_against_a_plain_loop(model, "context", size=1)


def test_transformers_own_activation_checkpointing():
    run_ranks(with_transformers_checkpointing, 2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, hidden, angles):
        parts = self.qkv(self.before(hidden) * angles.cos()).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return functional.dropout(self.out(attended.transpose(1, 2).flatten(2)), 0.2, self.training)

    def before(self, hidden):
        return hidden


class Own(abreast.Module):
    """The residual connection lies outside the blocks, and a hook reads a block's output."""

    sequence_axis = 1

    def __init__(self, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.blocks = nn.Embedding(29, 8), nn.ModuleList(block() for _ in range(2))
        self.blocks[0].register_forward_hook(self.keep)

    def keep(self, block, inputs, output):
        self.penalty = output[:, -1].square().mean()

    def hidden_of(self, hidden):
        for block in self.blocks:
            hidden += block(hidden.clone(), torch.arange(hidden.shape[1])[:, None] / torch.arange(1, 9))
        return hidden

    def training_step(self, batch, batch_idx):
        logits = self.hidden_of(self.tokens(batch["input_ids"])) @ self.tokens.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), batch["input_ids"].roll(1).flatten()) + self.penalty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class OfTorchsLayers(Own):
    def __init__(self, dropout=0.0):
        super().__init__(partial(nn.TransformerEncoderLayer, 8, 2, 16, dropout, batch_first=True))

    def hidden_of(self, hidden):
        length = hidden.shape[1]
        padding = torch.arange(length) >= length - torch.arange(len(hidden))[:, None] % 2
        for block in self.blocks:
            hidden = block(hidden, torch.ones(length, length, dtype=torch.bool).triu(1), padding)
        return hidden


def fitted(model, strategy, **options):
    run = trainer(strategy=strategy, micro_batches_per_step=2, **options)
    run.fit(model, DataLoader(texts(6), None))
    return run.full_state_dict()


def own_models_match():
    for make in (
        Own,
        OfTorchsLayers,
        partial(OfTorchsLayers, 0.2),
        partial(Causal, "gpt2", attn_pdrop=0.1, resid_pdrop=0.1),
    ):
        found, expected = fitted(make(), "context"), fitted(make(), "single")
        assert_close(found, expected if found else {})


def as_many_samples_as_tokens():
    batches = [{"input_ids": torch.arange(144).view(12, 12) % 29}]
    trainer(strategy="context").fit(model := OfTorchsLayers(), DataLoader(batches, None))
    trainer(strategy="single").fit(alone := OfTorchsLayers(), DataLoader(batches, None))
    assert_close(model.state_dict(), alone.state_dict())


def test_a_padding_mask_that_happens_to_be_square():
    run_ranks(as_many_samples_as_tokens, 2)


def test_other_models_and_their_dropout_masks():
    run_ranks(own_models_match, 2)


class MakesItsPositions(Block):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.out.weight)

    def forward(self, hidden, angles):
        return super().forward(hidden, torch.arange(hidden.shape[1])[:, None] / torch.arange(1, 9))


class KeepsALoss(Block):
    def before(self, hidden):
        self.balance = hidden.mean()
        return hidden


class ShiftsOnceTrained(Block):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.zeros(8))

    def before(self, hidden):
        return hidden + self.mix * hidden.roll(1, 1)


class ScalesLatePositions(Block):
    def before(self, hidden):
        return hidden * (1 + torch.arange(hidden.shape[1])[:, None] // 12)


class CheckpointsItself(Block):
    def forward(self, hidden, angles):
        return checkpoint(super().forward, hidden, angles, use_reentrant=False)


class Undeclared(Own):
    sequence_axis = None


def refuse_each():
    for model, words in (
        *((Own(block), "cannot cut blocks.0, which gives another result") for block in DIFFER_IN_PARTS),
        (Own(KeepsALoss), "blocks.0, which keeps a result"),
        (Own(CheckpointsItself), "has an activation checkpoint of its own"),
        (Causal("lfm2"), "net.model.layers.1, which looks across tokens with no call of"),
        (Causal("llama", attn_implementation="eager"), "as eager attention"),
        (Causal("mixtral", output_router_logits=True), "layers.0, which keeps a result"),
        (Undeclared(), "Set sequence_axis = 1"),
    ):
        assert words in (message := error_of(fitted, model, "context")), message


DIFFER_IN_PARTS = MakesItsPositions, ShiftsOnceTrained, ScalesLatePositions


def test_a_model_that_cannot_be_cut_is_refused_by_name():
    run_ranks(refuse_each, 2)
    assert "cannot be combined" in error_of(MeshStrategy, context_size=2, pipeline_stages=2)


def test_checkpoints_resume_under_other_layouts(tmp_path):
    layouts = ["context", "fsdp", "context"]
    run_ranks(check_resume_under_other_layouts, 2, partial(Causal, "llama"), layouts, texts(6), tmp_path)


def bytes_kept_for_backward(strategy):
    class Measured(Causal):
        def training_step(self, batch, batch_idx):
            kept = {}

            def keep(tensor):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                loss = self.loss(batch)
            self.kept = sum(kept.values())
            return loss

    tokens, model = torch.ones(1, 512, dtype=torch.long), Measured("llama", vocab_size=200, num_key_value_heads=4)
    trainer(strategy=strategy).fit(model, DataLoader([{"input_ids": tokens, "labels": tokens}], None))
    return model.kept


@pytest.mark.extended
def test_each_of_four_ranks_keeps_about_a_quarter_of_the_activations():
    assert max(run_ranks(bytes_kept_for_backward, 4, "context")) < 0.35 * bytes_kept_for_backward("single")
