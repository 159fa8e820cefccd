"""`make gpu-report`: runs the GPU tests and benchmark, and writes the figures for docs/reference/hardware.md."""

import os
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
REPORT = ROOT / "build/gpu-report.md"
# Together under ten minutes.
TEST_SECONDS, BENCHMARK_SECONDS = 380, 180


def run(arguments, seconds):
    """Its output, a sentence on how it ended, and whether it passed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(stop, KeyboardInterrupt):
            raise
        return process.communicate()[0], f"**Stopped unfinished** after {seconds} s.", False
    verdict = "**Failed**" if process.returncode else "Passed"
    return output, f"{verdict} in {time.monotonic() - started:.0f} s.", not process.returncode


def main():
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test-gpu` runs the tests on simulated ones.")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines = [
        f"## {torch.cuda.device_count()} × {torch.cuda.get_device_name()}",
        f"torch {torch.__version__}, CUDA {torch.version.cuda} and NCCL {nccl}, on {date.today()}.",
    ]
    # A test keeps up to four processes busy.
    workers = str(min(8, max(2, len(os.sched_getaffinity(0)) // 3)))
    tests = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-n", workers, "--dist", "worksteal"]
    parts = {
        "Tests": ([*tests, *map(str, sorted(ROOT.glob("tests/test_gpu*.py")))], TEST_SECONDS),
        "Step time": (["benchmarks/speed/run.py", "gpu", "--rounds", "3"], BENCHMARK_SECONDS),
    }
    all_passed = True
    REPORT.parent.mkdir(exist_ok=True)
    for title, (arguments, seconds) in parts.items():
        print(f"{title}: at most {seconds} s.", flush=True)
        output, ending, passed = run(arguments, seconds)
        lines += [f"### {title}", ending, f"```\n{output.strip()}\n```"]
        all_passed &= passed
        REPORT.write_text("\n\n".join(lines) + "\n", encoding="utf-8")
        print(ending)
    print(f"The report is in {REPORT}.")
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
