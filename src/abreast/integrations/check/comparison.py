"""Comparing the script's runs: one process with several, and a resumed run with an unbroken one."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from abreast.errors import ConfigurationError, require_count
from abreast.tools.check.runs import TOLERANCE, gaps_between
from abreast.tools.check.verdicts import Verdict, Verdicts

_RANDOMNESS = "a generator that the run's seed does not reach"
_OF_LAYOUTS = (
    "code that depends on the rank or on the number of devices, an unseeded choice in the script, state that steps "
    f"change, synchronised BatchNorm, or {_RANDOMNESS}."
)
_OF_A_RESUME = f"state that the script does not put in its checkpoints, or {_RANDOMNESS}."
_LINES_SHOWN = 30


class _Failed(Exception):
    """Holds the script's output."""


def check_script(
    flags: Sequence[str], command: Sequence[str], devices: int, strategy: str | None, steps: int
) -> Verdicts:
    """`flags` and `command` are as for `command_for`."""
    require_count("devices", devices, 2)
    require_count("steps", steps, 3)
    layout: dict[str, Any] = {"devices": devices} | ({} if strategy is None else {"strategy": strategy})
    with tempfile.TemporaryDirectory(prefix="abreast-check-") as folder:
        return Verdicts(_verdicts(_Runs(Path(folder), flags, command), layout, steps))


@dataclass
class _Runs:
    folder: Path
    flags: Sequence[str]
    command: Sequence[str]

    def run(self, name: str, updates: int, imposed: dict[str, Any], *, resumes: str | None = None) -> dict[int, Path]:
        """The file of each step."""
        (folder := self.folder / name).mkdir()
        imposed = imposed | {"default_root_dir": str(self.folder / (resumes or name) / "output")}
        imposed |= {"ckpt_path": "last"} if resumes else {}
        trial = json.dumps({"folder": str(folder), "updates": updates, "imposed": imposed})
        command = [sys.executable, "-m", __package__, trial, *self.flags, "--", *self.command]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode not in (0, 128 + signal.SIGTERM):
            raise _Failed(done.stdout.decode(errors="replace").strip())
        return dict(sorted((int(path.stem.removeprefix("step-")), path) for path in folder.glob("step-*.pt")))


def _verdicts(runs: _Runs, layout: dict[str, Any], steps: int) -> Iterator[Verdict]:
    alone = {"devices": 1, "strategy": "single"}
    try:
        unbroken = runs.run("several", steps, layout)
    except _Failed as failure:
        try:
            unbroken = runs.run("one", steps, alone)
        except _Failed as own:
            lines = str(own).splitlines()[-_LINES_SHOWN:]
            raise ConfigurationError("\n".join(["The script fails in one process too:", *lines])) from None
        yield _failure(f"1 process against {layout['devices']}", failure)
        layout = alone
    if not unbroken:
        raise ConfigurationError("The script has ended without training, so there is nothing to check.")
    if layout is not alone:
        facts = torch.load(unbroken[min(unbroken)], mmap=True, weights_only=False)
        comparison = f"1 process against {layout['devices']} under {facts['strategy']}"
        try:
            one = runs.run("one", steps, alone | {"micro_batches_per_step": facts["update_size"]})
            yield _compared(comparison, one, unbroken, 0 if facts["exact"] else TOLERANCE, _OF_LAYOUTS)
        except _Failed as failure:
            yield Verdict(comparison, None, "one process cannot run this global batch", cause=_last_line(failure))
    yield _after_a_resume(runs, layout, unbroken)


def _after_a_resume(runs: _Runs, layout: dict[str, Any], unbroken: dict[int, Path]) -> Verdict:
    if len(unbroken) < 2:
        return Verdict("resumed against unbroken", None, "the job has only one step")
    middle = max(1, (len(unbroken) - 1) // 2)
    comparison = f"resumed at step {list(unbroken)[middle - 1]} against unbroken"
    try:
        runs.run("broken", middle, layout)
        resumed = runs.run("resumed", len(unbroken) - middle, layout, resumes="broken")
    except _Failed as failure:
        return _failure(comparison, failure)
    return _compared(comparison, dict(list(unbroken.items())[middle:]), resumed, 0, _OF_A_RESUME)


def _compared(
    comparison: str, first: dict[int, Path], second: dict[int, Path], tolerance: float, cause: str
) -> Verdict:
    if first.keys() != second.keys():
        return Verdict(comparison, False, f"one takes the steps {list(first)}, and the other {list(second)}")
    largest = 0.0
    for step in first:
        own, other = (torch.load(files[step], mmap=True, weights_only=False) for files in (first, second))
        for name, weight in own["weights"].items():
            if isinstance(weight, torch.Tensor) and weight.numel():
                gaps = gaps_between(weight, other["weights"][name]) * (own["real"].get(name, 1) if tolerance else 1)
                if (gap := float(gaps.max())) > tolerance:
                    detail = f"first after step {step}, in {name}, by {gap:.1e}"
                    return Verdict(comparison, False, detail, step, name, cause)
                largest = max(largest, gap)
    return Verdict(comparison, True, f"the weights are within {largest:.1e}" if largest else "bit for bit")


def _failure(comparison: str, failure: _Failed) -> Verdict:
    return Verdict(comparison, False, "it fails", cause=_last_line(failure))


def _last_line(failure: _Failed) -> str:
    return str(failure).rpartition("\n")[2]
