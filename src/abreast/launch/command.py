"""The command that runs this program again."""

import multiprocessing
import os
import sys
from pathlib import Path

from abreast.errors import ConfigurationError

# Read when Abreast is imported, because a script may change both before it trains.
_IMPORT_FOLDER = os.getcwd()
_MAIN = sys.modules.get("__main__")


def rerun_command() -> tuple[list[str], str]:
    """The arguments that started this process, and the folder that they are relative to."""
    if not can_rerun():
        raise ConfigurationError("Only a script can start ranks that last, and this code is not in one.")
    return [sys.executable, *sys.orig_argv[1:]], _start_folder(str(getattr(_MAIN, "__file__", None)))


def can_rerun() -> bool:
    """False in a notebook, at a prompt, under `python -c` or pytest, and in another program's worker."""
    script = getattr(_MAIN, "__file__", None)
    if is_interactive() or not script or not os.path.exists(script):
        return False
    package = getattr(getattr(_MAIN, "__spec__", None), "parent", None)
    if "pytest" in sys.modules and (package == "pytest" or Path(script).stem in ("pytest", "py.test")):
        return False
    return multiprocessing.parent_process() is None and not script.endswith("/workers/default_worker.py")


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or _ipython() is not None


def in_a_notebook() -> bool:
    return hasattr(_ipython(), "kernel")


def _ipython() -> object:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _start_folder(script: str) -> str:
    # Python joins a relative script path to the folder that it started in, which gives that folder away.
    for argument in sys.orig_argv[1:]:
        if not os.path.isabs(argument) and script.endswith(os.sep + argument):
            return script.removesuffix(argument)
    return _IMPORT_FOLDER
