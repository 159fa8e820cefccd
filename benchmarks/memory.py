"""Peak memory for each rank under DDP and FSDP, beside what `abreast plan` predicts. Linux only."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import abreast

RANKS, WIDTH, DEPTH, VOCABULARY, CONTEXT = 4, 1024, 16, 8192, 64
FIXED_THRESHOLD = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


class Transformer(abreast.Module):
    def __init__(self, width: int = WIDTH):
        super().__init__()
        self.width = width

    def configure_model(self):
        if hasattr(self, "blocks"):
            return
        self.tokens = nn.Embedding(VOCABULARY, self.width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(self.width, 16, 4 * self.width, 0.0, batch_first=True, norm_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Linear(self.width, VOCABULARY, bias=False)
        # A second pass over all weights, as most models have.
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def train_dataloader(self):
        return DataLoader(torch.randint(VOCABULARY, (3 * RANKS, CONTEXT + 1), device="cpu"))

    def training_step(self, batch, batch_idx):
        hidden = self.tokens(batch[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, hidden.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        loss = nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure(strategy, folder, **options):
    """One rank. The baseline is the interpreter with torch and Abreast imported, and nothing built."""
    trainer = abreast.Trainer(
        accelerator="cpu",
        strategy=strategy,
        max_epochs=1,
        seed=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **options,
    )
    baseline = status("VmRSS")
    trainer.fit(Transformer())
    result = {"peak": status("VmHWM") - baseline, "loss": trainer.callback_metrics["loss"]}
    Path(folder, f"{trainer.global_rank}.json").write_text(json.dumps(result))


def planned():
    command = [sys.executable, "-m", "abreast", "plan", "--model=memory.Transformer", f"--devices={RANKS}"]
    table = subprocess.check_output([*command, "--trainer.accelerator=cpu"], cwd=Path(__file__).parent, text=True)
    print(table)
    rows = re.findall(r"^(\w+) .* ([\d.]+) ([kMG]B) +(?:yes|no)$", table, re.MULTILINE)
    return {name: float(size) * UNITS[unit] for name, size, unit in reversed(rows)}


def run(strategy, environment, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", strategy, folder, *flags]
        subprocess.run(command, env=os.environ | environment, check=True)
        return [json.loads(path.read_text()) for path in Path(folder).iterdir()]


def cost_of_exact():
    """With two micro-batches on each of 2 ranks, since four exact replicas would need 20 GB."""
    for strategy, devices in ("single", 1), ("ddp", 2), ("ddp_sharded", 2), ("fsdp", 2):
        layout = f"--devices={devices}", "--accumulate=2"
        peaks = [
            max(each["peak"] for each in run(strategy, FIXED_THRESHOLD, *layout, *flags)) for flags in ([], ["--exact"])
        ]
        print(f"{strategy} on {devices}: peak {peaks[0] / 1e9:.2f} GB, exact {peaks[1] / 1e9:.2f} GB", flush=True)


def main():
    plans, peaks = planned(), {}
    # Sharded strategies fix glibc's mmap threshold. DDP is measured with it too, so that it gains as much.
    runs = [("ddp", {}), ("ddp", FIXED_THRESHOLD), ("ddp_sharded", {}), ("fsdp", {})]
    for strategy, environment in runs:
        results = run(strategy, environment)
        peak = max(result["peak"] for result in results)
        peaks[strategy] = min(peak, peaks.get(strategy, peak))
        print(
            f"{strategy}{' with a fixed mmap threshold' if environment else ''}: peak {peak / 1e9:.2f} GB, "
            f"plan {plans[strategy] / 1e9:.2f} GB ({plans[strategy] / peak - 1:+.0%}), loss {results[0]['loss']:.6f}",
            flush=True,
        )
    print(f"FSDP / the lower DDP: {peaks['fsdp'] / peaks['ddp']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, metavar=("STRATEGY", "FOLDER"))
    parser.add_argument("--exact", action="store_true", help="Measure what exact=True adds.")
    parser.add_argument("--devices", type=int, default=RANKS)
    parser.add_argument("--accumulate", type=int, default=1)
    options = parser.parse_args()
    if options.measure:
        measure(
            *options.measure, exact=options.exact, devices=options.devices, accumulate_grad_batches=options.accumulate
        )
    elif options.exact:
        cost_of_exact()
    else:
        main()
