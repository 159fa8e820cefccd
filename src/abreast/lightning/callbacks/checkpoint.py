"""Lightning's ModelCheckpoint. Its names are links to the run's checkpoints, which stay in their safe place."""

import itertools
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

from abreast import callbacks as core
from abreast.core.errors import ConfigurationError, inform, warn
from abreast.lightning.callbacks.base import Callback


class ModelCheckpoint(Callback, core.ModelCheckpoint):
    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | str | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: Literal["min", "max"] = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        """It saves whenever the monitored metric has a new value, wherever that is logged."""
        if save_on_exception:
            raise ConfigurationError("save_on_exception would save half an update. Use every_n_train_steps.")
        if "://" in str(dirpath) and (filename or save_last):
            raise ConfigurationError("filename and save_last are links, and need a disk. Resume with ckpt_path='last'.")
        if save_weights_only:
            warn("A checkpoint always holds the optimizers too. For the weights alone, use `abreast export`.")
        super().__init__(
            monitor=monitor,
            mode=mode,
            # With no monitor, the core keeps one more to fall back to.
            save_top_k=None if save_top_k == 1 or (save_top_k == 0 and save_last) else save_top_k,
            every_n_train_steps=every_n_train_steps or None,
            every_n_epochs=every_n_epochs or None,
            train_time_interval=train_time_interval,
        )
        self.dirpath = dirpath and (
            str(dirpath) if "://" in str(dirpath) else os.path.abspath(os.path.expanduser(dirpath))
        )
        self.filename, self.verbose, self.save_last = filename, verbose, save_last
        self.auto_insert_metric_name, self._shown, self._counts_up = (
            auto_insert_metric_name,
            save_top_k,
            enable_version_counter,
        )
        # By step, and under "last".
        self._links: dict[int | str, str] = {}
        self._trainer: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    @property
    def state_key(self) -> str:
        return f"ModelCheckpoint({self.identity})"

    def state_dict(self) -> dict[str, Any]:
        return {"links": dict(self._links)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._links = dict(state_dict.get("links", {}))

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._trainer = trainer
        if stage == "fit":
            self._links = {}

    @property
    def best_model_path(self) -> str:
        path = super().best_model_path
        return next((self._links.get(each.step, path) for each in self._named() if each.path == path), path)

    @property
    def last_model_path(self) -> str:
        return (
            self._links.get("last", super().last_model_path)
            if self.monitor or self.save_last
            else super().last_model_path
        )

    @property
    def best_model_score(self) -> Any:
        return None if (score := super().best_model_score) is None else torch.tensor(score)

    @property
    def best_k_models(self) -> dict[str, Any]:
        scored = (each for each in self._named() if self.monitor is not None)
        return {self._links.get(each.step, each.path): torch.tensor(each.scores[self.identity]) for each in scored}

    def claim(self, step: int) -> dict[str, Any]:
        trainer = self._trainer
        if (self.dirpath or self.filename or self.save_last) and isinstance(trainer.run_dir, Path):
            kept = {each.step for each in self.saved}
            self._links = {key: link for key, link in self._links.items() if key in kept or key == "last"}
            folder = Path(self.dirpath or trainer.run_dir)
            # An epoch's checkpoint is saved once the next one has been counted.
            epoch = trainer.current_epoch - (not trainer._fit.loop.is_in_epoch)
            names = {step: self._format(trainer._metrics | {"epoch": epoch, "step": step})}
            for key, name in (names | ({"last": "last"} if self.save_last else {})).items():
                self._links[key] = self._links.get(key) or self._free(folder, name)
        if self.verbose:
            inform(f"abreast: saving step {step}" + (f", at {self.score_at(step)}." if self.monitor else "."))
        return super().claim(step)

    def saved_one(self) -> None:
        targets: dict[int | str, str] = {each.step: each.path for each in self._named()}
        if finite := self._own(self.saved):
            targets["last"] = finite[-1].path
        wanted = {self._links[key]: target for key, target in targets.items() if key in self._links}
        for link in self._links.values():
            if link not in wanted and os.path.islink(link):
                os.unlink(link)
        for link, target in wanted.items():
            os.makedirs(folder := os.path.dirname(link), exist_ok=True)
            Path(partial := f"{link}.partial").unlink(missing_ok=True)
            os.symlink(os.path.relpath(os.path.realpath(target), os.path.realpath(folder)), partial)
            os.replace(partial, link)

    def _named(self) -> list[Any]:
        found = self._own(self.saved)[::-1] if self.monitor is None else self._ranked(self.saved)
        return found if self._shown == -1 else found[: self._shown]

    def _format(self, values: dict[str, float]) -> str:
        def fill(match: re.Match[str]) -> str:
            label = f"{match[1]}=" if self.auto_insert_metric_name or self.filename is None else ""
            return label + format(values.get(match[1], 0), match[2] or "")

        return re.sub(r"\{([^{}:]+)(?::([^{}]*))?\}", fill, self.filename or "{epoch}-{step}")

    def _free(self, folder: Path, name: str) -> str:
        """One that is no other checkpoint's. A link may be replaced where versions are off, and a file never."""
        paths = (str(folder / f"{name}{f'-v{version}' if version else ''}.ckpt") for version in itertools.count())
        alone = self._shown == 1

        def is_free(path: str) -> bool:
            if path in self._links.values():
                return alone or not self._counts_up
            return not os.path.exists(path) or (os.path.islink(path) and not self._counts_up)

        return next(filter(is_free, paths))
