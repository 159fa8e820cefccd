"""The examples and the README's code, run as a user runs them."""

import re

import pytest
from support import ROOT, run, write


def output_of(*arguments, cwd):
    code, output = run(*arguments, cwd=cwd)
    assert code == 0, output
    return output


def in_table(name, output):
    return float(re.findall(rf"^ {name} +\| +(\S+)", output, re.MULTILINE)[-1])


@pytest.mark.extended
def test_digits(tmp_path):
    assert in_table("test_accuracy", output_of(ROOT / "examples/digits.py", cwd=tmp_path)) > 0.95


@pytest.mark.extended
def test_digits_from_the_command_line(tmp_path):
    arguments = "fit", "--config", "examples/digits.yaml", "--trainer.default_root_dir", tmp_path
    assert in_table("val_accuracy", output_of("-m", "abreast", *arguments, cwd=ROOT)) > 0.93


@pytest.mark.extended
def test_gan(tmp_path):
    assert 1.7 < in_table("radius", output_of(ROOT / "examples/gan.py", cwd=tmp_path)) < 2.3


def test_the_demo(tmp_path):
    output = output_of(ROOT / "examples/tiny_gpt.py", "--steps", "40", cwd=tmp_path)
    assert in_table("val_loss", output) < 3
    assert "Sample: The function " in output
    alone, moved = re.findall(r"^  \d process.*: +([0-9a-f]{64})$", output, re.MULTILINE)
    assert alone == moved
    assert "resuming at step 20" in output


@pytest.mark.extended
def test_the_contrastive_example_matches_one_big_batch(tmp_path):
    script = ROOT / "examples/contrastive.py"
    in_parts, at_once = (output_of(script, *flags, cwd=tmp_path) for flags in ([], ["--devices=1", "--batch-size=256"]))
    assert in_table("loss", in_parts) == pytest.approx(in_table("loss", at_once), abs=1e-3)
    assert in_table("matched", in_parts) > 0.85


def test_the_readmes_script(tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    output = output_of(write(tmp_path / "train.py", script), cwd=tmp_path)
    assert "global batch 64 = 16 × 2 ranks × 2" in output
    assert in_table("val_loss", output) < 0.05
