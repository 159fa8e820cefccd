"""Running a script, or a module, with its trainer replaced."""

import os
import random
import runpy
import secrets
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jsonargparse import ArgumentError, ArgumentParser

from abreast.errors import ConfigurationError, require_choice
from abreast.integrations import start_replacing
from abreast.integrations.replacement import Replacement
from abreast.trainer.trainer import Trainer


def command_for(flags: Sequence[str], script: Sequence[str]) -> list[str]:
    """Python's arguments. `flags` are like `--trainer.devices=2`, and `script` may begin with "-m"."""
    # With "last", the same command is the same run, and must draw the same split of its data.
    seed = zlib.crc32(repr(list(script)).encode()) if "--ckpt_path=last" in flags else secrets.randbits(32)
    return ["-m", __package__, str(seed), *flags, "--", *script]


def parse_options(flags: Sequence[str]) -> dict[str, Any]:
    """`replace_trainer`'s arguments."""
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--ckpt_path", type=str)
    known = [name.removeprefix("trainer.") for name in parser.add_class_arguments(Trainer, "trainer")]
    for flag in flags:
        if flag.startswith("--trainer."):
            require_choice("Trainer argument", flag.partition("=")[0].split(".")[1], known)
    try:
        given = parser.parse_args(list(flags), defaults=False)
        built = parser.instantiate(given, instantiate_groups=False)
    except (ArgumentError, TypeError, ValueError) as error:
        raise ConfigurationError(str(error)) from None
    options = dict(vars(built.trainer)) if "trainer" in built else {}
    return options | {"ckpt_path": built.get("ckpt_path")}


def replacement_from(flags: Sequence[str]) -> Replacement:
    options = parse_options(flags)
    return Replacement(options, options.pop("ckpt_path"))


def run_script(replacement: Replacement, command: Sequence[str], seed: int) -> None:
    """As `python` would run `command`. If it sets no seed, its ranks and its restarts still draw the same numbers."""
    for set_seed in random.seed, np.random.seed, torch.manual_seed:
        set_seed(replacement.options.get("seed", seed) % 2**32)
    replacement.is_final = True
    start_replacing(replacement)
    if command[0] == "-m":
        sys.argv = list(command[1:])
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(command), os.path.dirname(os.path.abspath(command[0]))
        runpy.run_path(command[0], run_name="__main__")
