"""Libraries that are built on Lightning, unchanged, on one process and on two."""

from pathlib import Path

import pytest
import torch
from support import assert_close, run

SCRIPTS = sorted(Path(__file__).with_name("lightning_libraries").glob("with_*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_one_process_and_two_give_the_same_weights_and_figures(tmp_path, script):
    for devices in 1, 2:
        (folder := tmp_path / str(devices)).mkdir()
        options = "--max-restarts", 0, "--trainer.devices", devices, "--trainer.micro_batches_per_step", 2
        command = "-m", "abreast", "run", "--replace-trainer", *options, script
        code, output = run(*command, cwd=folder, env={"RESULT": str(tmp_path / f"{devices}.pt")})
        assert (code, "replacing the loop" in output) == (0, True), output
    assert_close(torch.load("2.pt"), torch.load("1.pt"), 2e-6)
