"""A causal model's loss skips the padding and holds few logits, and is still the model's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close
from tuning import CONFIGS, make_model

from abreast.recipes import CausalLM, chunked_head
from abreast.recipes.batching import IGNORED, pad, share_out

SMALL = CONFIGS["llama"] | {"num_key_value_heads": 2, "initializer_range": 0.3}
# Each model's settings, and whether it can run without padding.
MODELS = {
    "gpt2": ({}, True),
    "gemma2": (SMALL | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 3}, True),
    "cohere": (SMALL | {"logit_scale": 0.3}, True),
    "granite": (SMALL | {"logits_scaling": 4.0}, True),
    "lfm2": (SMALL | {"num_hidden_layers": 3, "layer_types": ["full_attention", "full_attention", "conv"]}, False),
    "bloom": ({"hidden_size": 16, "n_layer": 2, "n_head": 2}, False),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_the_gradients_are_those_of_the_padded_batch(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(chunked_head, "LOGITS_IN_A_CHUNK", 1)
    task, rows = CausalLM(make_model(tmp_path, kind, **MODELS[kind][0])), []
    task.configure_model()
    for length in 14, 3, 5, 2, 9:
        tokens = torch.randint(2, 300, (length,)).tolist()
        rows.append({"input_ids": tokens, "labels": [IGNORED] * (length // 3) + tokens[length // 3 :]})
    batch, net, seen = pad(rows, 0), task.net, []
    expected = net(**batch, use_cache=False).loss
    for layer in net.get_input_embeddings(), net.get_output_embeddings():
        layer.register_forward_hook(lambda _, inputs, output: seen.append(output.shape[:2].numel()))
    found = task.loss(batch, 0.0)
    assert (seen[0] < 0.7 * batch["input_ids"].numel(), max(seen[1:])) == (MODELS[kind][1], 8)
    assert_close(found, expected, 1e-5)
    assert_close(*(list(torch.autograd.grad(loss, list(net.parameters()))) for loss in (found, expected)), 1e-5)


def test_a_model_that_has_gained_layers_since_the_probe_runs_the_batch_as_it_is(tmp_path, monkeypatch):
    class Mixing(CausalLM):
        def configure_model(self):
            super().configure_model()
            self.net.lm_head = torch.nn.Sequential(self.net.lm_head, torch.nn.Conv1d(20, 20, 1))

    monkeypatch.setattr(chunked_head, "LOGITS_IN_A_CHUNK", 1)
    task = Mixing(make_model(tmp_path, "llama"))
    task.configure_model()
    batch = pad([{"input_ids": [5] * count, "labels": [5] * count} for count in (20, 2, 2)], 0)
    assert_close(task.loss(batch, 0.0), task.net(**batch).loss)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(0, 100))
def test_packs_hold_each_row_once_within_their_capacity(lengths, spare):
    packs = share_out(lengths, max(lengths) + spare)
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert max(sum(lengths[row] for row in pack) for pack in packs) <= max(lengths) + spare
