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
    """Records a few updates with `torch.profiler`, and writes a trace for each rank.

    Perfetto and chrome://tracing open the traces.

    Args:
        skip: How many updates to run before recording. A resumed run skips as many again.
        steps: How many updates to record.
        folder: Where to write the traces. By default, "traces" in the run's folder.
        record_shapes: Record the shapes of each operator's inputs.
        profile_memory: Record allocations.
        with_stack: Record the Python stack of each operator.

    Examples:
        >>> profiler = abreast.callbacks.Profiler(skip=1, steps=2)
        >>> trainer = abreast.Trainer(max_steps=4, callbacks=[profiler], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> [path.name for path in trainer.log_dir.glob("traces/*")]
        ['step-1-rank-0.json']
    """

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
