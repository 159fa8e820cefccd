"""How long a save stalls training, beside a synced `torch.save` of the same 1 GB of state."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import abreast

WIDTH, DEPTH, ROUNDS, STEPS_BETWEEN = 2048, 20, 7, 20


class Task(abreast.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
        # When each update began, and when it ended. Between one's end and the next one's start lies only the save.
        self.starts, self.ends = [], []

    def training_step(self, batch, batch_idx):
        self.starts.append(time.perf_counter())
        return self.net(batch).square().mean()

    def on_update_end(self):
        self.ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


def synced_torch_save(state, path):
    start = time.perf_counter()
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=".") as name:
        policy = abreast.callbacks.ModelCheckpoint(every_n_train_steps=STEPS_BETWEEN, save_top_k=1)
        options = {"logger": False, "enable_progress_bar": False, "default_root_dir": name, "callbacks": policy}
        trainer, task = abreast.Trainer(accelerator="cpu", max_epochs=1, **options), Task()
        trainer.fit(task, [torch.randn(8, WIDTH)] * (STEPS_BETWEEN * (ROUNDS + 1)))
        size = sum(path.stat().st_size for path in Path(policy.last_model_path).iterdir())
        state = {"model": task.state_dict(), "optimizer": trainer.optimizers[0].state_dict()}
        plain = [synced_torch_save(state, Path(name, "plain.pt")) for _ in range(ROUNDS)]
    saves = range(STEPS_BETWEEN, len(task.starts), STEPS_BETWEEN)
    stalls = [task.starts[step] - task.ends[step - 1] for step in saves]
    steps = [end - start for start, end in zip(task.starts, task.ends, strict=True)]
    # By then the previous write has ended.
    quiet = statistics.median(steps[step - 1] for step in saves)
    slowed = [sum(steps[step : step + STEPS_BETWEEN]) - quiet * STEPS_BETWEEN for step in saves]
    reference = statistics.median(plain)
    print(f"state: {size / 1e9:.2f} GB; a step with no write beside it: {quiet:.2f} s")
    print(f"synced torch.save: median {reference:.2f} s ({min(plain):.2f} to {max(plain):.2f})")
    for label, values in ("the first save's stall", stalls[:1]), ("later stalls", stalls[1:]), ("slower steps", slowed):
        median = statistics.median(values)
        print(
            f"{label}: median {median:.3f} s ({min(values):.3f} to {max(values):.3f}), {median / reference:.2f} of that"
        )


if __name__ == "__main__":
    main()
