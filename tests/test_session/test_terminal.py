"""What a user sees."""

import contextlib
import io
import os
import pty
import re
import sys
import warnings

import pytest
from support import Linear, rows, trainer

from abreast.testing import run_ranks

NAME = "[bold]a/b[/oops] :smile:"


class Talkative(Linear):
    def validation_step(self, batch, batch_idx):
        warnings.warn("every rank says this", stacklevel=1)
        if self.global_rank == 1:
            warnings.warn("rank 1 says this", stacklevel=1)
        self.log(NAME, 0.25, prog_bar=True)


def fit_aloud(options=None):
    run = trainer(enable_progress_bar=True, **{"global_batch_size": 64, "max_epochs": 2, **(options or {})})
    run.fit(Talkative(), rows(200, batch_size=16), rows(16))


def piped(options=None):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        fit_aloud(options)
    return output.getvalue()


def test_piped_output_is_plain_lines_and_says_each_thing_once():
    first, second = run_ranks(piped, 2)
    lines = first.splitlines()
    assert re.sub(r" \(auto: needs 1 kB of [\d.]+ GB\)", "", lines[0], count=1) == (
        "abreast: ddp on 2 CPU processes | 32-true | global batch 64 = 16 × 2 ranks × 2 | 8 steps (4 an epoch) | seed 0"
    )
    assert re.fullmatch(r"epoch 0: 1/8  [\d.]+ steps/s  \d:\d\d:\d\d left  loss [\d.]+", lines[1])
    assert f"epoch 1, step 8, validation: {NAME} 0.25" in lines
    assert re.search(rf"Trained for 8 steps in .*\n.*metric.*\n.*\n loss .*\n {re.escape(NAME)} +\| +0.25", first)
    assert not re.search(r"[\x1b\r]", first)
    assert "epoch" not in second
    for warning in "every rank says this", "rank 1 says this":
        assert (first + second).count(f"UserWarning: {warning}") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strategy": "dp"}, "global batch 64 = 16 × 1 rank × 4, each batch cut in 2 | 8 steps"),
        ({"global_batch_size": None, "max_steps": 3}, "global batch 32 = 16 × 2 ranks × 1 | 3 steps (7 an epoch)"),
    ],
)
def test_the_plan_line(options, words):
    assert words in run_ranks(piped, 2, options)[0]


def on_a_terminal():
    reader, writer = pty.openpty()
    os.environ.update(TERM="xterm", COLUMNS="140")
    with open(writer, "w", encoding="utf-8") as terminal, contextlib.redirect_stdout(terminal):
        fit_aloud()
        assert sys.stdout is terminal
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(reader, 65536):
            shown += chunk
    return shown.decode()


def test_a_terminal_gets_a_bar():
    (shown,) = run_ranks(on_a_terminal, 1)
    assert re.search(r"epoch 0 .*━.* \d/8  [\d.]+ steps/s  \d:\d\d:\d\d left  loss [\d.]+", shown)
    assert NAME in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
