"""Installed copies, run outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from support import ROOT, Linear, recorded_warnings, rows, run, trainer, write

from abreast._compat import versions

TASK = """
    import torch
    import abreast

    print("running from", abreast.__file__)

    class Task(abreast.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(20, 2), batch_size=2)

        def training_step(self, batch, batch_idx):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
"""


def call(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent / "dist", source)
    return next((source.parent / "dist").glob("*.whl"))


def git_url(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in ("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot"):
        call("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.extended
def test_an_installed_copy_runs_a_job(tmp_path, package):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    # Borrows torch and pip. The borrowed folder's own .pth files, and so the editable checkout, are not read.
    write(packages / "borrowed.pth", os.linesep.join(site.getsitepackages()))
    call(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package(source),
    )
    shutil.rmtree(source)
    (work := tmp_path / "work").mkdir()
    write(work / "task.py", TASK)
    arguments = "fit", "--model=task.Task", "--trainer.devices=2", "--trainer.max_epochs=1"
    code, output = run(*arguments, cwd=work, python=tmp_path / "env/bin/abreast", env={"PYTHONPATH": ""})
    assert code == 0, output
    assert output.count(f"running from {packages}") == 2
    assert "Trained for 5 steps" in output
    assert Path(packages, "abreast/py.typed").exists()


@pytest.mark.parametrize(("version", "count"), [("2.9.1", 0), ("2.14.1+cu130", 0), ("2.16.0", 1), ("3.0.0a0+git1", 1)])
def test_a_torch_that_is_not_tested_is_warned_of_once(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    versions.warn_of_untested_torch.cache_clear()
    with recorded_warnings() as messages:
        for _ in range(2):
            trainer().validate(Linear(), rows(4))
    assert sum("tested with torch 2.9 to 2.14" in message for message in messages) == count
