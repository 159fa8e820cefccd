"""Real pretrained models from the hub, through the real command, on 2 processes."""

import filecmp
import json

import pytest
import sacrebleu
import torch
import tuning
from rouge_score.rouge_scorer import RougeScorer
from support import ROOT, finish, start
from test_project.test_docs import blocks_in, shell

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]


def tune(folder, task, model, data, *flags):
    files = [ROOT / "examples/data" / f"{data}-{split}.jsonl" for split in ("train", "val")]
    arguments = task, "--model", model, "--train", files[0], "--val", files[1], "--out", "tuned", "--batch_size", 2
    command = start(
        "-m", "abreast", "finetune", *arguments, "--trainer.devices=2", "--trainer.max_steps=3", *flags, cwd=folder
    )
    code, output = finish(command, timeout=500)
    assert (code, output.count("ddp on 2 CPU processes") + output.count("fsdp on 2 CPU processes")) == (0, 1), output
    rows = [json.loads(line) for line in files[1].read_text(encoding="utf-8").splitlines()]
    return tuning.metrics_in(folder / "tuned"), tuning.load(task, folder / "tuned/model"), rows


@torch.no_grad()
def test_distilgpt2(tmp_path):
    metrics, tuned, rows = tune(tmp_path, "causal-lm", "distilbert/distilgpt2", "notes")
    assert metrics["val_loss"] == pytest.approx(tuning.mean_loss("causal-lm", *tuned, rows).item(), abs=1e-4)
    assert metrics["val_loss"] < tuning.mean_loss("causal-lm", *tuning.load("causal-lm", "distilbert/distilgpt2"), rows)


def test_an_exact_run_writes_the_same_file_from_one_rank_and_from_two(tmp_path):
    data = ROOT / "examples/data/notes-train.jsonl"
    for devices in 1, 2:
        flags = (
            "--trainer.exact",
            "true",
            "--trainer.devices",
            devices,
            "--trainer.global_batch_size=6",
            "--trainer.max_steps=3",
        )
        arguments = "--model", "distilbert/distilgpt2", "--train", data, "--out", devices, "--batch_size", 2
        code, output = finish(start("-m", "abreast", "finetune", "causal-lm", *arguments, *flags, cwd=tmp_path), 280)
        assert (code, "32-true, exact" in output) == (0, True), output
    assert filecmp.cmp(tmp_path / "1/model/model.safetensors", tmp_path / "2/model/model.safetensors", shallow=False)


@torch.no_grad()
def test_t5_small(tmp_path):
    prefix = "translate English to German: "
    flags = "--prefix", prefix, "--max_target_length=32", "--trainer.strategy=fsdp"
    metrics, tuned, rows = tune(tmp_path, "seq2seq", "google-t5/t5-small", "german", *flags)
    assert metrics["val_loss"] == pytest.approx(tuning.mean_loss("seq2seq", *tuned, rows, prefix).item(), abs=1e-4)
    predictions, targets = tuning.generated(*tuned, rows, 32, prefix), [row["target"] for row in rows]
    assert [row["prediction"] for row in tuning.predictions_in(tmp_path / "tuned")] == predictions
    assert metrics["val_bleu"] == pytest.approx(sacrebleu.corpus_bleu(predictions, [targets]).score)
    scores = map(RougeScorer(["rougeL"], use_stemmer=True).score, targets, predictions)
    assert metrics["val_rougeL"] == pytest.approx(100 * sum(each["rougeL"].fmeasure for each in scores) / len(rows))
    assert metrics["val_bleu"] > 30


def test_the_guide_leads_from_tool_calls_to_a_qlora_model_that_answers(tmp_path):
    blocks = blocks_in(ROOT / "docs/guides/fine-tuning.md")
    command, script = (next(code for _, code in blocks if words in code) for words in ("--quantise", "pipeline("))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "ask.py").write_text(script, encoding="utf-8")
    assert script.rpartition("# ")[2] in shell(f"{command}python ask.py", tmp_path)
