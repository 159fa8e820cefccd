"""The real transformers and TRL under `replace_trainer`, against their own loop in one process."""

import os
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
import transformers_jobs as jobs
from support import assert_close, error_of, run

import abreast
from abreast.testing import preload, run_ranks

preload("transformers_jobs")
DETERMINISTIC = jobs.subclass, jobs.language_model, jobs.seq2seq, jobs.sft, jobs.dpo, jobs.reward
RANDOM = jobs.noisy, jobs.grpo, jobs.grpo_at_each_step


@pytest.fixture(scope="module", autouse=True)
def _base_model(tmp_path_factory):
    jobs.save_base_model(folder := tmp_path_factory.mktemp("base"))
    global BASE
    BASE = str(folder)


def replaced(options):
    return nullcontext() if options is None else abreast.replace_trainer(**options)


def train(base, job, options, resume=None, **arguments):
    """With `options=None`, on the library's own loop."""
    with replaced(options):
        torch.manual_seed(0)
        trainer = job(base, **arguments)
        trainer.train(resume_from_checkpoint=resume)
    timed = "runtime", "_per_second", "_time", "train_loss"
    logs = [{n: v for n, v in row.items() if not n.endswith(timed)} for row in trainer.state.log_history]
    return SimpleNamespace(weights=trainer.model.state_dict(), logs=logs)


def train_each(base, some, options):
    return [train(base, job, options) for job in some]


def assert_same_run(actual, expected, tolerance=1e-6):
    assert_close(actual.weights, expected.weights, tolerance)
    torch.testing.assert_close(actual.logs, expected.logs, rtol=1e-5 if tolerance else 0, atol=10 * tolerance)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("stock"))
    return train_each(BASE, DETERMINISTIC, None)


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("fsdp", 2)])
def test_weights_and_logs_are_those_of_the_stock_run(stock, strategy, ranks):
    options = {"strategy": strategy, "global_batch_size": 4}
    for runs in run_ranks(train_each, ranks, BASE, DETERMINISTIC, options):
        for actual, expected in zip(runs, stock, strict=True):
            assert_same_run(actual, expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_random_jobs_are_the_same_on_any_layout(strategy):
    options = {"global_batch_size": 4}
    runs = run_ranks(train_each, 2, BASE, RANDOM, options | {"strategy": strategy})[0]
    for actual, expected in zip(runs, train_each(BASE, RANDOM, options), strict=True):
        assert_same_run(actual, expected)


def saved_or_resumed(base, job, options, folder, steps=(None,)):
    arguments = {"output_dir": str(folder), "save_strategy": "no" if any(steps) else "steps", "save_steps": 1}
    return [train(base, job, options, step and f"{folder}/checkpoint-{step}", **arguments) for step in steps]


@pytest.mark.parametrize(("job", "exact"), [(jobs.noisy, True), (jobs.grpo_with_a_long_buffer, False)])
def test_a_resume_is_the_unbroken_run_on_any_layout(tmp_path, job, exact):
    alone, tolerance = {"global_batch_size": 4, "exact": exact}, 0 if exact else 1e-6
    sharded = alone | {"strategy": "fsdp"}
    (whole,) = saved_or_resumed(BASE, job, alone, tmp_path / "one")
    run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "two")
    # In the middle of an epoch, and at its end.
    resumed = saved_or_resumed(BASE, job, alone, tmp_path / "two", (1, 3))
    for each in resumed + run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "one", (1, 3))[0]:
        assert_same_run(each, whole, tolerance)


def test_checkpoints_go_both_ways(tmp_path):
    job, sharded = jobs.with_adam, {"global_batch_size": 4, "strategy": "fsdp"}
    (whole,) = saved_or_resumed(BASE, job, None, tmp_path / "theirs")
    run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "ours")
    assert set(os.listdir("ours/checkpoint-5")) == {*os.listdir("theirs/checkpoint-5"), "abreast_state.pt"}
    opened = transformers.AutoModelForCausalLM.from_pretrained("ours/checkpoint-5")
    assert_close(opened.state_dict(), whole.weights, 1e-6)
    assert_same_run(saved_or_resumed(BASE, job, None, tmp_path / "ours", [2])[0], whole)
    assert_same_run(run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "theirs", [2])[0][0], whole)


def best_model_and_predictions(base, options):
    keeping = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "load_best_model_at_end": True}
    with replaced(options):
        torch.manual_seed(0)
        trainer = jobs.subclass(base, **keeping, metric_for_best_model="loss", greater_is_better=True)
        trainer.train()
        trainer.save_model("final")
        predicted = trainer.predict(trainer.eval_dataset)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("final").state_dict()
    names = sorted(name for name in os.listdir("out") if name.startswith("checkpoint"))
    return names, (saved, predicted.predictions, predicted.metrics["test_loss"], trainer.evaluate()["eval_loss"])


def test_the_best_model_is_kept_saved_and_predicts_each_row_once():
    names, figures = best_model_and_predictions(BASE, None)
    assert len(figures[1]) == 9
    for own in run_ranks(best_model_and_predictions, 2, BASE, {"global_batch_size": 4, "strategy": "fsdp"}):
        assert own[0] == names
        assert_close(own[1], figures, 1e-6)


def test_mixed_precision_is_the_librarys():
    runs = [train(BASE, jobs.language_model, options, bf16=True) for options in (None, {})]
    assert_close(runs[1].weights, runs[0].weights, 1e-6)


def test_a_notebook_gets_the_trained_model_and_the_logs_back(stock):
    options = {"devices": 2, "launcher": "spawn", "global_batch_size": 4}
    assert_same_run(train(BASE, jobs.subclass, options), stock[0])


class OwnBackward(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"kind": OwnBackward}, "OwnBackward.training_step"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "deepspeed"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, name):
    assert name in error_of(train, BASE, jobs.language_model, {}, **arguments)


class Signal(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def signalled_and_resumed(base):
    options = {"global_batch_size": 4, "ckpt_path": "last"}
    with pytest.raises(SystemExit) as end, replaced(options):
        trainer = jobs.noisy(base)
        trainer.add_callback(Signal())
        trainer.train()
    return end.value.code, train(base, jobs.noisy, options)


def test_a_signal_saves_a_run_that_saves_nothing_else():
    code, resumed = run_ranks(signalled_and_resumed, 2, BASE)[0]
    assert code == 128 + signal.SIGTERM
    assert_same_run(resumed, train(BASE, jobs.noisy, {"global_batch_size": 4}))


def test_trls_own_script_runs_on_two_devices(tmp_path):
    (tmp_path / "data").mkdir()
    jobs.table(lambda: {"text": jobs.text()}).to_json(tmp_path / "data/train.jsonl")
    script = f"""-m trl.scripts.sft --model_name_or_path {BASE} --dataset_name data --use_cpu --bf16 false --optim sgd
        --learning_rate 0.1 --max_steps 3 --per_device_train_batch_size 2 --train_sampling_strategy sequential"""
    code, output = run(*script.split(), "--gradient_accumulation_steps", 2, "--output_dir", "stock", cwd=tmp_path)
    assert code == 0, output
    command = "-m", "abreast", "run", "--replace-trainer", "--trainer.devices", 2
    code, output = run(*command, *script.split(), "--output_dir", "ours", cwd=tmp_path)
    assert (code, output.count("replacing the loop of trl.SFTTrainer")) == (0, 1), output
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("ours", "stock"))
    assert_close(ours.state_dict(), theirs.state_dict(), 1e-6)
