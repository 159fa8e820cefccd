"""Reading from a stack what a rank is doing.

Abreast's own functions are recognised by their `@span` marks, and those of other libraries by their paths.
"""

import os
import sysconfig
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch

from abreast import errors
from abreast._compat.frames import COLLECTIVE_DECORATOR, COLLECTIVE_FRAMES, IMPORT_FRAMES, LONG_TASK_FRAMES
from abreast.utils.spans import Kind, spans_of

_ABREAST = os.path.dirname(errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
# A Module's step is named even if it is in an installed package, and so does not look like the user's code.
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


@dataclass(frozen=True)
class StackSample:
    # Completes "rank 1 has been ..." or, for a rank that waits, "rank 1 waits ...".
    place: str
    # Whether the rank is in one of Abreast's collectives.
    waits: bool
    # Whether the rank is where no healthy run stays for long: in a collective, a step or the loader.
    stuck: bool
    long_task: str | None
    stack: str


class _Frame(NamedTuple):
    path: str
    line: int
    function: str
    spans: dict[Kind, str]

    @property
    def is_abreast(self) -> bool:
        return self.path.startswith(_ABREAST)

    @property
    def is_stdlib(self) -> bool:
        return self.path.startswith(_STDLIB) and "site-packages" not in self.path

    @property
    def is_user_code(self) -> bool:
        return not (self.path.startswith((_ABREAST, _TORCH, _STDLIB, "<frozen")) or "site-packages" in self.path)

    def matches(self, patterns: tuple[str, ...]) -> bool:
        return any(pattern in f"{self.path}:{self.function}" for pattern in patterns)


def sample_stack(frame: FrameType | None) -> StackSample:
    """Say where the thread whose innermost frame is `frame` is, in the words of a hang report."""
    # Walked once, since the thread keeps running.
    walked = [] if frame is None else list(traceback.walk_stack(frame))[::-1]
    stack = "".join(traceback.StackSummary.extract(iter(walked)).format())
    frames = _from_entry(
        [_Frame(f.f_code.co_filename, line, f.f_code.co_name, dict(spans_of(f))) for f, line in walked]
    )
    if not frames:
        return StackSample("in a thread that has ended", False, False, None, stack)
    user_frames = [each for each in frames if each.is_user_code]
    where = f" ({os.path.basename(user_frames[-1].path)}:{user_frames[-1].line})" if user_frames else ""
    if _is_in_collective(frames):
        if (collective := _collective_called_by_user(frames)) is None:
            purposes = (each.spans["purpose"] for each in reversed(frames) if "purpose" in each.spans)
            return StackSample(f"in {next(purposes, 'a collective')}", True, True, None, stack)
        place = f"in {collective}, a collective that {user_frames[0].function}{where} calls and not all ranks do,"
        return StackSample(place, False, True, None, stack)
    long_task = next((task for task, patterns in LONG_TASK_FRAMES.items() if _any_matches(frames, patterns)), None)
    kinds = {kind for each in frames for kind in each.spans}
    if "device" in kinds:
        return StackSample("reading the latest steps' results from its device", False, True, long_task, stack)
    if "loading" in kinds:
        return StackSample(f"loading a batch{where or ' (waiting for a loader worker)'}", False, True, long_task, stack)
    steps = [each for each in frames if each.function in _STEP_METHODS]
    if named := steps or user_frames:
        place = f"in {named[0].function}{where}"
    else:
        place = f"in {frames[-1].function} ({os.path.basename(frames[-1].path)})"
    return StackSample(place, False, "step" in kinds or bool(steps), long_task, stack)


def _from_entry(frames: list[_Frame]) -> list[_Frame]:
    """Drop the frames above the script's call into Abreast, which say nothing about the hang."""
    entries = [index for index, each in enumerate(frames) if "entry" in each.spans]
    starts = entries or [index for index, each in enumerate(frames) if each.is_abreast]
    return frames[starts[0] :] if starts else frames


def _is_in_collective(frames: list[_Frame]) -> bool:
    innermost = next((each for each in reversed(frames) if not each.is_stdlib), frames[-1])
    waits = "collective" in innermost.spans or innermost.matches(COLLECTIVE_FRAMES)
    return waits and not _any_matches(frames, IMPORT_FRAMES)


def _collective_called_by_user(frames: list[_Frame]) -> str | None:
    """The collective's name, if the user's code called it with no frame of Abreast's in between."""
    name = None
    for each in reversed(frames):
        if each.is_abreast:
            break
        if each.is_user_code:
            return name
        if each.function != COLLECTIVE_DECORATOR:
            name = each.function
    return None


def _any_matches(frames: list[_Frame], patterns: tuple[str, ...]) -> bool:
    return any(each.matches(patterns) for each in frames)
