"""What logging, an epoch's end, a long run and a huge data set cost."""

import gc
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from contenders import RANK, RANKS
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast.distributed.torch_communicator import DistributedCommunicator

NAMES = [f"metric {number}" for number in range(20)]


class Rows(Dataset):
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((4,), index % 7.0)


class Task(abreast.Module):
    def __init__(self, also=lambda task, loss: None):
        super().__init__()
        self.net, self.also = torch.nn.Linear(4, 1), also

    def training_step(self, batch, batch_idx):
        self.also(self, loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(also, loader, ckpt_path=None, **options):
    abreast.Trainer(accelerator="cpu", seed=0, **options).fit(Task(also), loader, ckpt_path=ckpt_path)


def logging_time():
    def log(task, loss):
        start = time.perf_counter()
        for name in NAMES:
            task.log(name, loss)
        times.append((time.perf_counter() - start) / len(NAMES))

    times = []
    fit(log, DataLoader(Rows(2000)), max_epochs=1)
    return {"microseconds to log a tensor": 1e6 * statistics.median(times)}


def logging_messages():
    calls, checked, found = [], DistributedCommunicator._checked, {}
    DistributedCommunicator._checked = lambda *args, **kwargs: calls.append(1) or checked(*args, **kwargs)
    for names in [], NAMES:
        counts = []

        def log(task, loss, names=names, counts=counts):
            task.log_dict(dict.fromkeys(names, loss))
            counts.append(len(calls))

        fit(log, DataLoader(Rows(2000)), max_steps=100)
        found[f"calls of torch.distributed in 40 steps, with {len(names)} metrics"] = counts[95] - counts[55]
    return found


def pause_between_epochs():
    """A batch takes a worker 40 ms, and a step 50 ms. The checkpoint after each epoch is left out."""

    def step(task, loss):
        times.append(time.perf_counter())
        time.sleep(0.05)

    times = []
    loader = DataLoader(Rows(32, 0.01), 4, shuffle=True, num_workers=2, persistent_workers=True)
    fit(step, loader, max_epochs=8, enable_checkpointing=False)
    gaps = [1000 * (after - before - 0.05) for before, after in itertools.pairwise(times)]
    return {"ms between steps": statistics.median(gaps), "ms between epochs": statistics.median(gaps[7::8])}


def long_run():
    def note(task, loss):
        task.log("loss", loss)
        if task.global_step in (5000, 99_999):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            notes.append((pages * 4096 / 1e6, gc.get_stats()[2]["collections"]))

    notes = []
    fit(note, DataLoader(Rows(10_000), shuffle=True), max_steps=100_000)
    return {
        "MB at steps 5,000 and 100,000": [notes[0][0], notes[1][0]],
        "full garbage collections between": notes[1][1] - notes[0][1],
    }


def huge_data():
    class NearTheEnd(abreast.callbacks.Callback):
        """Training up to there would take days, so the place that the checkpoint holds is set."""

        def on_update_end(self, trainer, module):
            trainer.current_session.data.loader.updates_done = len(loader) - 10

    loader, found = DataLoader(Rows(100_000_000), 32, shuffle=True), {}
    for name, options in ("start", {"max_steps": 1, "callbacks": NearTheEnd()}), ("resume", {"max_epochs": 1}):
        start, times = time.perf_counter(), []
        fit(
            lambda *_, times=times: times.append(time.perf_counter()),
            loader,
            "last",
            default_root_dir="huge",
            **options,
        )
        found[f"seconds to {name} on 100 million shuffled rows"] = times[0] - start
    assert len(times) == 10
    return found


parts = [logging_messages] if RANKS > 1 else [logging_time, pause_between_epochs, long_run, huge_data]
parts = [part for part in parts if part.__name__ in sys.argv or not sys.argv[1:]]
result = {name: value for part in parts for name, value in part().items()}
if RANK == 0:
    Path("result.json").write_text(json.dumps(result))
