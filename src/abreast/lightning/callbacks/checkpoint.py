"""Lightning's ModelCheckpoint. Its names are links to the run's checkpoints, which stay in their safe place."""

import itertools
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

from abreast import callbacks as core
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format.manifest import LIGHTNING_COPY, read_manifest
from abreast.checkpoint.reader import Checkpoint
from abreast.errors import ConfigurationError, inform, warn
from abreast.lightning.aliases import IS_LIGHTNING_INSTALLED
from abreast.lightning.attributes import as_lightning
from abreast.lightning.callbacks.base import Callback
from abreast.lightning.ckpt_export import write_ckpt
from abreast.loggers.base import Span
from abreast.parallel.layout import is_sharded
from abreast.session.checkpointing.policy import Boundary
from abreast.session.checkpointing.ranking import Ranking
from abreast.trainer import Trainer

# Lightning can monitor these though nothing logs them.
_COUNTERS = "step", "epoch"


class ModelCheckpoint(Callback, core.ModelCheckpoint):
    """Saves checkpoints under Lightning's names, which are links to the checkpoints in the run's folder.

    Args:
        dirpath: The folder for the links.
        filename: Their pattern, such as "{epoch}-{val_loss:.2f}".
        monitor: The logged name that ranks the checkpoints.
        verbose: Report each save.
        save_last: Also keep "last.ckpt".
        save_top_k: How many of the best to keep. -1 keeps all.
        save_on_exception: True is refused, since it would save half an update.
        save_weights_only: True only warns: a checkpoint always holds the optimizers too.
        mode: Whether lower or higher is better.
        auto_insert_metric_name: Write "epoch=1" in a name, and not only "1".
        every_n_train_steps: Save after every this many updates.
        train_time_interval: Save after this much time.
        every_n_epochs: Save after every this many epochs.
        save_on_train_epoch_end: Has no effect: it saves when the monitored metric has a new value.
        enable_version_counter: Add "-v1" to a name that is taken.

    Examples:
        >>> import os
        >>> saving = L.callbacks.ModelCheckpoint("saved", "best", monitor="val_loss")
        >>> L.Trainer(max_epochs=1, callbacks=[saving], enable_progress_bar=False).fit(LitRegression(), loader, loader)
        >>> os.path.basename(saving.best_model_path)
        'best.ckpt'
    """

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
        self._trainer: Trainer | None = None
        self._is_off = every_n_epochs == 0 and not every_n_train_steps and train_time_interval is None
        self._writes_copies = False

    def forget_all(self) -> None:
        super().forget_all()
        # The links by step, and the link to the latest checkpoint under "last".
        self._links: dict[int | str, str] = {}
        self._taken: set[str] = set()
        # Where all are kept: for each name, the first version that may be free.
        self._versions: dict[str, int] = {}
        # The step of its latest save, and whether it has made links in this fit.
        self._claimed: int = -1
        self._has_linked: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    @property
    def state_key(self) -> str:
        return f"ModelCheckpoint({self.identity})"

    def state_dict(self) -> dict[str, Any]:
        # Each checkpoint records its own link, and a resumed run reads them all: see `found_one`.
        return {"links": {key: self._links[key] for key in (self._claimed, "last") if key in self._links}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take_link("last", state_dict)

    def found_one(self, step: int, state: Mapping[str, Any]) -> None:
        self._take_link(step, state)

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._trainer = trainer

    @property
    def best_model_path(self) -> str:
        path = _as_lightning_opens(super().best_model_path)
        return next((self._links.get(each.step, path) for each in self._ranking.first(1 if self._shown else 0)), path)

    @property
    def last_model_path(self) -> str:
        path = _as_lightning_opens(super().last_model_path)
        return self._links.get("last", path) if self.monitor or self.save_last else path

    @property
    def best_model_score(self) -> Any:
        return None if (score := super().best_model_score) is None else torch.tensor(score)

    @property
    def best_k_models(self) -> dict[str, Any]:
        scored = self._best.first(self._shown)
        return {
            self._links.get(each.step) or _as_lightning_opens(each.path): torch.tensor(each.scores[self.identity])
            for each in scored
        }

    def is_due(self, boundary: Boundary, step: int, epochs: int) -> bool:
        if self.monitor in _COUNTERS:
            # Every step has a new value, and only those at the intervals count.
            at_epoch = boundary == "epoch" and self.every_n_epochs is not None and epochs % self.every_n_epochs == 0
            self._value = (step, self._counters(step)[self.monitor]) if at_epoch or self.is_due_at_step(step) else None
        return not self._is_off and super().is_due(boundary, step, epochs)

    def time_is_up(self) -> bool:
        return not self._is_off and super().time_is_up()

    def on_report(self, trainer: Trainer, module: Any, span: Span, metrics: Mapping[str, float]) -> None:
        if self.monitor not in _COUNTERS:
            super().on_report(trainer, module, span, metrics)

    def claim(self, step: int) -> dict[str, Any]:
        trainer = as_lightning(self._trainer)
        is_local = isinstance(trainer.run_dir, Path)
        # The copy is made on one rank, which a sharded model may not fit.
        self._writes_copies = IS_LIGHTNING_INSTALLED and is_local and not is_sharded(trainer.lightning_module)
        if (self.dirpath or self.filename or self.save_last) and is_local:
            if self._shown != -1:
                named = {"last", *(each.step for each in self._ranking.first(self._shown))}
                self._links = {key: link for key, link in self._links.items() if key in named}
                self._taken = set(self._links.values())
            self._claimed = step
            folder = Path(str(self.dirpath or trainer.run_dir))
            names = {step: self._format(trainer.run_state.metrics | self._counters(step))}
            for key, name in (names | ({"last": "last"} if self.save_last else {})).items():
                self._links[key] = self._links.get(key) or self._free(folder, name)
                self._taken.add(self._links[key])
        if self.verbose:
            inform(f"abreast: saving step {step}" + (f", at {self.score_at(step)}." if self.monitor else "."))
        return super().claim(step)

    def saved_one(self) -> None:
        for each in self._newest.first(1) if self._writes_copies else ():
            if _as_lightning_opens(each.path) == each.path:
                write_ckpt(Checkpoint(folder := Folder.at(each.path), read_manifest(folder)), folder / LIGHTNING_COPY)
        # Where all are kept, the links of earlier saves are in place and stay so.
        only_new = self._shown == -1 and self._has_linked
        named = filter(None, [self._ranking.get(self._claimed)]) if only_new else self._ranking.first(self._shown)
        targets: dict[int | str, str] = {each.step: each.path for each in named}
        if newest := self._newest.first(1):
            targets["last"] = newest[0].path
        wanted = {self._links[key]: target for key, target in targets.items() if key in self._links}
        self._has_linked = True
        for link in () if only_new else self._links.values():
            if link not in wanted and os.path.islink(link):
                os.unlink(link)
        for link, target in wanted.items():
            os.makedirs(parent := os.path.dirname(link), exist_ok=True)
            Path(partial := f"{link}.partial").unlink(missing_ok=True)
            os.symlink(
                os.path.relpath(os.path.realpath(_as_lightning_opens(target)), os.path.realpath(parent)), partial
            )
            os.replace(partial, link)

    @property
    def _ranking(self) -> Ranking:
        """The checkpoints from best to worst. The first `_shown` have a link."""
        return self._newest if self.monitor is None else self._best

    def _counters(self, step: int) -> dict[str, float]:
        trainer = as_lightning(self._trainer)
        # An epoch's checkpoint is saved once the next one has been counted.
        return {"epoch": trainer.current_epoch - (not trainer.require_session().position.in_epoch), "step": step}

    def _take_link(self, key: int | str, state: Mapping[str, Any]) -> None:
        links = state.get("links") if isinstance(state, Mapping) else None
        if isinstance(links, Mapping) and isinstance(link := links.get(key), str):
            self._links[key] = link
            self._taken.add(link)

    def _format(self, values: dict[str, float]) -> str:
        def fill(match: re.Match[str]) -> str:
            label = f"{match[1]}=" if self.auto_insert_metric_name or self.filename is None else ""
            return label + format(values.get(match[1], 0), match[2] or "")

        return re.sub(r"\{([^{}:]+)(?::([^{}]*))?\}", fill, self.filename or "{epoch}-{step}")

    def _free(self, folder: Path, name: str) -> str:
        """Return a name that no other checkpoint uses. With versions off, a link may be replaced, but never a file."""
        alone = self._shown == 1

        def is_free(path: str) -> bool:
            if path in self._taken:
                return alone or not self._counts_up
            return not os.path.exists(path) or (os.path.islink(path) and not self._counts_up)

        for version in itertools.count(self._versions.get(name, 0)):
            if is_free(path := str(folder / f"{name}{f'-v{version}' if version else ''}.ckpt")):
                break
        if self._shown == -1:
            self._versions[name] = version
        return path


def _as_lightning_opens(folder: str) -> str:
    """The checkpoint's copy for Lightning, if it has one."""
    return copy if folder and os.path.isfile(copy := os.path.join(folder, LIGHTNING_COPY)) else folder
