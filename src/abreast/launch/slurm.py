"""What Slurm tells a task through its environment, and asking it to run the job again."""

import itertools
import os
import re
import subprocess

# Above this, a step's number marks the batch script or the shell that `salloc` opens.
_LAST_REAL_STEP = 0xFFFFFFF0


def expand_nodes(compressed: str) -> list[str]:
    """The names in a list such as "gpu[01-03,07],rack[1-2]n1"."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", compressed):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for item in ranges.split(","):
        first, _, last = item.partition("-")
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return numbers


def tasks_per_node(compressed: str) -> list[int]:
    """The counts in a list such as "4(x2),3"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def in_a_step() -> bool:
    """Whether `srun` started this program. A batch script and a shell have a task number too, but no peers."""
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdigit() or int(step) >= _LAST_REAL_STEP or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return False
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    # A step that is started from the shell of `srun --pty` inherits the variable, but not the terminal.
    return is_the_task or "SLURM_PTY_PORT" not in os.environ or not _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def job_name() -> str | None:
    """As `scontrol` takes it. An array's last task has the array's own id, which would mean all of its tasks."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue(job: str) -> str:
    """Returns the sentence that tells what came of it."""
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, timeout=60, check=False)
        problem = (" ".join(done.stderr.split()) or f"exit code {done.returncode}") if done.returncode else None
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem is None:
        return f"Slurm job {job} is requeued, and will resume by itself."
    return f"`scontrol requeue {job}` failed ({problem}). It needs a batch job with `#SBATCH --requeue`."
