"""How long it takes to get going, each time in a fresh interpreter."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from jobs import VARIABLES, python_of, ratios, shown

AFTER_TORCH = "import time, torch; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
IMPORTS = "import abreast", "from abreast import Trainer", "import lightning"
JOB = """
import time, torch, {package}

class Task({package}.{module}):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            open("stepped", "w").write(repr(time.time()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

trainer = {package}.Trainer(accelerator="cpu", devices=2, max_steps=1)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(64, 4), 4))
"""


def measure(rounds):
    python, seconds = python_of("peers"), {}

    def output(*arguments):
        command = [python, *arguments]
        return subprocess.run(command, cwd=folder, env=os.environ | VARIABLES, capture_output=True, check=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(rounds):
            for statement in IMPORTS:
                seconds.setdefault(statement, []).append(float(output("-c", AFTER_TORCH.format(statement))))
            start = time.time()
            output("-m", "abreast", "--help")
            seconds.setdefault("abreast --help", []).append(time.time() - start)
            for package, module in ("abreast", "Module"), ("lightning", "LightningModule"):
                Path(folder, "job.py").write_text(JOB.format(package=package, module=module))
                start = time.time()
                output("job.py")
                seconds.setdefault(f"first step, {package}", []).append(
                    float(Path(folder, "stepped").read_text()) - start
                )
    print("\nStarting, in seconds; imports are on top of torch's")
    for name, each in seconds.items():
        print(f"  {name:<30}{shown((statistics.median(each), min(each), max(each)))}")
    print(f"  first step to Lightning's     {shown(ratios(*list(seconds.values())[-2:]))}", flush=True)
