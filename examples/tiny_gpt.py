"""A small GPT learns the English of Python's own documentation, one character at a time, on two processes."""

import argparse
import re
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import abreast

CONTEXT = 48


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        query, key, value = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.dropout(self.mlp(hidden))


class GPT(abreast.Module):
    def __init__(self, vocabulary, width=96, depth=3, heads=4, dropout=0.05):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in self.tokens, self.positions:
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(hidden)))

    def loss(self, batch):
        return functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def continue_text(self, tokens, length):
        self.eval()
        for _ in range(length):
            chances = (self(tokens[None, -CONTEXT:])[0, -1] / 0.6).softmax(-1)
            tokens = torch.cat([tokens, chances.multinomial(1)])
        return tokens


def read_text():
    """The prose of `help()`'s topics: each paragraph once, with no code or tables."""
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    prose = [" ".join(part.split()) for part in paragraphs if re.match(r"[A-Z][a-z]* ", part) and "---" not in part]
    return " ".join(prose).encode("ascii", "ignore").decode()


class Text:
    def __init__(self):
        characters = read_text()
        self.alphabet = sorted(set(characters))
        tokens, held_out = self.encode(characters), len(characters) // 20
        self.train = DataLoader(tokens[:-held_out].unfold(0, CONTEXT + 1, 7), batch_size=12, shuffle=True)
        self.val = DataLoader(tokens[-held_out:].unfold(0, CONTEXT + 1, CONTEXT), batch_size=32)

    def encode(self, characters):
        return torch.tensor([self.alphabet.index(character) for character in characters])


class StopAt(abreast.callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_update_end(self, trainer, module):
        trainer.should_stop = trainer.global_step >= self.step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900)
    steps = parser.parse_args().steps

    text = Text()

    def fit(*callbacks, ckpt_path=None, **settings):
        torch.manual_seed(0)
        model = GPT(len(text.alphabet))
        common = {"accelerator": "cpu", "global_batch_size": 24, "gradient_clip_val": 1.0, "seed": 0}
        trainer = abreast.Trainer(callbacks=callbacks, **common, **settings)
        trainer.fit(model, text.train, text.val, ckpt_path=ckpt_path)
        return model, trainer

    model, trainer = fit(devices=2, max_steps=steps, val_check_interval=300)

    # An exact run moves from strategy to strategy through its checkpoints.
    folder = f"{trainer.log_dir}/exact"
    exact = {"exact": True, "max_steps": 30, "logger": False, "enable_progress_bar": False}
    for strategy, last_step in ("ddp", 10), ("fsdp", 20), ("ddp_sharded", 30):
        _, moved = fit(
            StopAt(last_step), ckpt_path="last", strategy=strategy, devices=2, default_root_dir=folder, **exact
        )
    if trainer.is_global_zero:
        _, alone = fit(devices=1, enable_checkpointing=False, **exact)
        sample = model.continue_text(text.encode("The function "), 240)
        print("\nSample:", "".join(text.alphabet[token] for token in sample))
        print("\nWith exact=True, after 30 steps with dropout, shuffling and clipping:")
        print(f"  1 process:                             {alone.digest}")
        print(f"  2 processes, ddp > fsdp > ddp_sharded: {moved.digest}")


if __name__ == "__main__":
    main()
