"""The `abreast` command."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from support import Linear, assert_close, rows, run, write

import abreast
from abreast.cli import main

CONFIG = """\
# Café
model:
  class_path: test_cli.test_cli.Task
  init_args:
    lr: 5e-2
data:
  class_path: test_cli.test_cli.Data
trainer:
  accelerator: cpu
  global_batch_size: 8
  max_epochs: 2
"""


class Task(Linear):
    def __init__(self, lr: float = 0.1, width: int = 2):
        super().__init__()
        self.lr, self.width = lr, width

    def configure_model(self):
        if not hasattr(self, "last"):
            self.last = torch.nn.Linear(2, self.width)

    def loss(self, batch):
        return super().loss(batch) + self.last(batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Data(abreast.DataModule):
    def __init__(self, batch_size: int = 4):
        self.batch_size = batch_size

    def train_dataloader(self):
        return rows(21, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return rows(9, self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with torch.random.fork_rng():
        yield write(tmp_path / "job.yaml", CONFIG)


def last_metrics(folder):
    records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {name: value for record in records for name, value in record["metrics"].items()}


def exported(run):
    main(["export", f"runs/{run}", f"{run}.safetensors"])
    return load_file(f"{run}.safetensors")


def test_an_unseeded_run_resumes_with_the_data_that_its_seed_made():
    for steps in 2, 5:
        torch.seed()
        main(["fit", "-c", "job.yaml", "--ckpt_path=last", f"--trainer.max_steps={steps}"])
    main(["fit", "-c", "runs/run-001/config.yaml"])
    assert_close(exported("run-001"), exported("run-002"), 0)


def test_a_run_on_two_processes_is_repeated_on_one_from_its_saved_settings(tmp_path):
    code, output = run("-m", "abreast", "fit", "--config", "job.yaml", "--trainer.devices", "2", cwd=tmp_path)
    assert code == 0, output
    saved = yaml.safe_load(Path("runs/run-001/config.yaml").read_text())
    assert (saved["trainer"]["devices"], saved["model"]["init_args"]) == (2, {"lr": 0.05, "width": 2})
    assert f"seed {saved['trainer']['seed']}" in output
    main(["fit", "--config", "runs/run-001/config.yaml", "--trainer.devices=1"])
    assert_close(exported("run-002"), exported("run-001"))


def test_validate_test_and_predict_use_the_saved_weights():
    main(["fit", "-c", "job.yaml"])
    for command in "validate", "test", "predict":
        main([command, "-c", "job.yaml", "--ckpt_path", "last"])
    trained = last_metrics("runs/run-001")["val_loss"]
    assert last_metrics("runs/run-002") == {"val_loss": trained}
    assert last_metrics("runs/run-003") == {"test_loss": trained}
    weights = exported("run-001")
    expected = [batch[0] @ weights["net.weight"].T + weights["net.bias"] for batch in rows(9)]
    assert_close(torch.load("runs/run-004/predictions.pt"), expected)


def mistake(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert ended.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--trainer.strategy dddp", "Did you mean 'ddp'?"),
        ("--trainer.devcies 2", "Did you mean 'trainer.devices'?"),
        ("--devices 2", "Did you mean 'trainer.devices'?"),
        ("--trainer.accelerator cpuu", "Did you mean 'cpu'?"),
        ("--trainer.devices two", "Use a number such as 2"),
        ("--trainer.max_steps many", "trainer.max_steps must be int, not 'many'"),
        ("--data.batch_size 3", "Try global_batch_size=6 or 9"),
        ("--model.widht 2", "Did you mean 'width'?"),
        ("--model test_cli.test_cli.Tsak", "Did you mean 'Task'?"),
        ("--model nowhere.Task", "cannot import 'nowhere'"),
        ("--trainer.strategy=context --trainer.strategy.fsdp=true", "--trainer.strategy ContextParallelStrategy."),
        ("--trainer.callbacks+=EarlyStoping", "Did you mean 'EarlyStopping'?"),
        ("--trainer.callbacks+=EarlyStopping", "monitor"),
        ("--weights_only true", "needs a ckpt_path"),
        ("--config absent.yaml", "absent.yaml: No such file"),
        ("other.yaml", "--config FILE"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, words):
    assert words in mistake(capsys, "fit", "--config", "job.yaml", *arguments.split())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("max_epochs", "max_epoch", "Did you mean 'trainer.max_epochs'?"),
        ("trainer:", "trainr:", "Did you mean 'trainer"),
        ("lr:", "lrr:", "Did you mean 'lr'?"),
        ("  max_epochs", "\tmax_epochs", "line 11"),
        ("  max_epochs", "trainer:\n  max_epochs", "'trainer' twice, on lines 8 and 11"),
        (CONFIG, "", "No model is given"),
    ],
)
def test_a_mistake_in_the_file_gets_one_line(capsys, config, old, new, words):
    write(config, CONFIG.replace(old, new))
    assert words in mistake(capsys, "fit", "--config", "job.yaml")


def test_weights_of_another_model_and_a_misspelt_command(capsys):
    main(["fit", "-c", "job.yaml"])
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        main(["test", "-c", "job.yaml", "--ckpt_path=last", "--model.width=3"])
    assert "last.weight has the shape" in capsys.readouterr().err
    assert "Did you mean 'predict'?" in mistake(capsys, "predcit")


def test_a_mistake_that_every_rank_finds_is_one_line(tmp_path):
    code, output = run(
        "-m", "abreast", "fit", "-c", "job.yaml", "--trainer.devices=3", "--data.batch_size=3", cwd=tmp_path
    )
    assert code == 2
    assert len(output.splitlines()) == 1, output


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.encode("utf-16-le"),
        CONFIG.replace("\n", "\r\n").encode("cp1252"),
        CONFIG.replace("\n", " \t\n\n").rstrip().encode(),
        CONFIG.replace("  ", "\xa0\xa0").encode(),
    ],
    ids=["byte_order_mark", "utf16", "utf16_unmarked", "windows_1252", "trailing_blanks", "pasted_indentation"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(capsys, config, content):
    def resolved():
        with pytest.raises(SystemExit, match="0"):
            main(["fit", "--config", "job.yaml", "--print_config"])
        return capsys.readouterr().out

    clean = resolved()
    config.write_bytes(content)
    assert resolved() == clean
    assert "lr: 0.05" in clean


def test_help_does_not_import_torch(tmp_path):
    script = "import sys; from abreast.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    code, output = run("-c", script, cwd=tmp_path)
    assert code == 0
    assert "predict" in output
