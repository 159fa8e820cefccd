"""The command that runs this program again."""

import multiprocessing
import os
import sys
from pathlib import Path

from abreast.core.errors import ConfigurationError

# Read when Abreast is imported, because a script may change both before it trains.
_IMPORT_FOLDER = os.getcwd()
_MAIN = sys.modules.get("__main__")


def rerun_command() -> tuple[list[str], str]:
    """The arguments that started this process, and the folder that they are relative to."""
    script = getattr(_MAIN, "__file__", None)
    place = _unrepeatable_place(script)
    if place is not None:
        raise ConfigurationError(
            f"Several devices need a script that each rank can run, and this code runs {place}. "
            "Put it in a file and run `python train.py`, or use devices=1."
        )
    return [sys.executable, *sys.orig_argv[1:]], _start_folder(str(script))


def _unrepeatable_place(script: str | None) -> str | None:
    package = getattr(getattr(_MAIN, "__spec__", None), "parent", None)
    if "ipykernel" in sys.modules and not script:
        return "in a notebook"
    if not script or not os.path.exists(script) or hasattr(sys, "ps1"):
        return "at a prompt, from standard input or from `python -c`"
    if "_pytest" in sys.modules and (package == "pytest" or Path(script).stem in ("pytest", "py.test")):
        return "under pytest"
    if multiprocessing.parent_process() is not None:
        return "in a multiprocessing child"
    return None


def _start_folder(script: str) -> str:
    # Python joins a relative script path to the folder that it started in, which gives that folder away.
    for argument in sys.orig_argv[1:]:
        if not os.path.isabs(argument) and script.endswith(os.sep + argument):
            return script.removesuffix(argument)
    return _IMPORT_FOLDER
