"""Strategies that other packages add, the list of all, and engines that are not installed."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, error_of, run, trainer, write

from abreast.cli import main
from abreast.strategies import DDPStrategy, register, registry
from abreast.strategies.requirements import missing_package


@pytest.mark.extended
def test_the_example_plug_in_is_found_once_installed_and_passes_the_suite(tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "plugin")
    assert len((source / "abreast_ordered.py").read_text().splitlines()) < 100
    code, output = run("-m", "pip", "install", "--quiet", "--target", "site", source, cwd=tmp_path)
    assert code == 0, output
    shutil.copy(source / "test_ordered.py", tmp_path)
    command, environment = (
        [sys.executable, "-m", "pytest", "-q", "test_ordered.py"],
        os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    output = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200).stdout
    assert "13 passed" in output, output


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    # A back end registers its names only once, so not into the copy.
    for name in "deepspeed", "horovod", "xla":
        registry.import_backend(name)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    def make(package, entries, code):
        (folder := tmp_path / f"{package}-1.0.dist-info").mkdir()
        write(folder / "METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        write(folder / "entry_points.txt", f"[abreast.strategies]\n{entries}\n")
        write(tmp_path / f"{package}.py", code)
        monkeypatch.delitem(sys.modules, package, raising=False)

    return make


def test_an_entry_point_may_name_a_module_that_registers_presets(install):
    install(
        "presets", "tiny = presets", "from abreast.strategies import *\nregister('tiny', DDPStrategy, bucket_cap_mb=1)"
    )
    assert "Did you mean 'tiny'?" in error_of(trainer, strategy="tinny")
    assert "presets" not in sys.modules
    assert trainer(strategy="tiny").strategy.bucketing.cap_mb == 1


def test_a_broken_plug_in_harms_only_its_own_name(install, capsys):
    install("broken", "cracked = broken:Strategy", "import no_such_package")
    assert trainer(strategy="ddp").strategy.name == "ddp"
    assert "no_such_package" in error_of(trainer, strategy="cracked")
    main(["strategies"])
    listing = capsys.readouterr().out
    assert "cracked: cannot run: The plug-in" in listing
    assert "ddp: ready" in listing


def test_a_name_cannot_be_taken_twice(install):
    assert "is taken" in error_of(register, "fsdp", DDPStrategy)
    for package in "one", "two":
        install(package, f"same = {package}:Strategy", "")
    assert "Uninstall one" in error_of(trainer, strategy="same")


def test_the_list_has_every_name_with_its_options(capsys):
    main(["strategies"])
    listing = capsys.readouterr().out
    assert all(f"\n{name}: " in f"\n{listing}" for name in registry.names())
    assert "deepspeed_stage_3_offload: cannot run: deepspeed is not installed. Run: pip install" in listing
    assert "DeepSpeedStrategy(stage=3, offload_optimizer=True, offload_parameters=True" in listing


@pytest.mark.parametrize(
    ("options", "package"),
    [
        ({"strategy": "deepspeed_stage_2"}, "deepspeed"),
        ({"strategy": "horovod"}, "horovod"),
        ({"accelerator": "tpu", "devices": 8}, "torch-xla"),
    ],
)
def test_a_missing_engine_gives_one_line_with_the_install_command(options, package):
    message = error_of(trainer, **options)
    assert f"{package} is not installed" in message
    assert "pip install" in message
    assert "\n" not in message


def test_versions_are_compared_as_numbers():
    assert missing_package("torch", "2.9.0", "x") is None
    assert "older than 10.0" in missing_package("torch", "10.0", "x")
    assert "only versions below 2.9" in missing_package("torch", "1.0", "x", below="2.9")


def test_another_strategy_under_horovodrun_is_refused(monkeypatch):
    monkeypatch.setenv("HOROVOD_RANK", "0")
    assert "only strategy='horovod'" in error_of(trainer, strategy="ddp")
