"""The loggers that write through another library: TensorBoard, MLflow, and Weights & Biases."""

import contextlib
import html
import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from abreast.errors import ConfigurationError, warn
from abreast.loggers.background import PATIENCE_SECONDS, Background
from abreast.loggers.base import Logger, Span
from abreast.loggers.files import file_name
from abreast.loggers.images import Pixels, as_png

_SECONDS_BETWEEN_ATTEMPTS = 0.5


class _ServiceLogger(Logger):
    """A service keeps one curve for each name. MLflow and W&B cannot delete points, so a resume must not repeat any."""

    package: str
    # The library's own writer, client or run, during a call.
    experiment: Any = None

    def __init__(self) -> None:
        if find_spec(self.package) is None:
            raise ConfigurationError(f"{type(self).__name__} needs {self.package}. Run: pip install {self.package}")

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._record_file = folder / f"{self.package}.json"
        # The service's name for the run, the names that steps report, and the last step of each curve.
        self._record: dict[str, Any] = {"id": None, "in_steps": [], "last": {}}
        with contextlib.suppress(OSError, ValueError):
            self._record |= json.loads(self._record_file.read_text(encoding="utf-8"))
        self._logged_until: dict[str, int] = dict(self._record["last"]) if "resumed_at_step" in settings else {}
        self._open(folder, settings, is_new=self._record["id"] is None)
        self._save_record()

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        if span == "steps":
            self._record["in_steps"] = sorted({*self._record["in_steps"], *metrics})
        clashes = self._record["in_steps"] if span != "steps" else ()
        values = {f"{name}_{span}" if name in clashes else name: value for name, value in metrics.items()}
        if values := {name: value for name, value in values.items() if self._is_new(name, step)}:
            self._write(values, step)
            self._save_record()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"experiment": None}

    def _is_new(self, name: str, step: int) -> bool:
        """Whether `step` is past what was logged before a resume. A repeated step has the same values as before."""
        self._record["last"][name] = max(step, self._record["last"].get(name, -1))
        return step > self._logged_until.get(name, -1)

    def _save_record(self) -> None:
        partial = self._record_file.with_suffix(".partial")
        partial.write_text(json.dumps(self._record), encoding="utf-8")
        partial.replace(self._record_file)

    def _open(self, folder: Path, settings: Mapping[str, Any], *, is_new: bool) -> None:
        raise NotImplementedError

    def _write(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError


class TensorBoardLogger(_ServiceLogger):
    """Writes metrics, texts and images as TensorBoard event files. It needs the package `tensorboard`.

    Args:
        folder: Where to write. By default the run's folder, so that `tensorboard --logdir runs` shows all runs.

    Examples:
        >>> logger = abreast.loggers.TensorBoardLogger("boards")
        >>> trainer = abreast.Trainer(max_epochs=1, logger=logger)
    """

    package = "tensorboard"

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._given = folder

    def _open(self, folder: Path, settings: Mapping[str, Any], *, is_new: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        resumed = settings.get("resumed_at_step")
        # TensorBoard hides the steps after `purge_step`, so log them again. A crash may have lost some of them anyway.
        self._logged_until = {name: min(step, resumed or 0) for name, step in self._logged_until.items()}
        self.experiment = SummaryWriter(str(self._given or folder), purge_step=None if resumed is None else resumed + 1)
        if is_new:
            self._record["id"] = ""
            self.log_settings(settings)

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        if settings:
            self.log_text("settings", json.dumps(settings, indent=2, default=str), step=0)

    def _write(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.experiment.add_scalar(name, value, step)
        self.experiment.flush()

    def log_text(self, name: str, text: str, *, step: int) -> None:
        # TensorBoard shows text as Markdown, except in an indented block.
        self.experiment.add_text(name, "".join(f"    {line}" for line in text.splitlines(keepends=True)), step)

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        height, width, channels = image.shape
        picture = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=as_png(image))
        self.experiment.file_writer.add_summary(Summary(value=[Summary.Value(tag=name, image=picture)]), step)

    def finish(self) -> None:
        if self.experiment is not None:
            self.experiment.close()


class MLflowLogger(_ServiceLogger):
    """Logs to MLflow. It needs the package `mlflow`.

    Records go to a server from a background thread, so training goes on while the server is down.

    Args:
        experiment_name: The experiment, which is created if it does not exist.
        run_name: The name of the MLflow run. By default, the name of the run's folder.
        tracking_uri: The server or the store. By default MLflow's own, which MLFLOW_TRACKING_URI sets.
        tags: The tags of the MLflow run.

    Examples:
        >>> logger = abreast.loggers.MLflowLogger("regression", tracking_uri="sqlite:///mlflow.db")
        >>> trainer = abreast.Trainer(max_epochs=1, logger=logger)
    """

    package = "mlflow"
    _background: Background | None = None

    def __init__(
        self,
        experiment_name: str = "abreast",
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.experiment_name, self.run_name, self.tracking_uri, self.tags = (
            experiment_name,
            run_name,
            tracking_uri,
            tags,
        )
        self.run_id: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_background": None}

    def start(self, folder: Path, settings: Mapping[str, Any]) -> None:
        import mlflow

        self.experiment = mlflow.MlflowClient(self.tracking_uri)
        if self.experiment.tracking_uri.startswith(("http", "databricks")):
            self._background = self._background or Background(type(self).__name__)
        self._send("start", partial(super().start, folder, settings))
        if self._background is not None and self._background.wait(PATIENCE_SECONDS):
            warn("The MLflow server does not answer. Training goes on, and its records are sent once it does.")

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, epoch: int, span: Span) -> None:
        self._send("log_metrics", partial(super().log_metrics, dict(metrics), step=step, epoch=epoch, span=span))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self._send("log_settings", partial(self._write_settings, dict(settings)))

    def log_text(self, name: str, text: str, *, step: int) -> None:
        path = f"texts/{file_name(name)}-{step:08}.txt"
        self._send("log_text", lambda: self.experiment.log_text(self.run_id, text, path))

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:
        self._send("log_image", partial(self._write_image, name, image.copy(), step))

    def finish(self) -> None:
        status = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}[self.exit_status]
        self._send("finish", lambda: self.run_id and self.experiment.set_terminated(self.run_id, status))
        if self._background is not None:
            self._background.finish(PATIENCE_SECONDS)

    def _send(self, method: str, call: Callable[[], Any]) -> None:
        """Make a call. For a server it runs in the background, and waits for as long as the server is down."""
        milliseconds = int(time.time() * 1000)

        def send() -> None:
            self._milliseconds = milliseconds
            while True:
                # MLflow's client would wait for up to two minutes between its own attempts.
                while self._is_down():
                    time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
                try:
                    call()
                    return
                except Exception:
                    if not self._is_down():
                        raise

        if self._background is None:
            send()
        else:
            self._background.submit(method, send)

    def _is_down(self) -> bool:
        import requests

        if not (uri := self.experiment.tracking_uri).startswith("http"):
            return False
        try:
            return bool(requests.get(f"{uri.rstrip('/')}/health", timeout=PATIENCE_SECONDS).status_code >= 500)
        except requests.RequestException as error:
            # The client may have a certificate which this request lacks.
            return not isinstance(error, requests.exceptions.SSLError)

    def _open(self, folder: Path, settings: Mapping[str, Any], *, is_new: bool) -> None:
        client = self.experiment
        if is_new:
            found = client.get_experiment_by_name(self.experiment_name)
            experiment = found.experiment_id if found else client.create_experiment(self.experiment_name)
            run = client.create_run(experiment, tags=self.tags, run_name=self.run_name or folder.name)
            self._record["id"] = run.info.run_id
        self.run_id = self._record["id"]
        client.update_run(self.run_id, "RUNNING")
        if is_new:
            self._write_settings(settings)

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        # MLflow refuses a second value for a name.
        known = self.experiment.get_run(self.run_id).data.params
        params = [
            Param(_mlflow_name(n), str(value)[:500]) for n, value in settings.items() if _mlflow_name(n) not in known
        ]
        self.experiment.log_batch(self.run_id, params=params)

    def _write(self, values: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(_mlflow_name(name), value, self._milliseconds, step) for name, value in values.items()]
        self.experiment.log_batch(self.run_id, metrics)

    def _write_image(self, name: str, image: Pixels, step: int) -> None:
        with _as_file(name, image, step) as path:
            self.experiment.log_artifact(self.run_id, path, "images")


@contextlib.contextmanager
def _as_file(name: str, image: Pixels, step: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"{file_name(name)}-{step:08}.png")).write_bytes(as_png(image))
        yield str(path)


def _mlflow_name(name: str) -> str:
    """Make a name valid for MLflow, which refuses most punctuation, and names that look like a path with ".."."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w .:/-]", "_", name).split("/"))[:250]


class WandbLogger(_ServiceLogger):
    """Logs to Weights & Biases. It needs the package `wandb`. A resumed run continues the same W&B run.

    Args:
        project: The W&B project.
        name: The name of the W&B run.
        offline: Write locally, for a later `wandb sync`.
        options: Further arguments of `wandb.init`.

    Examples:
        >>> logger = abreast.loggers.WandbLogger("regression", offline=True, options={"tags": ["baseline"]})
        >>> trainer = abreast.Trainer(max_epochs=1, logger=logger)
    """

    package = "wandb"

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        offline: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._options = {
            "project": project,
            "name": name,
            **({"mode": "offline"} if offline else {}),
            **(options or {}),
        }

    def _open(self, folder: Path, settings: Mapping[str, Any], *, is_new: bool) -> None:
        import wandb

        self._record["id"] = self._record["id"] or self._options.get("id") or uuid.uuid4().hex[:12]
        config = {**(settings if is_new else {}), **self._options.get("config", {})}
        own = {"id": self._record["id"], "config": config}
        self.experiment = wandb.init(**{"dir": folder.absolute(), "resume": "allow", **self._options, **own})
        # W&B's own step must rise with each call, but a validation has the same step as the report before it.
        self.experiment.define_metric("*", step_metric="global_step")

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        self.experiment.config.update(dict(settings), allow_val_change=True)

    def _write(self, values: dict[str, Any], step: int) -> None:
        self.experiment.log(values | {"global_step": step})

    def log_text(self, name: str, text: str, *, step: int) -> None:
        import wandb

        if self._is_new(name, step):
            self._write({name: wandb.Html(f"<pre>{html.escape(text)}</pre>", inject=False)}, step)

    def log_image(self, name: str, image: Pixels, *, step: int) -> None:
        import wandb

        if self._is_new(name, step):
            # Pass a file, because W&B would mistake an array of one row for a grey picture.
            with _as_file(name, image, step) as path:
                self._write({name: wandb.Image(path)}, step)

    def finish(self) -> None:
        if self.experiment is not None:
            self._save_record()
            # W&B shows a run that exits with 255 as killed.
            self.experiment.finish({"finished": 0, "failed": 1, "stopped": 255}[self.exit_status])
