"""Small modules, loaders and helpers that many tests share."""

import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.testing.data import Rows

ROOT = Path(__file__).parent.parent


def extended(*values, **options):
    """One variant of a test, left to `make test-extended`."""
    return pytest.param(*values, marks=pytest.mark.extended, **options)


def trainer(**options):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "seed": 0}
    quiet["enable_checkpointing"] = "default_root_dir" in options
    if "max_steps" not in options:
        quiet["max_epochs"] = 1
    return abreast.Trainer(**{**quiet, **options})


def rows(count, batch_size=4, **options):
    return DataLoader(Rows(count), batch_size=batch_size, **options)


class Linear(abreast.Module):
    """Records the micro-batches that it trains on."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = self.build()
        self.seen = []

    def build(self):
        return nn.Linear(6, 2)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch[2].tolist()))
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def plain_fit(module, loader, epochs=1):
    optimizer = module.configure_optimizers()
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            module.loss(batch).backward()
            optimizer.step()
    return module.state_dict()


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(actual, dict):
        actual, expected = dict(actual), dict(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def error_of(function, *args, **kwargs):
    """The message of the Abreast error that a call raises."""
    try:
        function(*args, **kwargs)
    except abreast.AbreastError as error:
        return str(error)
    raise AssertionError("No error was raised")


@contextmanager
def recorded_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # torch warns of its own code, in whichever test first imports its compiler.
        warnings.filterwarnings("ignore", "`torch.jit.script_method` is deprecated")
        yield messages
    messages += [str(warning.message) for warning in caught]


def write(path, text):
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def start(*arguments, cwd, env=None, python=sys.executable, gpus=False):
    """Start Python in a session of its own, so that all that it leaves behind can be found."""
    paths = [ROOT / "tests", ROOT / "src", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **(env or {})}
    if not gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.pop("OMP_NUM_THREADS", None)
    return subprocess.Popen(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # A shell makes its background jobs, and so these, ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(process, timeout=120):
    """The exit code and the output, having checked that no process of the job is left."""
    try:
        output, _ = process.communicate(timeout=timeout)
        deadline = time.monotonic() + 1
        while session_members(process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not session_members(process.pid), output
    except subprocess.TimeoutExpired as error:
        raise AssertionError(f"Still running after {timeout} s:\n{(error.output or b'').decode()}") from None
    finally:
        for pid in session_members(process.pid):
            os.kill(pid, 9)
    return process.returncode, output


def run(*arguments, cwd, **options):
    return finish(start(*arguments, cwd=cwd, **options))


def free_port():
    """Below the ports that the kernel gives to clients, one of which could take it or connect to itself on it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 29_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def session_members(session):
    members = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, own_session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(own_session) == session and state != "Z":
            members.append(int(path.parent.name))
    return members


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time"
        time.sleep(0.05)
