"""Reading from a stack what a rank is doing."""

import os
import sysconfig
import traceback
from dataclasses import dataclass
from types import FrameType

import torch

import abreast

_OURS = os.path.dirname(abreast.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_ENTRANCES = (f"{_OURS}trainer/trainer.py", f"{_OURS}trainer/helpers.py")

_IMPORTS = ("<frozen importlib",)
# Parts of a file's path, or of a function's name, that show work which may rightly take long.
_LONG_TASKS = {
    "compiling": (
        *(
            "_dynamo/convert_frame.py",
            "_inductor/compile_fx.py",
            "_inductor/codecache.py",
            "_inductor/async_compile.py",
        ),
        *("triton/compiler/", "triton_heuristics.py:autotune", "cpp_extension.py", "torch_xla/torch_xla.py:sync"),
        "torch/__init__.py:compile",
    ),
    "importing a module": _IMPORTS,
    "saving": ("torch/serialization.py", "safetensors/", ":save_pretrained", ":on_save_checkpoint", ":state_dict"),
    "in a debugger": ("/bdb.py", "/pydevd"),
}
_COLLECTIVES = ("torch/distributed/", "horovod/", "deepspeed/comm/", "abreast/distributed/")
_WAITS_FOR_OTHERS = ("checkpoint/writer.py:finish", "engine/pipeline.py:_receive_note", "engine/pipeline.py:_exchange")
# What a collective is for, by the code that it serves. The first match from the inside counts.
_PURPOSES = {
    "the gradient reduction": ("engine/reduce/", "/updates.py", "/gradient_feeder.py", "/manual.py"),
    "a gather of sharded weights": ("mesh/units.py:_gather", "deepspeed/gathering.py"),
    "synchronised BatchNorm": ("strategies/batchnorm.py",),
    "the pipeline": ("engine/pipeline.py",),
    "the reduction of metrics": ("abreast/metrics/",),
    "a checkpoint": ("abreast/checkpoint/", "trainer/saving/"),
    "an exchange about the data": ("abreast/data/",),
    "the end of a step": ("abreast/loop/",),
    "the start of a Trainer call": ("trainer/call.py", "trainer/fitting.py"),
}
# These do nothing but wait for the device.
_READS = ("metrics/ledger.py:read_together", "loop/non_finite.py:catch_up")
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


@dataclass(frozen=True)
class StackSample:
    # Completes "rank 1 has been ..." or, for a rank that waits, "rank 1 waits ...".
    place: str
    # In one of Abreast's collectives.
    waits: bool
    # Where no run stays for long: in a collective, a step or the loader.
    stuck: bool
    long_task: str | None
    stack: str


def sample_stack(frame: FrameType | None) -> StackSample:
    whole = traceback.extract_stack(frame)
    # What lies above the Trainer's method is the script's way there.
    start = next((i for i, entry in enumerate(whole) if entry.filename in _ENTRANCES), 0)
    frames = whole[start:]
    marks = [f"{entry.filename}:{entry.name}" for entry in frames]
    long_task = next((name for name, parts in _LONG_TASKS.items() if _any_in(marks, parts)), None)
    stack = "".join(traceback.format_list(whole))
    users = [entry for entry in frames if _is_users(entry.filename)]
    last_own = max((i for i, entry in enumerate(frames) if entry.filename.startswith(_OURS)), default=0)
    users_below = [entry for entry in frames[last_own:] if _is_users(entry.filename)]
    own_code = [mark for mark in marks if not mark.startswith(_STANDARD) or "site-packages" in mark]
    in_collective = _any_in(own_code[-1:], _COLLECTIVES + _WAITS_FOR_OTHERS) and not _any_in(marks, _IMPORTS)
    if in_collective and not users_below:
        purposes = (name for mark in reversed(marks) for name, parts in _PURPOSES.items() if _any_in([mark], parts))
        return StackSample(f"in {next(purposes, 'a collective')}", True, True, None, stack)
    where = f" ({os.path.basename(users[-1].filename)}:{users[-1].lineno})" if users else ""
    if in_collective:
        call = next(entry.name for entry in frames[frames.index(users_below[-1]) + 1 :] if entry.name != "wrapper")
        place = f"in {call}, a collective that {users[0].name}{where} calls and not all ranks do,"
        return StackSample(place, False, True, None, stack)
    if _any_in(marks, _READS):
        return StackSample("reading the latest steps' results from its device", False, True, long_task, stack)
    if _any_in(marks, ("abreast/data/",)):
        return StackSample(f"loading a batch{where or ' (waiting for a loader worker)'}", False, True, long_task, stack)
    in_step = any(entry.name in _STEPS for entry in frames) or _any_in(marks, ("abreast/engine/", "abreast/parallel/"))
    named = next((entry.name for entry in frames if entry.name in _STEPS), users[0].name if users else None)
    place = f"in {named}{where}" if named else f"in {frames[-1].name} ({os.path.basename(frames[-1].filename)})"
    return StackSample(place, False, in_step and not _any_in(marks, (":configure_model",)), long_task, stack)


def _any_in(marks: list[str], parts: tuple[str, ...]) -> bool:
    return any(part in mark for mark in marks for part in parts)


def _is_users(filename: str) -> bool:
    installed = filename.startswith((_OURS, _TORCH, _STANDARD, "<frozen")) or "site-packages" in filename
    return not installed
