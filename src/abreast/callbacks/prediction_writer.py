"""Predictions that go to a file as they are made."""

from __future__ import annotations

import heapq
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from abreast.errors import ConfigurationError, TrainingError, listed
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.heartbeat import heartbeat

# Below the usual limit on a process's open files.
_FILES_MERGED_AT_ONCE = 256


class PredictionWriter(Callback):
    """Writes predictions to a JSON Lines file as they are made, so that they need not fit in memory.

    Each row of `predict_step`'s outputs becomes one line, in the loaders' order. An output is a tensor, an array or a
    list with an item for each row, or a dict or a tuple of such outputs.

    Args:
        path: The file, in a folder that all ranks share. It is replaced once the new one is complete.

    Examples:
        >>> writer = abreast.callbacks.PredictionWriter("predictions.jsonl")
        >>> abreast.Trainer(callbacks=[writer], enable_progress_bar=False).predict(Regression(), loader)
        []
        >>> len(writer.path.read_text().splitlines())
        64
    """

    consumes_predictions = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._parts = self.path.with_name(f".{self.path.name}.parts")
        self._file: IO[str] | None = None

    def on_predict_start(self, trainer: Trainer, module: Module) -> None:
        comm = trainer.require_session().comm
        comm.on_first_rank(self._create_parts_folder)
        if comm.topology.reports:
            self._file = (self._parts / f"{trainer.global_rank:06}").open("w", encoding="utf-8")

    def on_predict_batch_end(
        self, trainer: Trainer, module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._file is not None and outputs is not None:
            # Each line starts with a sort key, which the merge uses and then removes.
            place = f"{dataloader_idx:04}{batch_idx:012}{trainer.global_rank:06} "
            self._file.writelines(place + json.dumps(_plain(row), ensure_ascii=False) + "\n" for row in _rows(outputs))

    def on_predict_end(self, trainer: Trainer, module: Module) -> None:
        comm = trainer.require_session().comm
        self._close()
        (writers,) = comm.reduce_values([comm.topology.reports])
        comm.on_first_rank(lambda: self._merge(int(writers)))

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _create_parts_folder(self) -> None:
        shutil.rmtree(self._parts, ignore_errors=True)
        try:
            self._parts.mkdir(parents=True)
        except OSError as error:
            raise ConfigurationError(f"Cannot write {self.path}: {error.strerror}. Choose another path.") from None

    def _merge(self, writers: int) -> None:
        parts = sorted(self._parts.iterdir())
        if len(parts) != writers:
            raise TrainingError(
                f"Rank 0 sees {len(parts)} of {writers} ranks' files in {self._parts}. Share that folder."
            )
        with heartbeat.busy("saving"):
            for number in itertools.count():
                group, parts = parts[:_FILES_MERGED_AT_ONCE], parts[_FILES_MERGED_AT_ONCE:]
                merged = self._parts / f"merged-{number}"
                with ExitStack() as stack, merged.open("wb") as file:
                    sources = [stack.enter_context(part.open("rb")) for part in group]
                    lines = heapq.merge(*sources, key=lambda line: line.partition(b" ")[0])
                    file.writelines(lines if parts else (line.partition(b" ")[2] for line in lines))
                if not parts:
                    break
                parts.append(merged)
            merged.replace(self.path)
            shutil.rmtree(self._parts)


def _rows(output: Any) -> Iterator[Any]:
    if isinstance(output, Mapping | tuple):
        columns = [list(_rows(part)) for part in (output.values() if isinstance(output, Mapping) else output)]
        if len(set(map(len, columns))) > 1:
            raise ConfigurationError(
                f"The parts of predict_step's output have {listed(map(len, columns))} rows. Give one for each sample."
            )
        for cells in zip(*columns, strict=True):
            yield dict(zip(output, cells, strict=True)) if isinstance(output, Mapping) else cells
    else:
        values = output.tolist() if hasattr(output, "tolist") else output
        yield from values if isinstance(values, list) else [values]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
