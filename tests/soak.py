"""Runs that meet one seeded fault after another, and must end with the weights of a run that met none."""

import argparse
import logging
import os
import random
import signal
import tempfile
import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from resuming import Rich, noisy
from support import rows, trainer

from abreast.callbacks import Callback, ModelCheckpoint
from abreast.testing import preload, run_ranks

EPOCHS, STEPS = 10, 40
LAYOUTS = [("single", 1), ("ddp", 2), ("ddp", 3), ("ddp_sharded", 2), ("fsdp", 2), ("fsdp", 3)]
KILL, KILL_SAVING, KILL_RESUMING, TERMINATE = "SIGKILL", "SIGKILL in a save", "SIGKILL in a resume", "SIGTERM"


@dataclass
class Fault(Callback):
    kind: str | None = None
    rank: int = 0
    # It comes this long after this many steps of the job's life or, in a save, at this many syncs of the disk.
    count: int = 0
    delay: float = 0.0
    witness: Path | None = None

    def arm(self):
        if (dist.get_rank() if dist.is_initialized() else 0) != self.rank:
            self.kind = None
        if self.kind == KILL_RESUMING:
            self.strike_later()

    def on_train_start(self, trainer, module):
        fsync = os.fsync

        def counted(handle):
            self.count -= 1
            if self.count == 0:
                self.strike()
            fsync(handle)

        if self.kind == KILL_SAVING:
            os.fsync = counted

    def on_update_end(self, trainer, module):
        if self.kind in (KILL, TERMINATE):
            self.count -= 1
            if self.count == 0:
                self.strike_later()

    def on_train_end(self, trainer, module):
        self.kind, self.count = None, -1

    def strike_later(self):
        threading.Timer(self.delay, self.strike).start()

    def strike(self):
        if self.kind is not None:
            self.witness.touch()
            os.kill(os.getpid(), signal.SIGTERM if self.kind == TERMINATE else signal.SIGKILL)


def live(root, strategy, fault):
    """The weights, or None after SIGTERM."""
    logging.getLogger("abreast").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    fault.arm()
    callbacks = [fault, ModelCheckpoint(every_n_train_steps=2, save_top_k=4)]
    job = trainer(
        strategy=strategy, default_root_dir=root, max_epochs=EPOCHS, global_batch_size=12, callbacks=callbacks
    )
    try:
        job.fit(Rich(), noisy(), rows(9), ckpt_path="last")
    except SystemExit as leaving:
        assert leaving.code == 143
        return None
    assert job.global_step == STEPS
    return job.full_state_dict()


def damage(root, spoilt, draw):
    """Spoil a file of the newest checkpoint, if two more are sound."""
    finished = [
        path.parent for path in sorted(root.glob("**/manifest.json")) if not (path.parent / "UNFINISHED").exists()
    ]
    sound = [folder for folder in finished if folder not in spoilt]
    if len(sound) < 3:
        return False
    spoilt.add(sound[-1])
    path = draw.choice(sorted(sound[-1].glob("[ms]*")))
    content = bytearray(path.read_bytes())
    place, how = draw.randrange(len(content) - 1), draw.choice(["flip", "truncate", "remove"])
    content[place] ^= 1 << draw.randrange(8)
    path.unlink()
    if how != "remove":
        path.write_bytes(content if how == "flip" else content[:place])
    return True


def troubled_run(root, draw, layout, moves, faults):
    witness, spoilt = root / "struck", set()
    while True:
        strategy, ranks = layout
        kind = draw.choice([KILL, KILL, KILL_SAVING, KILL_SAVING, KILL_RESUMING, TERMINATE, TERMINATE])
        delay = draw.uniform(0, 0.2 if kind == KILL_RESUMING else 0.03)
        fault = Fault(kind, draw.randrange(ranks), draw.randint(1, 24 if kind == KILL_SAVING else 7), delay, witness)
        try:
            weights = run_ranks(live, ranks, root, strategy, fault)[0]
        except AssertionError as error:
            is_the_kill = "-9" in str(error).partition(";")[0] or "RankLostError" in str(error)
            if not (witness.exists() and kind != TERMINATE and is_the_kill):
                raise
            weights = None
        if weights is not None:
            return weights
        witness.unlink()
        faults[kind] += 1
        if draw.random() < 0.3 and damage(root, spoilt, draw):
            faults["a damaged file"] += 1
        if moves and draw.random() < 0.5:
            layout = draw.choice([other for other in LAYOUTS if other[1] != ranks])
            faults["a changed rank count"] += 1


def soak(wanted, seed):
    """Every other run keeps its layout, and must match bit for bit. Returns the faults met, by kind."""
    draw, faults, truths, number = random.Random(seed), Counter(), {}, 0
    while faults.total() < wanted:
        layout, moves = draw.choice(LAYOUTS), number % 2 == 0
        reference = LAYOUTS[0] if moves else layout
        with tempfile.TemporaryDirectory() as name:
            if reference not in truths:
                truths[reference] = run_ranks(live, reference[1], Path(name, "whole"), reference[0], Fault())[0]
            (root := Path(name, "troubled")).mkdir()
            weights = troubled_run(root, draw, layout, moves, faults)
        gap = max((weights[key] - value).abs().max().item() for key, value in truths[reference].items())
        number += 1
        where = "changing layouts" if moves else f"{layout[0]} on {layout[1]}"
        print(f"run {number}, {where}: largest difference {gap:.1e}; {faults.total()} faults so far", flush=True)
        assert gap <= (1e-5 if moves else 0)
    print(f"{faults.total()} faults in {number} runs, which all ended with the uninterrupted run's weights:")
    print("\n".join(f"{count:5}  {kind}" for kind, count in faults.most_common()))
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    preload("resuming")
    soak(options.faults, options.seed)
