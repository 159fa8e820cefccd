"""The default logger."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.core.watcher import Span
from abreast.loggers.base import Logger


class JSONLinesLogger(Logger):
    """Writes `settings.json` and `metrics.jsonl` in the run's folder."""

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._path = folder / "metrics.jsonl"
        if "resumed_at_step" in settings and self._path.exists():
            self._forget_after(settings["resumed_at_step"])
        # A test that follows a fit shares its folder, and the fit's settings are the ones to keep.
        if not (folder / "settings.json").exists():
            (folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        # JSON has no NaN or infinity.
        values = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "epoch": epoch, "span": span, "metrics": values}) + "\n")

    def _forget_after(self, step: int) -> None:
        """Those steps are about to be taken again. A line that a crash has cut short goes too."""
        with self._path.open("r+b") as file:
            kept = 0
            for line in file:
                try:
                    if json.loads(line)["step"] > step or not line.endswith(b"\n"):
                        break
                except (ValueError, KeyError, TypeError):
                    if not line.endswith(b"\n"):
                        break
                kept += len(line)
            file.truncate(kept)
