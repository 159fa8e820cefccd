"""The options of `abreast run --replace-trainer`, which need none of the libraries."""

from pathlib import Path

import pytest
from support import run, write

import abreast
from abreast.cli import main
from abreast.integrations.messages import exchange
from abreast.testing import run_ranks


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer.devices 2", "--trainer.devices is for --replace-trainer"),
        ("--replace-trainer --trainer.devises 2", "Did you mean 'devices'"),
        ("--replace-trainer --trainer.strategy fdsp", "Did you mean 'fsdp'"),
        ("--replace-trainer --trainer.global_batch_size 0", "global_batch_size"),
        ("--trainer.devices --replace-trainer", "--trainer.devices needs a value"),
    ],
)
def test_a_mistake_is_reported_before_the_script_starts(capsys, flags, message):
    script = write(Path("train.py"), "open('started', 'w')")
    with pytest.raises(SystemExit, match="2"):
        main(["run", *flags.split(), str(script)])
    assert message in capsys.readouterr().err
    assert not Path("started").exists()


SCRIPT = """
    import sys, abreast, torch

    options = abreast.replace_trainer(devices=4, max_steps=7).options
    drawn = torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(5)))
    imported = [name for name in ("lightning", "transformers") if name in sys.modules]
    print(sys.argv[1:], sorted(options.items()), drawn, imported)
"""


def test_the_command_line_wins_and_the_script_keeps_its_arguments(tmp_path):
    command = "-m", "abreast", "run", "--replace-trainer", "--trainer.devices=2", "--trainer.seed", 5
    code, output = run(*command, write(tmp_path / "train.py", SCRIPT), "--trainer.devices", 3, cwd=tmp_path)
    assert code == 0, output
    assert "['--trainer.devices', '3'] [('devices', 2), ('max_steps', 7), ('seed', 5)] True []" in output


SIZES = 0, 4000, *range(4060, 4090), 100_000


def exchanged():
    with abreast.Session(accelerator="cpu", logger=False) as session:
        return [exchange(session.comm, b"x" * size * session.global_rank) for size in SIZES]


def test_values_of_any_size_are_exchanged():
    assert run_ranks(exchanged, 2) == [[[b"", b"x" * size] for size in SIZES]] * 2
