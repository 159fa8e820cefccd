"""`make bench-same-run`: one Lightning script on 1 and 2 devices, by itself and with its trainer replaced."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SCRIPT = Path(__file__).resolve().parent.parent / "examples/lightning_digits.py"
REPLACED = "-m", "abreast", "run", "--replace-trainer"
WAYS = {"By itself": (), "Replaced": REPLACED, "Replaced, exact": (*REPLACED, "--trainer.exact", "true")}


def train(way, devices):
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, *way, SCRIPT, "--devices", str(devices)
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        (checkpoint,) = Path(folder).rglob("*.ckpt")
        return torch.load(checkpoint)["state_dict"], re.findall(r"val_loss ([\d.]+)", output)[-1]


for name, way in WAYS.items():
    (one, one_loss), (two, two_loss) = train(way, 1), train(way, 2)
    gap = max(float((one[key] - two[key]).abs().max()) for key in one)
    print(f"{name:<16} val_loss {one_loss} on 1 device, {two_loss} on 2; the weights differ by {gap:.1e}", flush=True)
