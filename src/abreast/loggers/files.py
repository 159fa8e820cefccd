"""The loggers that write plain files."""

import csv
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from abreast.loggers.base import Logger, Span
from abreast.loggers.images import Pixels, as_png

_FIXED = ["step", "epoch", "span"]


def file_name(name: str) -> str:
    """Make a logged name safe to use as a file name. Different names give different file names."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
    return safe if safe == name and name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, default=str) + "\n")


class _FileLogger(Logger):
    """Writes the settings and the images. A subclass writes the metrics and the texts."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._given = folder

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder = Path(self._given or folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        # A test that follows a fit shares its folder, and the fit's settings are the ones to keep.
        if not (self.folder / "settings.json").exists():
            text = json.dumps(settings, indent=2, default=str)
            (self.folder / "settings.json").write_text(text + "\n", encoding="utf-8")
        if (step := settings.get("resumed_at_step")) is not None:
            self._truncate_after(step)
            for image in self.folder.glob("images/*.png"):
                if (number := image.stem.rpartition("-")[2]).isdecimal() and int(number) > step:
                    image.unlink()

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:
        (self.folder / "images").mkdir(exist_ok=True)
        (self.folder / "images" / f"{file_name(name)}-{step:08}.png").write_bytes(as_png(image))

    def _truncate_after(self, step: int) -> None:
        """Remove the records after `step`, which a resumed run logs again, and any line that a crash left partial."""
        raise NotImplementedError


class JSONLinesLogger(_FileLogger):
    """Writes `metrics.jsonl` with a line for each report, and `settings.json`, `texts.jsonl` and `images/`.

    This is the default logger.

    Args:
        folder: Where to write. By default, the run's folder.

    Examples:
        >>> import json
        >>> logger = abreast.loggers.JSONLinesLogger("logs")
        >>> abreast.Trainer(max_steps=2, logger=logger, enable_progress_bar=False).fit(Regression(), loader)
        >>> json.loads((logger.folder / "metrics.jsonl").read_text().splitlines()[0])
        {'step': 2, 'epoch': 0, 'span': 'steps', 'metrics': {'loss': ...}}
    """

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        # JSON has no NaN or infinity.
        values = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
        append_line(self.folder / "metrics.jsonl", {"step": step, "epoch": epoch, "span": span, "metrics": values})

    def log_text(self, name: str, text: str, *, step: int) -> None:
        append_line(self.folder / "texts.jsonl", {"step": step, "name": name, "text": text})

    def _truncate_after(self, step: int) -> None:
        for path in filter(Path.exists, [self.folder / "metrics.jsonl", self.folder / "texts.jsonl"]):
            with path.open("r+b") as file:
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


class CSVLogger(_FileLogger):
    """Writes `metrics.csv` with a column for each name, and `settings.json`, `texts.csv` and `images/`.

    Args:
        folder: Where to write. By default, the run's folder.

    Examples:
        >>> logger = abreast.loggers.CSVLogger("logs")
        >>> abreast.Trainer(max_steps=2, logger=logger, enable_progress_bar=False).fit(Regression(), loader)
        >>> (logger.folder / "metrics.csv").read_text().splitlines()[0]
        'step,epoch,span,loss'
    """

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        values = {f"{name} (metric)" if name in _FIXED else _as_text(name): value for name, value in metrics.items()}
        self._append("metrics.csv", {"step": step, "epoch": epoch, "span": span, **values})

    def log_text(self, name: str, text: str, *, step: int) -> None:
        self._append("texts.csv", {"step": step, "name": _as_text(name), "text": _as_text(text)})

    def _append(self, name: str, row: dict[str, Any]) -> None:
        path = self.folder / name
        with path.open("a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            columns = next(csv.reader(file), [])
        if new := [key for key in row if key not in columns]:
            _rewrite(path, columns := columns + new, lambda _: True)
        with path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, columns).writerow(row)

    def _truncate_after(self, step: int) -> None:
        for path in filter(Path.exists, [self.folder / "metrics.csv", self.folder / "texts.csv"]):
            content = path.read_bytes()
            os.truncate(path, content.rfind(b"\r\n") + 2 if b"\r\n" in content else 0)
            _rewrite(path, None, lambda row: row["step"].isdecimal() and int(row["step"]) <= step)


def _rewrite(path: Path, columns: list[str] | None, keeps: Callable[[dict[str, str]], bool]) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    new = path.with_name(f".{path.name}.partial")
    with path.open(newline="", encoding="utf-8") as source, new.open("w", newline="", encoding="utf-8") as target:
        reader = csv.DictReader(source)
        writer = csv.DictWriter(target, columns or reader.fieldnames or ["step"])
        writer.writeheader()
        writer.writerows(row for row in reader if keeps(row))
    new.replace(path)


def _as_text(text: str) -> str:
    """Escape a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else text
