"""Where a fit's newest checkpoint is, for a script that is started again and does not say what to resume."""

import hashlib
import json
import os
import sys

import fsspec

from abreast.checkpoint.folder import Folder, reason
from abreast.errors import warn
from abreast.integrations.replacement import Replacement
from abreast.launch import restarts


class ResumeRecord:
    """A small file under the trainer's output folder, for each command line and each of its fits. No collectives."""

    def __init__(self, root: str, replacement: Replacement, number: int) -> None:
        command = hashlib.blake2b(repr([os.path.basename(sys.argv[0]), *sys.argv[1:]]).encode(), digest_size=8)
        self._folder, self._name = Folder.at(root) / ".abreast", f"fit-{number}-{command.hexdigest()}.json"
        # A path is for one fit, and "last" for each.
        self._asked = replacement.ckpt_path if not number or replacement.ckpt_path == "last" else None
        self._is_first = not number
        self._attempts = restarts.attempts()

    def choose(self, of_script: str | None) -> str | None:
        """What to resume. It is "last" only if the script or the options ask for that, and there is no record."""
        asked, record = self._asked or of_script, self._read()
        path, attempts = record.get("path"), record.get("attempts")
        is_restart = isinstance(attempts, dict) and restarts.is_earlier_attempt(attempts, self._attempts)
        if isinstance(path, str) and (is_restart or asked == "last") and fsspec.url_to_fs(path)[0].exists(path):
            return path
        # The library's own "last" would give a later fit an earlier one's checkpoint.
        return asked if self._is_first else of_script

    def note(self, path: str, *, is_leaving: bool) -> None:
        """On rank 0, once a checkpoint that can be resumed is whole. Where nothing would read it, no file is made."""
        if is_leaving or self._attempts or self._asked or self._read():
            record = {"path": path if "://" in path else os.path.abspath(path), "attempts": self._attempts}
            try:
                self._folder.make()
                self._folder.replace(self._name, [json.dumps(record).encode()])
            except OSError as error:
                warn(f"Cannot write to {self._folder}: {reason(error)}. A restart will not find {path} by itself.")

    def _read(self) -> dict[str, object]:
        return self._folder.read_small_json(self._name) or {}
