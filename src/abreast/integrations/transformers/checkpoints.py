"""The library's `checkpoint-N` folders, with one more file, which holds what an exact resume needs."""

import os
import pickle
import re
from typing import Any

import torch

from abreast.errors import CheckpointError, inform, warn
from abreast.integrations.resume_record import ResumeRecord

FILE = "abreast_state.pt"
# The library writes it last.
_TRAINER_STATE = "trainer_state.json"


def choose(record: ResumeRecord, asked: Any, output_dir: str) -> Any:
    """What to pass on as `resume_from_checkpoint`. With True, a folder that was left half written is passed over."""
    chosen = record.choose(None if isinstance(asked, bool) or asked is None else os.fspath(asked))
    if chosen != "last" and (chosen is not None or not asked):
        return chosen
    names = os.listdir(output_dir) if os.path.isdir(output_dir) else []
    steps = [int(found[1]) for name in names if (found := re.fullmatch(r"checkpoint-(\d+)", name))]
    for step in sorted(steps, reverse=True):
        if os.path.isfile(os.path.join(folder := os.path.join(output_dir, f"checkpoint-{step}"), _TRAINER_STATE)):
            return folder
        warn(f"{folder} was not written to its end, and is passed over.")
    if chosen is None:
        raise ValueError(f"resume_from_checkpoint=True, but there is no whole checkpoint in {output_dir}.")
    inform(f"abreast: no checkpoint has been written under {output_dir}, so this run starts afresh.")
    return None


def read_state(folder: str) -> dict[str, Any] | None:
    """None for a checkpoint of the library's own loop."""
    if not os.path.exists(path := os.path.join(folder, FILE)):
        return None
    try:
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} is damaged. Without that file, the run resumes by its count of steps."
        ) from error
    return state


def write_state(folder: str, state: dict[str, Any]) -> None:
    torch.save(state, os.path.join(folder, FILE))
