"""Telling that a launcher has started a job again, so that its fits go on where they were."""

import hashlib
import os
import re
import sys
import uuid
from collections.abc import Mapping

# Set by Abreast's launchers that restart: a name for the launch, and how often it has started its ranks.
LAUNCH, ATTEMPT = "ABREAST_LAUNCH", "ABREAST_LIFE"
_THIS_PROCESS = uuid.uuid4().hex


def attempts() -> dict[str, str]:
    """For each launcher above this process: a name that its restarts keep, and a value that they change."""
    found = {}
    if LAUNCH in os.environ:
        found[f"launch {os.environ[LAUNCH]}"] = os.environ.get(ATTEMPT, "")
    elif agent := re.match(r"(.+)/attempt_\d+/", os.environ.get("TORCHELASTIC_ERROR_FILE", "")):
        # Users repeat a rendezvous's id from one launch to the next, but each agent has a folder of its own.
        found[f"torchrun {_digest(agent[1])}"] = _values_of("TORCHELASTIC_RESTART_COUNT", "GROUP_WORLD_SIZE")
    elif (ray_run := _ray_train_run()) is not None:
        found[f"ray {_digest(ray_run)}"] = _THIS_PROCESS
    if "SLURM_JOB_ID" in os.environ:
        # One batch script may run many programs.
        job = _values_of("SLURM_CLUSTER_NAME", "SLURM_JOB_ID")
        found[f"slurm {job} {_digest(repr(sys.argv))}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    return found


def is_earlier_attempt(then: Mapping[str, str], now: Mapping[str, str]) -> bool:
    return any(then.get(launcher, attempt) != attempt for launcher, attempt in now.items())


def _values_of(*names: str) -> str:
    return "/".join(os.environ.get(name, "") for name in names)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _ray_train_run() -> str | None:
    if "ray.train" not in sys.modules or "RANK" not in os.environ:
        return None
    ray = sys.modules["ray"]
    try:
        experiment = ray.train.get_context().get_experiment_name()
    except RuntimeError:
        return None
    context = ray.get_runtime_context()
    return f"{context.get_session_name()} {context.get_job_id()} {experiment}"
