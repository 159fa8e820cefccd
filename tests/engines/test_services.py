"""What TensorBoard, MLflow and Weights & Biases have written, offline, read back by their own libraries."""

import html
import io
import json
import os
import signal
import struct
import urllib.request
from pathlib import Path

import mlflow
import numpy as np
import pytest
from lightning_scripts import classifier, fit
from logged import IMAGE, PIXELS, TEXT, Talkative, crash_and_resume, end_in_each_way
from PIL import Image
from support import free_port, recorded_warnings, rows, run, start, trainer, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import abreast.lightning as L
from abreast.loggers import CSVLogger, MLflowLogger, TensorBoardLogger, WandbLogger

EACH_ONCE = [(step, step) for step in range(1, 9)]
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def pixels_in(file):
    return np.asarray(Image.open(file)).tolist()


def test_the_file_loggers_images_are_real_pngs():
    crash_and_resume(CSVLogger)
    assert pixels_in("runs/run-001/images/picture-00000006.png") == PIXELS


def test_tensorboard():
    job = crash_and_resume(TensorBoardLogger)
    events = EventAccumulator("runs/run-001").Reload()
    assert [(each.step, each.value) for each in events.Scalars("step_now")] == EACH_ONCE
    assert events.Scalars("val_loss")[-1].value == pytest.approx(job.callback_metrics["val_loss"])
    settings, sample = (events.Tensors(f"{name}/text_summary") for name in ("settings", "sample"))
    assert json.loads(settings[0].tensor_proto.string_val[0])["max_steps"] == 8
    assert sample[-1].tensor_proto.string_val[0].decode() == "    " + TEXT.replace("\n", "\n    ")
    assert [each.step for each in events.Images("picture")] == [3, 6]
    assert pixels_in(io.BytesIO(events.Images("picture")[0].encoded_image_string)) == PIXELS


def test_mlflow(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    crash_and_resume(lambda: MLflowLogger(tracking_uri=uri))
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("abreast").experiment_id])
    history = client.get_metric_history(run.info.run_id, "step_now")
    assert sorted((each.step, each.value) for each in history) == EACH_ONCE
    assert (run.data.params["max_steps"], run.info.status) == ("8", "FINISHED")
    files = Path(client.download_artifacts(run.info.run_id, ""))
    assert (files / "texts/sample-00000006.txt").read_text(encoding="utf-8") == TEXT
    assert pixels_in(files / "images/picture-00000003.png") == PIXELS


@pytest.mark.parametrize("kind", [MLflowLogger, L.loggers.MLFlowLogger])
def test_mlflow_shows_how_a_run_has_ended(tmp_path, kind):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    end_in_each_way(lambda: kind("ends", tracking_uri=uri))
    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("ends").experiment_id], order_by=["start_time"])
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED", "KILLED"]


class Server:
    """MLflow's own tracking server, on loopback."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        store = f"--backend-store-uri=sqlite:///{self.folder}/server.db", f"--artifacts-destination={self.folder}/files"
        address = "--host=127.0.0.1", f"--port={self.port}"
        options = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = start("-m", "mlflow", "server", *store, *address, "--workers=1", cwd=self.folder, env=options)
        wait_until(self.answers)

    def answers(self):
        assert self.process.poll() is None, self.process.stdout.read()
        try:
            return urllib.request.urlopen(f"{self.uri}/health", timeout=1).status == 200
        except OSError:
            return False

    def stop(self):
        if self.process is not None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
        self.process = None


@pytest.mark.parametrize("down_from", [0, 3])
def test_training_goes_on_while_the_mlflow_server_is_down_and_nothing_is_lost(tmp_path, down_from):
    server = Server(tmp_path)

    class Outage(Talkative):
        """The server comes back only if training gets on without it."""

        def on_update_end(self):
            super().on_update_end()
            if self.global_step == down_from:
                server.stop()
            if self.global_step == 7:
                server.start()

    try:
        if down_from:
            server.start()
        with recorded_warnings() as messages:
            trainer(logger=(logger := MLflowLogger(tracking_uri=server.uri)), max_steps=8, log_every_n_steps=1).fit(
                Outage(), rows(40)
            )
        client = mlflow.MlflowClient(server.uri)
        wait_until(lambda: logger.run_id and client.get_run(logger.run_id).info.status == "FINISHED")
        history = client.get_metric_history(logger.run_id, "step_now")
        assert sorted((each.step, each.value) for each in history) == EACH_ONCE
        assert len(client.list_artifacts(logger.run_id, "texts")) == 2
        assert not [message for message in messages if "failed" in message or "background" in message]
    finally:
        server.stop()


def test_a_run_ends_though_the_mlflow_server_never_answers(tmp_path):
    script = f"""if True:
        from abreast.loggers import MLflowLogger
        from support import Linear, rows, trainer
        trainer(logger=MLflowLogger(tracking_uri="{Server(tmp_path).uri}"), log_every_n_steps=1).fit(Linear(), rows(40))
    """
    code, output = run("-c", script, cwd=tmp_path)
    assert code == 0, output
    assert "Its last 13 record(s) are lost" in output


def records_in(folder):
    """Its file is a LevelDB log of protocol buffers, after a header of its own."""
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        content, place, parts = path.read_bytes(), _HEADER, b""
        while place + _HEADER <= len(content):
            if (left := -place % _BLOCK) and left < _HEADER:
                place += left
                continue
            _, size, kind = struct.unpack_from("<IHB", content, place)
            parts, place = parts + content[place + _HEADER : place + _HEADER + size], place + _HEADER + size
            if kind in (1, 4):
                yield Record.FromString(parts)
                parts = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_weights_and_biases():
    crash_and_resume(lambda: WandbLogger("tests", offline=True))
    records = list(records_in("runs/run-001"))
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [(row["global_step"], row["step_now"]) for row in history if "step_now" in row] == EACH_ONCE
    runs = [record.run for record in records if record.HasField("run")]
    assert (len({run.run_id for run in runs}), as_dict(runs[0].config.update)["max_steps"]) == (1, 8)
    assert [row["global_step"] for row in history if any(key.startswith("picture") for key in row)] == [3, 6]
    assert html.escape(TEXT) in next(Path("runs").rglob("sample*.html")).read_text(encoding="utf-8")
    assert pixels_in(next(Path("runs").rglob("media/images/picture*.png"))) == PIXELS


def test_weights_and_biases_shows_how_a_run_has_ended():
    end_in_each_way(lambda: WandbLogger("tests", offline=True))
    exits = [r.exit.exit_code for run in sorted(Path("runs").iterdir()) for r in records_in(run) if r.HasField("exit")]
    assert exits == [0, 1, 255]


def test_lightnings_loggers(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    board, flow = L.loggers.TensorBoardLogger("board"), L.loggers.MLFlowLogger(tracking_uri=uri, save_dir="flow")
    weights = L.loggers.WandbLogger(save_dir="weights", offline=True)
    weights.experiment.config.update({"note": "early"})

    def log_others(trainer, module):
        module.logger.experiment.add_scalar("own", 7, 0)
        trainer.log_text("sample", TEXT)
        trainer.log_image("picture", IMAGE)

    own = L.callbacks.LambdaCallback(on_fit_end=log_others)
    trainer, _ = fit("abreast.lightning", classifier, logger=[board, flow, weights], callbacks=lambda _: [own])
    expected = pytest.approx(trainer.callback_metrics["val_loss"].item())
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    assert (events.Scalars("val_loss")[-1].value, events.Scalars("own")[0].value) == (expected, 7)
    data = mlflow.MlflowClient(uri).get_run(flow.run_id).data
    assert (data.metrics["val_loss"], data.params["width"]) == (expected, "5")
    records = list(records_in(weights.log_dir))
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["note"], config["width"]) == ("early", 5)
    assert as_dict(item for record in records for item in record.history.item)["val_loss"] == expected
    files = Path(mlflow.MlflowClient(uri).download_artifacts(flow.run_id, ""))
    on_board = io.BytesIO(events.Images("picture")[0].encoded_image_string)
    pictures = on_board, next(files.glob("images/*.png")), next(Path("weights").rglob("media/images/picture*.png"))
    assert list(map(pixels_in, pictures)) == [PIXELS] * 3
    assert next(files.glob("texts/*.txt")).read_text(encoding="utf-8") == TEXT
