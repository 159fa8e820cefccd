"""The loggers that write plain files, and the report that is made from them."""

import csv
import html
import json
import sqlite3
import threading
from pathlib import Path

import pytest
from logged import ODD_NAME, TEXT, crash_and_resume, end_in_each_way, troubled
from support import Linear, recorded_warnings, rows, trainer, wait_until

import abreast.lightning as L
from abreast.cli import main
from abreast.loggers import CSVLogger, JSONLinesLogger, Logger
from abreast.session.output import loggers as watcher
from abreast.testing import run_ranks

RUN = Path("runs/run-001")


def table(name):
    with (RUN / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_json_lines_have_each_step_once():
    job = crash_and_resume(JSONLinesLogger)
    metrics, texts = ([*map(json.loads, (RUN / f"{n}.jsonl").read_text().splitlines())] for n in ("metrics", "texts"))
    assert [line["metrics"]["step_now"] for line in metrics if line["span"] == "steps"] == list(range(1, 9))
    assert [line["metrics"] for line in metrics if line["span"] == "validation"] == [
        {"val_loss": job.callback_metrics["val_loss"]}
    ]
    assert texts == [{"step": step, "name": "sample", "text": TEXT} for step in (3, 6)]
    assert json.loads((RUN / "settings.json").read_text())["max_steps"] == 8
    assert sorted(path.name for path in (RUN / "images").iterdir()) == ["picture-00000003.png", "picture-00000006.png"]


def test_csv_has_each_step_once_and_no_formula():
    crash_and_resume(CSVLogger)
    metrics = table("metrics.csv")
    assert [float(row["step_now"]) for row in metrics if row["span"] == "steps"] == list(range(1, 9))
    assert list(metrics[0]) == ["step", "epoch", "span", "step_now", f"'{ODD_NAME}", "loss", "val_loss"]
    assert table("texts.csv") == [{"step": step, "name": "sample", "text": f"'{TEXT}"} for step in "36"]
    main(["report"])
    assert "<figcaption>val_loss</figcaption>" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", ["start", "log_metrics", "finish"])
def test_a_logger_that_fails_warns_and_the_others_go_on(method):
    def fail(*args, **kwargs):
        raise ConnectionError("The server is down")

    broken = type("Broken", (Logger,), {"log_metrics": lambda *args, **kwargs: None} | {method: fail})()
    with recorded_warnings() as messages:
        trainer(logger=[broken, CSVLogger()], log_every_n_steps=1).fit(Linear(), rows(12))
    assert [message.partition(",")[0] for message in messages] == [f"Broken.{method} failed"]
    assert [row["step"] for row in table("metrics.csv")] == list("1233")


def test_a_logger_that_stalls_goes_on_in_the_background_and_loses_nothing(monkeypatch):
    for name in "PATIENCE_SECONDS", "_CATCH_UP_SECONDS":
        monkeypatch.setattr(watcher, name, 0.2)
    answers, records = threading.Event(), []

    class Stalled(Logger):
        def log_metrics(self, metrics, *, step, epoch, span):
            answers.wait()
            records.append(step)

        def finish(self):
            records.append(self.exit_status)

    with recorded_warnings() as messages:
        (job := trainer(logger=Stalled(), log_every_n_steps=1)).fit(Linear(), rows(12))
    assert (job.global_step, records) == (3, [])
    assert "now called in the background" in messages[0]
    assert "Its last 5 record(s)" in messages[1]
    answers.set()
    wait_until(lambda: records == [1, 2, 3, 3, "finished"], 10)


def test_a_logger_is_called_on_the_thread_that_made_it():
    class InSQLite(Logger):
        database = sqlite3.connect(":memory:")
        database.execute("create table steps (step)")

        def log_metrics(self, metrics, *, step, epoch, span):
            self.database.execute("insert into steps values (?)", [step])

    trainer(logger=InSQLite(), log_every_n_steps=1).fit(Linear(), rows(8))
    assert InSQLite.database.execute("select * from steps").fetchall() == [(1,), (2,), (2,)]


def test_loggers_learn_how_the_call_has_ended():
    ends = []

    class Ours(CSVLogger):
        def finish(self):
            ends.append(self.exit_status)

    class Lightnings(L.loggers.DummyLogger):
        def finalize(self, status):
            ends.append(status)

    end_in_each_way(lambda: [Ours(), Lightnings()])
    assert ends == ["finished", "success", "failed", "failed", "stopped", "failed"]


@pytest.mark.parametrize(
    ("trouble", "words"), [("straggler", "Rank 1 is a straggler"), ("loader", "starves rank 0, 1")]
)
def test_the_report_names_what_held_a_run_up(tmp_path, trouble, words):
    run_ranks(troubled, 2, tmp_path, trouble)
    main(["report", "runs/run-001", "--out", "page.html"])
    body = Path("page.html").read_text(encoding="utf-8").rpartition("</head>")[2]
    for part in words, "Ended by a signal", "Restarted: ddp on 2 rank(s)", "Skipped a step", "step-00000006", "seed":
        assert part in body
    assert html.escape(ODD_NAME) in body
    assert ODD_NAME not in body


def test_a_report_on_nothing_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "absent"])
    assert capsys.readouterr().err == "abreast: error: There is no run in absent. Name a folder such as runs/run-001.\n"
