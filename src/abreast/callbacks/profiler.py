"""Traces from `torch.profiler`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from abreast.errors import ConfigurationError, inform, require_count, warn
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class Profiler(Callback):
    """Writes a trace of a few updates for each rank, which Perfetto and chrome://tracing open."""

    runs_in_trials = False

    def __init__(
        self,
        *,
        skip: int = 5,
        steps: int = 3,
        folder: str | os.PathLike[str] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        """
        Args:
            skip: The updates to let pass first, in a resumed run too.
            steps: The updates to record.
            folder: By default, "traces" in the run's folder.
            record_shapes: As for `torch.profiler.profile`, like the next two.
            profile_memory: Record allocations.
            with_stack: Record Python's calls.
        """
        require_count("skip", skip, 0)
        require_count("steps", steps)
        self.skip, self.steps, self.folder = skip, steps, folder
        self._options = {"record_shapes": record_shapes, "profile_memory": profile_memory, "with_stack": with_stack}
        self._profile: Any = None
        self._first = 0

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if self.folder is None and (trainer.run_state.folder is None or trainer.run_state.folder.local is None):
            raise ConfigurationError("This run has no folder on a disk for traces. Give the Profiler a folder.")
        self._first = trainer.global_step + self.skip
        self.on_update_end(trainer, module)

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        if trainer.global_step == self._first:
            self._profile = torch.profiler.profile(**self._options)  # type: ignore[arg-type]
            self._profile.start()
        elif trainer.global_step == self._first + self.steps:
            self._write(trainer)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        self._write(trainer)
        if trainer.global_step <= self._first:
            warn(f"The fit has ended before the Profiler's first step. Give it less than skip={self.skip}.")

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            folder = Path(self.folder or Path(str(trainer.run_state.folder), "traces"))
            folder.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(folder / f"step-{self._first}-rank-{trainer.global_rank}.json"))
            inform(f"abreast: the traces are in {folder}.")
