"""The runs under a root folder, and the checkpoints in each."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format.manifest import counts
from abreast.checkpoint.format.schema import is_positive, matches, object_of
from abreast.errors import CheckpointError, ConfigurationError, LocalWarning, warn
from abreast.launch.restarts import is_earlier_attempt

CHECKPOINTS = "checkpoints"
RECORD = "run.json"
_RECORD_RULES = {"job": (None, str), "lives": object_of(str), "update_size": (None, is_positive)}
_RUN = re.compile(r"run-(\d+)")
_STEP = re.compile(r"step-(\d+)")


def job_identity() -> str | None:
    """What a scheduler keeps the same when it starts a job again."""
    if "SLURM_JOB_ID" in os.environ:
        return f"slurm {os.environ['SLURM_JOB_ID']}"
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return None if run_id == "none" else f"torchrun {run_id}"


def runs_under(root: Folder) -> list[Folder]:
    return _numbered(root / "runs", _RUN)


def new_run(root: Folder) -> Folder:
    """Make `root/runs/run-N`. Jobs that start at the same moment get different folders."""
    try:
        number = max((int(run.name[4:]) for run in runs_under(root)), default=0)
        while True:
            number += 1
            (run := root / "runs" / f"run-{number:03}").make()
            with contextlib.suppress(FileExistsError):
                run.write(RECORD, [json.dumps({"job": job_identity()}).encode()], exclusive=True)
                return run
    except OSError as error:
        raise ConfigurationError(
            f"Cannot make a folder for the run in {root / 'runs'}: {reason(error)}. Choose another default_root_dir."
        ) from None


def adopt_run(run: Folder, attempts: Mapping[str, str], update_size: int | None = None) -> None:
    """From now on a restart of this job resumes this run."""
    record = {"job": job_identity(), "lives": attempts, "update_size": update_size or record_of(run).get("update_size")}
    run.replace(RECORD, [json.dumps(record).encode()])


def run_of_an_earlier_attempt(root: Folder, attempts: Mapping[str, str]) -> Folder | None:
    """The oldest that this job has not yet taken up again, so that a script's fits find theirs in order."""
    with contextlib.suppress(OSError):
        return next(
            (run for run in runs_under(root) if is_earlier_attempt(record_of(run).get("lives", {}), attempts)), None
        )
    return None


def step_folder(run: Folder, step: int) -> Folder:
    return run / CHECKPOINTS / f"step-{step:08}"


def step_folders(run: Folder) -> list[Folder]:
    """The run's checkpoint folders, oldest first, whether or not they are finished."""
    return _numbered(run / CHECKPOINTS, _STEP)


def checkpoints_in(run: Folder) -> list[Folder]:
    """The run's finished checkpoints, oldest first. Some may be damaged, which only reading them can tell."""
    try:
        return [folder for folder in step_folders(run) if counts(folder.sizes())]
    except OSError as error:
        raise CheckpointError(f"Cannot look for checkpoints in {run}: {reason(error)}.") from None


def run_of(checkpoint: Folder) -> Folder | None:
    return (
        checkpoint.parent.parent if checkpoint.parent.name == CHECKPOINTS and _STEP.fullmatch(checkpoint.name) else None
    )


def run_meant(root: Folder, word: str) -> Folder | None:
    """The run that ckpt_path="last" or "best" means."""
    runs = runs_under(root)
    job = job_identity()
    if own := [run for run in runs if job is not None and record_of(run).get("job") == job]:
        # A script that fits several times has several, and may be back at any of them.
        runs = [run for run in own if checkpoints_in(run)] or own[-1:]
        if len(runs) == 1:
            return runs[0]
    newest = {run: found[-1] for run in runs if (found := checkpoints_in(run))}
    if len(newest) > 1:
        choices = "".join(f"\n  {run} (up to {checkpoint.name})" for run, checkpoint in newest.items())
        raise CheckpointError(
            f"ckpt_path={word!r} could mean any of {len(newest)} runs. Pass the folder of one as ckpt_path, or give "
            f"each its own default_root_dir:{choices}"
        )
    return next(iter(newest), None)


def record_of(run: Folder) -> dict[str, Any]:
    """The parts of it that are sound."""
    record = run.read_small_json(RECORD)
    known = {key: value for key, value in (record or {}).items() if key in _RECORD_RULES}
    sound = {key: value for key, value in known.items() if matches(value, _RECORD_RULES[key])}
    if record is None or len(sound) < len(known):
        consequence = "A restarted job may not find this run by itself; pass the run's folder as ckpt_path."
        warn(f"{run}/{RECORD} is damaged. {consequence}", LocalWarning)
    return sound


def _numbered(folder: Folder, pattern: re.Pattern[str]) -> list[Folder]:
    matches = filter(None, map(pattern.fullmatch, folder.sizes()))
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
