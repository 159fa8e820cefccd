"""Lightning's loggers, on the core's."""

import json
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from abreast import loggers as core
from abreast.lightning.aliases import refuse_options, refusing
from abreast.lightning.attributes import Attributes
from abreast.lightning.utilities import is_rank_zero, rank_zero_only
from abreast.loggers.base import Span
from abreast.loggers.images import Pixels, as_pixels

__getattr__ = refusing(__name__, dict.fromkeys(("CometLogger", "NeptuneLogger"), "Subclass Logger."))
_UPLOAD = {"log_model": "Export the weights with `abreast export`, and upload those."}


class Logger(core.Logger):
    """The base class of loggers with Lightning's methods. Override `log_metrics` and `log_hyperparams`.

    Examples:
        >>> class PrintLogger(L.loggers.Logger):
        ...     def log_metrics(self, metrics, step=None):
        ...         print(step, sorted(metrics))
        >>> results = L.Trainer(logger=PrintLogger(), enable_progress_bar=False).validate(LitRegression(), loader)
        0 ['epoch', 'val_loss']
    """

    # Set for each call.
    run_by: Attributes | None = None

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:  # type: ignore[override]
        """Record metrics that are already reduced over all ranks."""
        raise NotImplementedError

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Record the hyperparameters of the module and the data module."""

    def save(self) -> None:
        """Flush what has been recorded. Called before `finalize`."""

    def finalize(self, status: str) -> None:
        """Called when a Trainer call ends, with "success" or "failed"."""

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        owners = (self.run_by.lightning_module, self.run_by.datamodule) if self.run_by is not None else ()
        logged = [owner.hparams for owner in owners if getattr(owner, "logs_hyperparameters", False)]
        if params := {name: value for hparams in logged for name, value in hparams.items()}:
            self.log_hyperparams(params)

    def finish(self) -> None:
        self.save()
        self.finalize("success" if self.exit_status == "finished" else "failed")

    def log_report(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        if written := self._written(metrics):
            self.log_metrics(written | {"epoch": epoch}, step)

    def _written(self, metrics: Mapping[str, float]) -> dict[str, float]:
        unwritten = () if self.run_by is None else self.run_by.lightning_state.unwritten
        return {name: value for name, value in metrics.items() if name not in unwritten}


class _Nothing:
    """Takes any call, as `experiment` must on the ranks that do not log."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...


class DummyLogger(Logger):
    """Discards everything. `fast_dev_run` uses it, so that code which calls `self.logger` still runs.

    Examples:
        >>> logger = L.loggers.DummyLogger()
        >>> logger.experiment.add_scalar("loss", 0.5)
    """

    experiment = _Nothing()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None: ...  # type: ignore[override]


class _Versioned(Logger):
    """Has a folder `save_dir/name/version_N`, and opens its writer when it is first needed."""

    def __init__(self, save_dir: Any, name: str | None, version: int | str | None, prefix: str) -> None:
        self.save_dir, self.name, self._version, self._prefix = os.fspath(save_dir), name or "", version, prefix
        self._inner: Any = None

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def version(self) -> int | str:
        if self._version is None:
            numbers = (path.name.removeprefix("version_") for path in Path(self.root_dir).glob("version_*"))
            self._version = max((int(number) for number in numbers if number.isdecimal()), default=-1) + 1
        return self._version

    @property
    def log_dir(self) -> str:
        return os.path.join(self.root_dir, self.version if isinstance(self.version, str) else f"version_{self.version}")

    @property
    def experiment(self) -> Any:
        return getattr(writer := self._writer(), "experiment", writer) if is_rank_zero() else _Nothing()

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        note = folder / f"{type(self).__name__}.json"
        if note.exists() and self._inner is None and self._version is None:
            self._version = json.loads(note.read_text(encoding="utf-8"))["version"]
        note.write_text(json.dumps({"version": self.version}), encoding="utf-8")
        self._writer(settings)
        super().start(folder, settings)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        trainer = self.run_by
        step, epoch = (
            step if step is not None else trainer.global_step if trainer else 0,
            trainer and trainer.current_epoch,
        )
        self.log_report(
            {name: float(value) for name, value in metrics.items()}, step=step, epoch=epoch or 0, span="steps"
        )

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: Mapping[str, float] | None = None) -> None:
        plain = json.loads(json.dumps(vars(params) if isinstance(params, Namespace) else dict(params), default=str))
        writer, file = self._writer(), Path(self.log_dir, "hparams.yaml")
        earlier = yaml.safe_load(file.read_text(encoding="utf-8")) if file.exists() else {}
        file.write_text(yaml.safe_dump(earlier | plain), encoding="utf-8")
        if new := {name: value for name, value in plain.items() if name not in earlier}:
            writer.log_settings(new)
        if metrics:
            self.log_metrics(metrics)

    def log_text(self, name: str, text: str, *, step: int) -> None:
        self._writer().log_text(name, text, step=step)

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:
        self._writer().log_image(name, image, step=step)

    def finalize(self, status: str) -> None:
        inner, self._inner = self._inner, None
        if inner is not None:
            if status not in ("success", "finished"):
                inner.exit_status = "stopped" if self.exit_status == "stopped" else "failed"
            inner.finish()

    def log_report(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        if written := {"-".join(filter(None, [self._prefix, n])): v for n, v in self._written(metrics).items()}:
            self._writer().log_metrics(written, step=step, epoch=epoch, span=span)

    def _writer(self, settings: Mapping[str, Any] | None = None) -> Any:
        if self._inner is None:
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
            inner = self._make()
            inner.start(Path(self.log_dir), settings or {})
            self._inner = inner
        return self._inner

    def _make(self) -> core.Logger:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": None, "run_by": None}


class CSVLogger(_Versioned):
    """Writes `metrics.csv` and `hparams.yaml` in `save_dir/name/version_N`.

    Args:
        save_dir: The top folder.
        name: The experiment's folder in it.
        version: A number or a folder name. By default, the next free number.
        prefix: Put before each metric's name.
        flush_logs_every_n_steps: Has no effect: each row is written at once.

    Examples:
        >>> import os
        >>> logger = L.loggers.CSVLogger("logs", name="line")
        >>> L.Trainer(max_steps=2, logger=logger, enable_progress_bar=False).fit(LitRegression(), loader)
        >>> os.path.exists("logs/line/version_0/metrics.csv")
        True
    """

    def __init__(
        self,
        save_dir: Any,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)

    def _make(self) -> core.Logger:
        return core.CSVLogger()


class TensorBoardLogger(_Versioned):
    """Writes TensorBoard event files in `save_dir/name/version_N`. It needs the package `tensorboard`.

    Args:
        save_dir: The top folder.
        name: The experiment's folder in it.
        version: A number or a folder name. By default, the next free number.
        log_graph: True is refused. Call `logger.experiment.add_graph`.
        default_hp_metric: True is refused.
        prefix: Put before each metric's name.
        **others: Lightning's other options, which are refused.

    Examples:
        >>> L.loggers.TensorBoardLogger("logs", name="line").log_dir
        'logs/line/version_0'
    """

    def __init__(
        self,
        save_dir: Any,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = False,
        prefix: str = "",
        **others: Any,
    ) -> None:
        others |= {key: True for key, on in (("log_graph", log_graph), ("default_hp_metric", default_hp_metric)) if on}
        refuse_options("TensorBoardLogger", others, {"log_graph": "Call logger.experiment.add_graph."})
        super().__init__(save_dir, name, version, prefix)
        self._make()

    def _make(self) -> core.Logger:
        return core.TensorBoardLogger()


class MLFlowLogger(_Versioned):
    """Logs to MLflow. It needs the package `mlflow`.

    Args:
        experiment_name: The experiment, which is created if it does not exist.
        run_name: The name of the MLflow run.
        tracking_uri: The server or the store.
        tags: The tags of the MLflow run.
        save_dir: The folder for local files.
        prefix: Put before each metric's name.
        **others: Lightning's other options, which are refused if they are set.

    Examples:
        >>> logger = L.loggers.MLFlowLogger("regression", tracking_uri="sqlite:///mlflow.db")
        >>> trainer = L.Trainer(max_epochs=1, logger=logger)
    """

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, str] | None = None,
        save_dir: Any = ".",
        prefix: str = "",
        **others: Any,
    ) -> None:
        refuse_options("MLFlowLogger", {name: value for name, value in others.items() if value}, _UPLOAD)
        super().__init__(save_dir, "lightning_logs", None, prefix)
        self._options: dict[str, Any] = {"run_name": run_name, "tracking_uri": tracking_uri, "tags": tags}
        self._experiment_name = experiment_name
        self._make()

    @property
    def run_id(self) -> str | None:
        return self._writer().run_id if is_rank_zero() else None

    def _make(self) -> core.Logger:
        return core.MLflowLogger(self._experiment_name, **self._options)


class WandbLogger(_Versioned):
    """Logs to Weights & Biases. It needs the package `wandb`.

    Args:
        name: The name of the W&B run.
        save_dir: The folder for local files.
        version: The id of a W&B run to continue.
        offline: Write locally, for a later `wandb sync`.
        project: The W&B project.
        prefix: Put before each metric's name.
        **options: Further arguments of `wandb.init`.

    Examples:
        >>> logger = L.loggers.WandbLogger(project="regression", offline=True)
        >>> trainer = L.Trainer(max_epochs=1, logger=logger)
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: Any = ".",
        version: str | None = None,
        offline: bool = False,
        project: str | None = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        refused = {key: options.pop(key, None) for key in ("log_model", "experiment", "checkpoint_name")}
        refuse_options("WandbLogger", {key: value for key, value in refused.items() if value}, _UPLOAD)
        super().__init__(options.pop("dir", save_dir), "lightning_logs", None, prefix)
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        more = options | ({"id": version} if version else {})
        self._options: dict[str, Any] = {"name": name, "offline": offline, "options": more}
        self._make()

    def watch(self, model: Any, **options: Any) -> None:
        self.experiment.watch(model, **options)

    @rank_zero_only
    def log_image(self, key: str, images: Any, step: int | None = None) -> None:
        step = step if step is not None else self.run_by.global_step if self.run_by else 0
        several = {f"{key}/{place}": each for place, each in enumerate(images)} if isinstance(images, list) else {}
        for name, image in (several if len(several) > 1 else {key: next(iter(several.values()), images)}).items():
            super().log_image(name, as_pixels(image), step=step)

    def _make(self) -> core.Logger:
        return core.WandbLogger(self._project, **self._options)
