"""Tiny transformers models on padded or packed text, and their runs beside a plain loop's."""

import copy

import torch
import transformers
from support import assert_close, plain_fit, trainer
from torch.utils.data import DataLoader

import abreast

SIZES = {"vocab_size": 29, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
GROUPED = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
FAMILIES = {
    "llama": GROUPED,
    "gemma3_text": GROUPED | {"num_key_value_heads": 1, "sliding_window": 5, "final_logit_softcapping": 3.0},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "lfm2": GROUPED | {"layer_types": ["full_attention", "conv"]},
    "mixtral": GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2_moe": GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    | {"shared_expert_intermediate_size": 8},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


class Causal(abreast.Module):
    def __init__(self, family, **settings):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
        self.net = transformers.AutoModelForCausalLM.from_config(config)

    def batch_weight(self, batch):
        return 1

    def loss(self, batch):
        return self.net(**batch, use_cache=False).loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        outputs = self.net(**batch, use_cache=False, output_hidden_states=True)
        self.log("val_loss", outputs.loss + outputs.logits.mean() + outputs.hidden_states[1].square().mean())

    def predict_step(self, batch, batch_idx):
        prompt = batch["input_ids"][:1]
        return self.net.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=3, max_new_tokens=3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)


def texts(count):
    """Plain, padded and packed batches in turn, of lengths that ranks cannot share evenly, or at all."""
    generator, batches = torch.Generator().manual_seed(0), []
    for number in range(count):
        length = (13, 16, 9, 3, 21)[number % 5]
        tokens = torch.randint(3, 29, (2, length), generator=generator)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if number % 3 == 1:
            batch["attention_mask"] = (
                torch.arange(length) < torch.tensor([[length], [length - 1]]) - length // 3
            ).long()
            batch["labels"][batch["attention_mask"] == 0] = -100
        elif number % 3 == 2:
            batch["position_ids"] = (torch.arange(length) % (length // 2 + 1)).expand(2, -1)
        batches.append(batch)
    return batches


def plainly_fitted(model, batches, size):
    class Updates:
        configure_optimizers, state_dict = model.configure_optimizers, model.state_dict

        def loss(update):
            return torch.stack([model.loss(batch) for batch in update]).mean()

    return plain_fit(Updates, [batches[start : start + size] for start in range(0, len(batches), size)])


def check_against_a_plain_loop(model, strategy, batches=None, size=3, **options):
    """On each rank. The last update is short, and an update's last round has an idle rank."""
    twin, batches = copy.deepcopy(model), batches or texts(4 * size - 1)
    run, loader = trainer(strategy=strategy, micro_batches_per_step=size, **options), DataLoader(batches, None)
    run.fit(model, loader)
    expected, weights = plainly_fitted(twin, batches, size), run.full_state_dict()
    if run.is_global_zero:
        assert_close(weights, expected, 2e-5)
    if isinstance(model, Causal):
        alone, few = trainer(strategy="single"), DataLoader(batches[:3], None)
        assert_close(run.validate(model, few), alone.validate(twin, few), 1e-4)
        assert_close(run.predict(model, few), alone.predict(twin, few), 0)


def check_resume_under_other_layouts(make, strategies, batches, root):
    """On each rank: a step under each strategy in turn, through checkpoints."""
    for step, strategy in enumerate(strategies, start=1):
        run = trainer(strategy=strategy, max_steps=step, micro_batches_per_step=2, default_root_dir=root)
        run.fit(make(), DataLoader(batches, None), ckpt_path="last")
    if weights := run.full_state_dict():
        assert_close(weights, plainly_fitted(make(), batches[: 2 * len(strategies)], 2), 2e-5)
