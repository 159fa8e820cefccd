"""The real transformers and TRL under `replace_trainer`, against their own loop in one process."""

import collections
import os
import signal
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
import transformers_jobs as jobs
from support import ROOT, assert_close, error_of, recorded_warnings, run

import abreast
from abreast.testing import preload, run_ranks

preload("transformers_jobs")
DETERMINISTIC = jobs.subclass, jobs.language_model, jobs.seq2seq, jobs.sft, jobs.dpo, jobs.reward
RANDOM = jobs.noisy, jobs.masked, jobs.grpo, jobs.grpo_at_each_step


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


@pytest.mark.parametrize(
    ("job", "exact"), [(jobs.noisy, True), (jobs.grpo_with_a_long_buffer, False), (jobs.streamed, False)]
)
def test_a_resume_is_the_unbroken_run_on_any_layout(tmp_path, job, exact):
    alone, tolerance = {"global_batch_size": 4, "exact": exact}, 0 if exact else 1e-6
    sharded = alone | {"strategy": "fsdp"}
    (whole,) = saved_or_resumed(BASE, job, alone, tmp_path / "one")
    run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "two")
    # In the middle of an epoch, and at its end.
    resumed = saved_or_resumed(BASE, job, alone, tmp_path / "two", (1, 3))
    for each in resumed + run_ranks(saved_or_resumed, 2, BASE, job, sharded, tmp_path / "one", (1, 3))[0]:
        assert_same_run(each, whole, tolerance)


def test_a_checkpoint_of_version_1_resumes():
    """The folder is never written again."""
    options, folder = {"global_batch_size": 4}, str(ROOT / "tests/fixtures/replaced-v1/checkpoint-1")
    assert_same_run(train(BASE, jobs.noisy, options, folder), train(BASE, jobs.noisy, options))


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


def evaluation_losses(base, options):
    with replaced(options):
        trainers = [
            jobs.language_model(base, per_device_eval_batch_size=4, dataloader_drop_last=d) for d in (False, True)
        ]
        rows = trainers[0].train_dataset
        return [each.evaluate(data)["eval_loss"] for each in trainers for data in (rows, rows.to_iterable_dataset())]


def test_a_short_or_dropped_last_batch_counts_as_in_the_library():
    assert_close(run_ranks(evaluation_losses, 2, BASE, {})[0], evaluation_losses(BASE, None), 1e-6)


class Noting(transformers.Trainer):
    def __init__(self, *args):
        super().__init__(*args)
        self.noted = {"train": collections.defaultdict(list)}

    def compute_loss(self, model, inputs, **options):
        self.log({"width": inputs["labels"].shape[1]})
        self.noted["train"]["rows"].append(len(inputs["labels"]))
        return super().compute_loss(model, inputs, **options)

    def log(self, logs, start_time=None):
        super().log(logs | ({"rows": sum(self.noted["train"].pop("rows"))} if "loss" in logs else {}), start_time)


def test_a_subclass_logs_and_collects_for_all_ranks():
    (actual, _) = run_ranks(train, 2, BASE, partial(jobs.language_model, kind=Noting), {"global_batch_size": 4})
    assert_same_run(actual, train(BASE, jobs.language_model, None, kind=Noting))


class OnOneRank(transformers.TrainerCallback):
    def on_log(self, args, state, control, model, **_):
        if state.is_world_process_zero and state.global_step == 4:
            model.generate(torch.ones(1, 1, dtype=torch.long), max_new_tokens=2, do_sample=False)
            model.save_pretrained("by the model")
            self.trainer.save_model("by the trainer")

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.lm_head.weight.grad.norm().item()


def saved_by_a_callback(base, options):
    with replaced(options), recorded_warnings() as messages:
        trainer = jobs.language_model(base)
        trainer.add_callback(callback := OnOneRank())
        callback.trainer = trainer
        trainer.train()
    return [jobs.llama(name).state_dict() for name in ("by the model", "by the trainer")], messages


def test_a_callback_uses_a_sharded_model_on_one_rank():
    weights, messages = run_ranks(saved_by_a_callback, 2, BASE, {"strategy": "fsdp", "global_batch_size": 4})[0]
    assert_close(weights, saved_by_a_callback(BASE, None)[0], 1e-6)
    assert any("covers only this rank's part" in message for message in messages)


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
