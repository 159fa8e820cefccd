"""Output that fails, a closed terminal, a temporary folder that is gone, and stuck loader workers."""

import contextlib
import multiprocessing
import os
import pty
import signal
import sys
import tempfile
import threading
import time

import pytest
import torch
from resuming import steps_saved
from support import Linear, error_of, finish, free_port, rows, start, trainer, wait_until, write
from torch.utils.data import DataLoader, IterableDataset

from abreast.callbacks import Callback
from abreast.distributed.watchdog import watch
from abreast.testing.data import Rows


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def closed_terminal():
    controller, terminal = pty.openpty()
    stream = open(terminal, "w")  # noqa: SIM115
    os.close(controller)
    return stream


def closed_stream():
    with open(os.devnull, "w") as stream:
        return stream


STREAMS = {
    "broken pipe": broken_pipe,
    "closed terminal": closed_terminal,
    "full disk": lambda: open("/dev/full", "w"),  # noqa: SIM115
    "ASCII only": lambda: open(os.devnull, "w", encoding="ascii"),  # noqa: SIM115
    "closed": closed_stream,
    "none": lambda: None,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_output_that_fails_does_not_end_a_run(tmp_path, kind):
    stream = STREAMS[kind]()
    is_open = stream is not None and not stream.closed

    class Printing(Linear):
        def on_update_end(self):
            print("é" * 10_000, flush=True)
            sys.stderr.writelines(["a line\n"])
            sys.stdout.buffer.write(b"bytes" * 10_000)
            if is_open:
                print("through an earlier reference", file=stream, flush=True)

    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        trainer(default_root_dir=tmp_path, enable_progress_bar=True).fit(Printing(), rows(12), rows(4))
        assert sys.stdout is sys.stderr is stream
    assert steps_saved(tmp_path) == [3]
    if is_open:
        assert "write" not in vars(stream)
        with stream:
            print("the script goes on", file=stream)


def test_a_pipe_that_broke_during_a_silent_call_does_not_end_the_script():
    with broken_pipe() as stream, contextlib.redirect_stdout(stream):
        trainer().validate(Linear(), rows(4))
        print("the script goes on", flush=True)


def test_a_log_file_that_is_full_does_not_silence_the_terminal(tmp_path):
    class Tee:
        def write(self, text):
            terminal.write(text)
            os.write(log.fileno(), text.encode())

        def __getattr__(self, name):
            return getattr(terminal, name)

    with open("terminal", "w") as terminal, open("/dev/full", "w") as log, contextlib.redirect_stdout(Tee()):
        trainer(enable_progress_bar=True).fit(Linear(), rows(4))
    assert "Trained for 1 steps" in (tmp_path / "terminal").read_text()


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "the script's own"])
def test_sighup_is_left_alone_where_the_script_has_set_it(handler):
    class HungUp(Linear):
        def on_update_end(self):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, handler)
    try:
        trainer().fit(model := HungUp(), rows(12))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert len(model.seen) == 3


SCRIPT = """
    import os, pathlib, shutil, sys, tempfile, time
    from support import Linear, rows, trainer

    class Task(Linear):
        def on_train_start(self):
            self.temporary = tempfile.gettempdir()

        def on_update_end(self):
            print("step", self.global_step, flush=True)
            if self.global_step == 1 and self.global_rank == 0:
                shutil.rmtree(self.temporary)
                # Nothing can be created there any more, as on a full disk.
                pathlib.Path(self.temporary).touch()
            if self.global_step == 5:
                pathlib.Path("waiting").touch()
                while not os.path.exists("go"):
                    time.sleep(0.02)

    options = {"max_epochs": 10**6, "global_batch_size": 8, "hang_timeout": 30, "enable_progress_bar": True}
    job = trainer(devices=int(sys.argv[1]), launcher=sys.argv[2], default_root_dir=".", **options)
    try:
        job.fit(Task(), rows(16, num_workers=1))
    except SystemExit:
        print("the script goes on", flush=True)
        pathlib.Path("caught").touch()
        raise
"""
TORCHRUN = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"
JOBS = {
    "alone": ((), 1, "auto", signal.SIGINT, 130),
    "own": ((), 2, "auto", signal.SIGHUP, 143),
    "spawn": ((), 2, "spawn", signal.SIGHUP, 143),
    "agent": (("-m", "abreast", "run"), 2, "auto", signal.SIGHUP, 143),
    "torchrun": (TORCHRUN, 2, "auto", signal.SIGTERM, None),
}


@pytest.mark.extended
@pytest.mark.parametrize("name", JOBS)
def test_a_job_without_its_temporary_folder_and_its_output_trains_on_and_saves_at_a_signal(tmp_path, name):
    command, devices, launcher, signum, expected = JOBS[name]
    port = [f"--master-port={free_port()}"] if name == "torchrun" else []
    (temporary := tmp_path / "tmp").mkdir()
    script = write(tmp_path / "train.py", SCRIPT)
    # As the test's own runner may be under nohup.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    process = start(*command, *port, script, devices, launcher, cwd=tmp_path, env={"TMPDIR": str(temporary)})
    signal.signal(signal.SIGHUP, before)
    try:
        wait_until(lambda: (tmp_path / "waiting").exists() or process.poll() is not None)
        process.stdout.close()
        process.stdout = None
        os.killpg(process.pid, signum)
        time.sleep(0.5)
        (tmp_path / "go").touch()
    finally:
        code, _ = finish(process, timeout=60)
    assert expected in (None, code)
    assert steps_saved(tmp_path) in ([4, 5], [4, 6])
    assert (tmp_path / "caught").exists()


@pytest.mark.extended
def test_a_signal_saves_a_run_that_waits_for_a_paused_reader(tmp_path):
    script = """
        import pathlib
        from support import Linear, rows, trainer

        class Task(Linear):
            def on_update_end(self):
                pathlib.Path("printing").touch()
                print("x" * 10**6)

        trainer(default_root_dir=".").fit(Task(), rows(40))
    """
    process = start(write(tmp_path / "train.py", script), cwd=tmp_path)
    try:
        wait_until((tmp_path / "printing").exists)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        process.wait(30)
    finally:
        code, _ = finish(process)
    assert (code, steps_saved(tmp_path)) == (130, [1])


def test_workers_that_the_users_iterable_starts_need_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", None)
    assert len(trainer(hang_timeout=10).predict(Linear(), Wrapped(rows(8, num_workers=1)))) == 2


class StuckRows(Rows):
    def __getitem__(self, index):
        time.sleep(1000 * (index >= 4))
        return super().__getitem__(index)


class StuckStream(IterableDataset):
    def __iter__(self):
        return (StuckRows(32)[index] for index in range(32))


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


LOADERS = {
    "indexed": lambda: DataLoader(StuckRows(32), 4, num_workers=2),
    "persistent": lambda: DataLoader(StuckRows(32), 4, num_workers=2, persistent_workers=True),
    "stream": lambda: DataLoader(StuckStream(), 4, num_workers=2),
    "the user's iterable": lambda: Wrapped(DataLoader(StuckRows(32), 4, num_workers=2)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_stuck_workers_end_a_lone_call_with_an_error_and_are_gone(kind):
    others = set(multiprocessing.active_children())
    job = trainer(hang_timeout=0.5)
    # As in a shell's background job.
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        message = error_of(job.validate if kind == "persistent" else job.fit, Linear(), LOADERS[kind]())
    finally:
        signal.signal(signal.SIGINT, before)
    assert "has been loading a batch" in message
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.extended
def test_a_lone_call_may_unwind_slowly_and_run_in_a_thread():
    class Slow(Callback):
        def on_exception(self, trainer, module, error):
            time.sleep(8)

    def fit():
        messages.append(error_of(trainer(hang_timeout=0.5, callbacks=Slow()).fit, Linear(), LOADERS["indexed"]()))

    messages = []
    (thread := threading.Thread(target=fit, daemon=True)).start()
    thread.join(60)
    assert ["The job is stuck" in message for message in messages] == [True]


def test_an_interrupt_that_the_users_code_swallows_comes_again(monkeypatch):
    class Retrying(Linear):
        def loss(self, batch):
            with contextlib.suppress(BaseException):
                time.sleep(1000)
            time.sleep(1000)
            return torch.zeros(())

    monkeypatch.setattr(watch, "_UNWIND_SECONDS", 0)
    assert "has been in training_step" in error_of(trainer(hang_timeout=0.3).fit, Retrying(), rows(4))
