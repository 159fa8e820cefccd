"""The peak memory of a step on one long sequence, in one process and under context parallelism. Linux only."""

import os
from pathlib import Path

import torch
import transformers
from memory import FIXED_THRESHOLD, status
from torch.utils.data import DataLoader

import abreast
from abreast.testing import run_ranks

TOKENS, VOCABULARY = 8192, 4096


class Llama(abreast.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 4}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=8, **sizes)
        self.net = transformers.LlamaForCausalLM(config)

    def training_step(self, batch, batch_idx):
        # Resets the peak, so that what is left after the fit is that of the last step.
        Path("/proc/self/clear_refs").write_text("5")
        self.before_step = status("VmRSS")
        loss = self.net(input_ids=batch, labels=batch, use_cache=False).loss
        self.log("loss", loss)
        return loss

    def on_update_end(self):
        self.peak = status("VmHWM") - self.before_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def measure(strategy):
    model, quiet = Llama(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = abreast.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(model, DataLoader(torch.randint(VOCABULARY, (2, TOKENS))))
    return model.peak, trainer.callback_metrics["loss"]


if __name__ == "__main__":
    os.environ.update(FIXED_THRESHOLD)
    for strategy, ranks in ("single", 1), ("context", 2), ("context", 4):
        peak, loss = max(run_ranks(measure, ranks, strategy, timeout=900))
        print(f"{strategy} on {ranks}: a step's peak is {peak / 1e6:.0f} MB, loss {loss:.6f}", flush=True)
