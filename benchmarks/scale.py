"""Counts rank 0's messages and bytes in a step and in a checkpoint, on torch's fake process group."""

import itertools
import statistics
import tempfile
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import abreast
from abreast.distributed.store import job_store
from abreast.distributed.torch_communicator import DistributedCommunicator
from abreast.testing import run_ranks

WIDTH, COUNTED_STEP, STEPS = 1024, 3, 14


class Counter(TorchDispatchMode):
    """A message's bytes are those of its larger side, what goes in or what comes out."""

    def __init__(self):
        super().__init__()
        self.messages = self.bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "c10d" in function.namespace and "wait" not in function.name():
            self.messages += 1
            sides = ([leaf for leaf in tree_leaves(side) if isinstance(leaf, torch.Tensor)] for side in arguments)
            self.bytes += max(sum(tensor.nbytes for tensor in side) for side in sides)
        return function(*arguments, **options or {})


class WithImaginedPeers(DistributedCommunicator):
    """The fake group has no other ranks, so this gives rank 0 the offers and the receipts that they would."""

    def gather_object(self, value):
        values = super().gather_object(value)
        if not isinstance(value, tuple):
            return values
        return [
            ({key: shifted(offer, rank) for key, offer in own.items()}, notes)
            for rank, (own, notes) in enumerate(values)
        ]

    def scatter_object(self, values):
        for rank, (key, *_) in enumerate(values[1:], start=1):
            job_store().set(f"save/{key}/{rank}", '{"errors": [], "files": {}, "finite": true}')
        return super().scatter_object(values)


def shifted(offer, rank):
    *description, shards = offer
    if [sizes for _, sizes in shards] == [description[1]]:
        return offer
    return *description, [((rank * sizes[0], *offsets[1:]), sizes) for offsets, sizes in shards]


@dataclass
class Counts:
    step: tuple[int, int] = (0, 0)
    step_seconds: float = 0.0
    checkpoint: tuple[int, int] = (0, 0)
    store_keys: int = 0
    checkpoint_seconds: float = 0.0


class Task(abreast.Module):
    def __init__(self, store):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)))
        self.store, self.counts, self.counter, self.times = store, Counts(), Counter(), []

    def training_step(self, batch, batch_idx):
        loss = self.blocks(batch[:, None].float().sin().expand(-1, WIDTH)).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_update_end(self):
        self.times.append(time.perf_counter())
        if self.global_step == COUNTED_STEP - 1:
            self.counter.__enter__()
        elif self.global_step == COUNTED_STEP:
            self.counter.__exit__(None, None, None)
            self.counts.step = self.counter.messages, self.counter.bytes

    def on_train_end(self):
        times = self.times[COUNTED_STEP:]
        self.counts.step_seconds = statistics.median(b - a for a, b in itertools.pairwise(times))
        with tempfile.TemporaryDirectory() as folder:
            keys = self.store.num_keys()
            with Counter() as counter:
                self.trainer.save_checkpoint(f"{folder}/counted")
            self.counts.checkpoint, self.counts.store_keys = (
                (counter.messages, counter.bytes),
                self.store.num_keys() - keys,
            )
            started = time.perf_counter()
            self.trainer.save_checkpoint(f"{folder}/timed")
            self.counts.checkpoint_seconds = time.perf_counter() - started


def count(strategy, ranks):
    """In a fresh process."""
    dist.Backend.default_device_backend_map["cpu"] = "fake"
    dist.init_process_group("fake", store=(store := dist.HashStore()), rank=0, world_size=ranks)
    abreast.strategies.base.DistributedCommunicator = WithImaginedPeers
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = abreast.Trainer(accelerator="cpu", strategy=strategy, max_steps=STEPS, seed=0, **quiet)
    trainer.fit(task := Task(store), DataLoader(range(10**6), batch_size=32, shuffle=True))
    return task.counts


if __name__ == "__main__":
    print("| Strategy | Ranks | Step: messages | MB | ms | Checkpoint: messages | MB | Store keys | Seconds |")
    for strategy in "ddp", "ddp_sharded", "fsdp":
        for ranks in 8, 64, 1024:
            (found,) = run_ranks(count, 1, strategy, ranks, timeout=600)
            step = f"{found.step[0]} | {found.step[1] / 1e6:.1f} | {found.step_seconds * 1e3:.0f}"
            save = f"{found.checkpoint[0]} | {found.checkpoint[1] / 1e6:.2f} | {found.store_keys:,}"
            print(f"| `{strategy}` | {ranks:,} | {step} | {save} | {found.checkpoint_seconds:.2f} |")
