"""The one script that every launcher runs. Its argument is JSON: the Trainer's options, and a fault to stage."""

import json
import os
import sys
import time
from pathlib import Path

from support import Linear, plain_fit, rows, trainer

import abreast

EPOCHS = 3


class Task(Linear):
    """Notes each step that rank 0 takes. After `at` steps, once, the last rank runs `fault`."""

    def __init__(self, folder, fault=None, at=7):
        super().__init__()
        self.folder, self.fault, self.at = Path(folder), fault, at

    def on_update_end(self):
        if self.global_rank == 0:
            with (self.folder / "steps").open("a") as file:
                file.write(f"{self.global_step} {self.trainer.world_size}\n")
        is_last = self.global_rank == self.trainer.world_size - 1
        if self.fault and self.global_step == self.at and is_last and not (self.folder / "fault").exists():
            while not any(self.folder.glob(f"runs/*/checkpoints/step-*{self.at - 1}/manifest.json")) or any(
                self.folder.glob("runs/*/checkpoints/*/UNFINISHED")
            ):
                time.sleep(0.02)
            (self.folder / "fault").write_text(str(os.getpid()))
            self.stage(self.fault)

    def stage(self, fault):
        if fault == "kill":
            os.kill(os.getpid(), 9)
        while not (self.trainer.run_state.signals if fault == "await a signal" else (self.folder / "go").exists()):
            time.sleep(0.02)


def gap_of(model):
    """From a plain loop in one process."""
    expected = plain_fit(Linear(), rows(37, batch_size=8), EPOCHS)
    return max(float((model.state_dict()[name] - value).abs().max()) for name, value in expected.items())


def train(folder, fault=None, **options):
    model = Task(folder, fault)
    options = {"global_batch_size": 8, "callbacks": abreast.callbacks.ModelCheckpoint(every_n_train_steps=3), **options}
    job = trainer(max_epochs=EPOCHS, default_root_dir=folder, **options)
    job.fit(model, rows(37), rows(9))
    result = {"ranks": job.world_size, "nodes": job.num_nodes, "gap": gap_of(model)}
    Path(folder, f"result-{job.global_rank}").write_text(json.dumps(result))
    return job, model


def command(folder, **options):
    return [__file__, json.dumps({"folder": str(folder), **options})]


def assert_trained(folder, ranks, nodes=1, reporters=None):
    results = [json.loads(path.read_text()) for path in Path(folder).glob("result-*")]
    assert [(each["ranks"], each["nodes"]) for each in results] == [(ranks, nodes)] * (reporters or ranks)
    assert max(each["gap"] for each in results) < 1e-5
    assert len(list(Path(folder).glob("runs/*"))) == 1


def steps_taken(folder):
    """Each as (step, ranks)."""
    return [tuple(map(int, line.split())) for line in Path(folder, "steps").read_text().splitlines()]


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
