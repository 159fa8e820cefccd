"""A new folder for each run."""

import re
from pathlib import Path

from abreast.core.errors import ConfigurationError


def new_run_folder(root: Path) -> Path:
    """Make `root/runs/run-N`. Jobs that start at the same moment get different ones."""
    runs = root / "runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
        taken = (re.fullmatch(r"run-(\d+)", path.name) for path in runs.iterdir())
        number = max((int(match[1]) for match in taken if match), default=0)
        while True:
            number += 1
            try:
                (folder := runs / f"run-{number:03}").mkdir()
            except FileExistsError:
                continue
            return folder
    except OSError as error:
        raise ConfigurationError(
            f"Cannot make a folder for the run in {runs}: {error.strerror}. Choose another default_root_dir."
        ) from None
