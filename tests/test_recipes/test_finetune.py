"""`abreast finetune` and its Modules, on tiny models."""

import json
import os
import signal

import pytest
import torch
import tuning
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import assert_close, error_of, extended, trainer
from tuning import check_on_ranks, finetune, make_job, make_model, make_rows, metrics_in, save_rows

from abreast.recipes import CausalLM, Classifier, Seq2Seq, TextData
from abreast.recipes.batching import IGNORED
from abreast.recipes.task import share_of_rate


@pytest.mark.parametrize("strategy", ["ddp", extended("fsdp")])
@pytest.mark.parametrize("task", tuning.AUTO)
def test_each_task_gives_a_plain_loops_figures_and_its_export_confirms_them(tmp_path, task, strategy):
    metrics = check_on_ranks(tmp_path, task, strategy)
    assert (metrics["steps"], metrics["data"]["val"]["rows"]) == (3, 7)
    assert task != "seq2seq" or {"val_bleu", "val_rouge1", "val_rouge2", "val_rougeL"} < metrics.keys()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("task", "kind", "strategy", "more"),
    [
        ("causal-lm", "llama", "tensor_parallel", []),
        ("causal-lm", "llama", "pipeline", []),
        ("causal-lm", "llama", "context", ["--lora_rank=2"]),
        ("causal-lm", "gpt2", "dp", ["--group_by_length=true"]),
        ("causal-lm", "llama", "ddp_sharded", ["--packing=true", "--max_length=30"]),
        ("causal-lm", "gpt2", "fsdp", ["--packing=true", "--max_length=30"]),
        ("seq2seq", "bart", "fsdp", []),
        ("seq2seq", "t5", "fsdp", ["--lora_rank=2"]),
        ("classification", "bert", "fsdp", ["--lora_rank=2"]),
        ("classification", "bert", "pipeline", []),
    ],
)
def test_other_models_strategies_and_batchings(tmp_path, task, kind, strategy, more):
    check_on_ranks(tmp_path, task, strategy, kind=kind, more=more)


@pytest.mark.parametrize("export", ["merged", "adapter"])
def test_lora_is_exported_whole_from_shards(tmp_path, export):
    check_on_ranks(tmp_path, "causal-lm", "fsdp", more=["--lora_rank=2", f"--export={export}"])
    files = {path.name for path in (tmp_path / "out/model").iterdir()}
    assert ("adapter_model.safetensors" in files, "model.safetensors" in files) == (
        export == "adapter",
        export == "merged",
    )


@pytest.mark.extended
def test_pretrained_weights_load_into_shards_without_a_whole_copy(tmp_path):
    tuning.check_memory_to_load(tmp_path, "fsdp")


def data_for(task, rows, val=None, **options):
    data = TextData(task, save_rows("train.jsonl", rows), save_rows("val.jsonl", val or rows), cache_dir="c", **options)
    data.prepare_data()
    data.setup("fit")
    return data


def test_val_loss_ignores_the_batch_size_label_smoothing_and_packing(tmp_path):
    model, rows = make_model(tmp_path, "gpt2"), make_rows("causal-lm", 13, 0)
    expected = tuning.mean_loss("causal-lm", *tuning.load("causal-lm", model), rows).item()
    for size in 1, 5, 64:
        task = CausalLM(model, label_smoothing=0.2)
        (result,) = trainer().validate(task, data_for(task, rows, batch_size=size, packing=size == 5))
        assert result["val_loss"] == pytest.approx(expected, abs=1e-5)


def learned_text(task, rows, **options):
    batch = next(iter(data_for(task, rows, **options).val_dataloader()))
    return [
        (task.tokenizer.decode(tokens[mask.bool()]), task.tokenizer.decode(labels[labels != IGNORED]))
        for tokens, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    ]


CHAT = [("system", "a"), ("user", "the cat"), ("assistant", "a"), ("user", "dog"), ("assistant", " old tree ")]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ BODY }}</s>\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (None, "a</s> old tree </s>"),
        (TURNS.replace("BODY", "m.content | trim"), "a</s>old tree</s>"),
        (
            TURNS.replace("BODY", "('(think)' if loop.last and m.role == 'assistant' else '') + m.content | trim"),
            "a</s>(think)old tree</s>",
        ),
    ],
    ids=["no_template", "trims", "rewrites_earlier_turns"],
)
def test_a_chats_loss_is_on_the_answers(tmp_path, template, answers):
    task = CausalLM(make_model(tmp_path, "llama"))
    task.tokenizer.chat_template = template
    messages = [{"role": role, "content": content} for role, content in CHAT]
    ((whole, learned),) = learned_text(task, [{"messages": messages}, {"messages": messages[:2]}])
    assert learned == answers
    assert whole == task.tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_completions_loss_is_on_it_and_cut_or_dropped_rows_are_counted_aloud(tmp_path, capsys):
    task = CausalLM(make_model(tmp_path, "gpt2"))
    rows = [
        {"Instruction": "the cat", "Input": "", "Output": " sees"},
        {"Instruction": "the", "Input": "a", "Output": " dog" * 20},
        {"Instruction": "the" + " cat" * 20, "Input": "", "Output": " sees"},
        {"Instruction": "", "Input": "", "Output": ""},
    ]
    assert learned_text(task, rows, max_length=6) == [
        ("the cat sees</s>", " sees</s>"),
        ("the\n\na dog", " dog"),
    ]
    trainer().validate(task, TextData(task, "train.jsonl", "val.jsonl", max_length=6, cache_dir="c"))
    assert (
        "Training: 2 rows, 11 tokens; 1 truncated to 6 tokens (the first: train.jsonl, line 2); 1 dropped, with "
        "nothing left to predict (the first: train.jsonl, line 3); 1 dropped as empty."
    ) in capsys.readouterr().err


def test_rows_are_tokenised_once_and_again_when_the_file_changes(tmp_path):
    class Counting(CausalLM):
        calls = 0

        def encode(self, rows, max_length):
            Counting.calls += len(rows)
            return super().encode(rows, max_length)

    model, path = make_model(tmp_path, "gpt2"), save_rows("a.jsonl", make_rows("causal-lm", 40, 0))
    for expected in 40, 40, 81:
        if expected == 81:
            save_rows(path, make_rows("causal-lm", 41, 0))
        TextData(Counting(model), path, cache_dir="c").prepare_data()
        assert Counting.calls == expected


def test_stored_tokens_follow_the_attributes_that_a_subclass_encodes_with(tmp_path):
    class Prefixed(CausalLM):
        def encode(self, rows, max_length):
            return super().encode([self.changed(row) for row in rows], max_length)

        def changed(self, row):
            return {"text": self.opening + row["text"]}

    task, path = Prefixed(make_model(tmp_path, "gpt2")), save_rows("a.jsonl", [{"text": " cat"}])
    for task.opening in "the", "a":
        data = TextData(task, path, path, cache_dir="c")
        data.prepare_data()
        assert task.tokenizer.decode(next(iter(data.val_dataloader()))["input_ids"][0]) == f"{task.opening} cat</s>"


def test_a_system_column_and_content_in_parts_make_the_same_chat(tmp_path):
    task = CausalLM(make_model(tmp_path, "llama"))
    messages = [{"role": role, "content": content} for role, content in CHAT]
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages[1:]]
    assert learned_text(task, [{"system": "a", "messages": parts}]) == learned_text(task, [{"messages": messages}])


def test_spare_columns_and_labels_that_look_alike_are_pointed_out(tmp_path):
    rows = [{"id": 1, "review": "a cat", "label": label} for label in ("Good", "good", "bad")]
    assert data_for(Classifier(make_model(tmp_path, "bert")), rows).summary["notices"][::4] == [
        "Columns: 'review' as the text, 'label' as the label. Not used: 'id'.",
        "These count as different labels: 'Good' and 'good'. If they are one, spell them alike.",
    ]


def test_the_held_out_rows_ignore_the_files_order_and_have_no_twin_in_training(tmp_path):
    rows, held_out = [{"text": f"the cat {n % 100}"} for n in range(200)], []
    for name, order in ("a.jsonl", rows), ("b.jsonl", rows[::-1]):
        data = TextData(CausalLM(make_model(tmp_path, "gpt2")), save_rows(name, order), cache_dir="c")
        data.prepare_data()
        held_out.append(sorted(row["text"] for row in data.validation_rows()))
        assert len(data.train_dataloader().dataset) == 200 - len(held_out[-1])
    assert held_out[0] == held_out[1] == sorted([*set(held_out[0])] * 2)
    assert len(set(held_out[0])) == 10


def test_grouping_and_packing_keep_every_row_and_save_padding(tmp_path):
    task, rows = CausalLM(make_model(tmp_path, "gpt2")), make_rows("causal-lm", 500, 0)
    sizes, tokens = [], []
    for options in {}, {"group_by_length": True}, {"packing": True}:
        batches = list(data_for(task, rows, batch_size=4, **options).train_dataloader())
        sizes.append(sum(batch["input_ids"].numel() for batch in batches))
        tokens.append(sorted(int(n) for batch in batches for n in batch["labels"][:, 1:].flatten() if n != IGNORED))
    assert tokens[0] == tokens[1] == tokens[2]
    assert max(sizes[1:]) < 0.75 * sizes[0]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 200), st.floats(0, 0.9), st.sampled_from(["linear", "cosine", "constant"]))
def test_the_rate_rises_to_its_peak_and_then_never_rises_or_reaches_zero(total, warmup, schedule):
    rising = int(warmup * total)
    shares = [share_of_rate(step, rising=rising, total=total, schedule=schedule) for step in range(total)]
    assert shares[: rising + 1] == sorted(set(shares[: rising + 1]))
    assert shares[rising:] == sorted(shares[rising:], reverse=True)
    assert (shares[rising], min(shares) > 0) == (1, True)
    assert schedule != "linear" or shares[-1] == pytest.approx(1 / (total - rising))


def test_smoothing_frozen_embeddings_and_weight_decay_groups(tmp_path):
    model, rows = make_model(tmp_path, "gpt2"), make_rows("causal-lm", 1, 0)
    task = CausalLM(model, label_smoothing=0.2, freeze_embeddings=True, lr=0.01, weight_decay=0.3)
    job = trainer(max_steps=1)
    job.fit(task, data_for(task, rows))
    before, tokenizer = tuning.load("causal-lm", model)
    tokens = torch.tensor([*tokenizer(rows[0]["text"])["input_ids"], 1])
    smoothed = torch.nn.functional.cross_entropy(before(tokens[None]).logits[0, :-1], tokens[1:], label_smoothing=0.2)
    assert job.callback_metrics["loss"] == pytest.approx(smoothed.item(), abs=1e-5)
    same = {name for name, value in task.net.named_parameters() if torch.equal(value, before.get_parameter(name))}
    assert same == {"transformer.wte.weight", "transformer.wpe.weight"}
    groups = job.optimizers[0].param_groups
    assert [(group["weight_decay"], {p.ndim for p in group["params"]}) for group in groups] == [(0.3, {2}), (0, {1})]


def test_a_model_placed_by_device_map_trains_generates_and_exports(tmp_path):
    places = dict.fromkeys(["shared", "lm_head", "decoder", "encoder.embed_tokens", "encoder.block.1"], "cpu")
    places |= {"encoder.final_layer_norm": "cpu", "encoder.block.0": "disk"}
    model, rows = make_model(tmp_path, "t5"), make_rows("seq2seq", 7, 1)
    task = Seq2Seq(model, device_map=places, offload_folder="offload", lr=0.01, max_target_length=24)
    data, job = data_for(task, rows), trainer(max_steps=3)
    assert "already spread over devices" in error_of(trainer(devices=2).fit, task, data)
    job.fit(task, data)
    task.export("tuned")
    assert job.is_model_parallel
    tuned = tuning.load("seq2seq", "tuned")
    assert job.callback_metrics["val_loss"] == pytest.approx(tuning.mean_loss("seq2seq", *tuned, rows).item(), abs=1e-5)
    assert job.callback_metrics["val_loss"] < tuning.mean_loss("seq2seq", *tuning.load("seq2seq", model), rows) - 0.1
    assert job.predict(task, data) == [tuning.generated(*tuned, rows, 24)]


def test_text_pairs_on_a_decoder_that_has_no_padding_token(tmp_path):
    rows = [
        {"premise": row["text"], "hypothesis": "a cat", "label": n % 2} for n, row in enumerate(make_rows("", 6, 0))
    ]
    task, job = Classifier(make_model(tmp_path, "gpt2")), trainer(max_steps=1)
    job.fit(task, data_for(task, rows))
    task.export("tuned")
    model, tokenizer = tuning.load("classification", "tuned")
    inputs = tokenizer([row["premise"] for row in rows], ["a cat"] * 6, padding=True, return_tensors="pt")
    loss = model(**inputs, labels=torch.tensor([0, 1] * 3)).loss
    assert job.callback_metrics["val_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_run_again_it_resumes_and_a_changed_job_is_refused(tmp_path, monkeypatch, capsys):
    arguments = (
        *make_job(tmp_path, "causal-lm"),
        "--trainer.global_batch_size=4",
        "--trainer.max_steps=7",
        "--schedule=linear",
    )
    finetune(arguments, "--out=whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            CausalLM, "on_update_end", lambda self: self.global_step == 4 and os.kill(os.getpid(), signal.SIGTERM)
        )
        finetune(arguments)
    for _ in range(2):
        finetune(arguments)
        assert metrics_in("out") == metrics_in("whole")
        assert_close(*(load_file(f"{name}/model/model.safetensors") for name in ("out", "whole")), 0)
    assert "resuming at step 4" in capsys.readouterr().err
    finetune(arguments, "--model=./gpt2/")
    with pytest.raises(SystemExit, match="2"):
        finetune(arguments, "--lr=0.5")
    assert "differs from this one in lr (it was 0.01, and is now 0.5)" in capsys.readouterr().err
    save_rows(tmp_path / "a.jsonl", make_rows("causal-lm", 11, 5))
    with pytest.raises(SystemExit, match="2"):
        finetune(arguments)
    assert "differs from this one in the tokenised data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "flags", "words"),
    [
        ("causal-lm", ["--train=broken.jsonl", "--model=absent/model"], "broken.jsonl, line 2: this is not valid JSON"),
        ("causal-lm", ["--train=a.jsnol.jsonl"], "There is no file a.jsnol.jsonl. Did you mean 'a.jsonl'?"),
        ("causal-lm", ["--model=./absent"], "Cannot load the configuration of './absent'"),
        ("causal-lm", ["--model=bert"], "is a bert model, which CausalLM cannot train"),
        ("causal-lm", ["--max_length=65"], "has 64 positions"),
        ("causal-lm", ["--text_column=007"], "text_column is '007', and there is no such column"),
        ("causal-lm", ["--text_column=a", "--prompt_column=b"], "cannot use text_column with prompt_column"),
        ("causal-lm", ["--lora_alpha=4"], "need lora_rank"),
        ("causal-lm", ["--lora_rank=4", "--lora_targets=[query]"], "The linear layers are: c_attn"),
        ("causal-lm", ["--lora_rank=4", "--lora_targets", "c_attn,c_prog"], "has 'c_prog', and there is no such"),
        ("causal-lm", ["--packing", "--group_by_length"], "leave out group_by_length"),
        ("causal-lm", ["--train=."], "it would become part of the data in ."),
        ("causal-lm", ["--export=adapter"], "needs --lora_rank"),
        ("causal-lm", ["--batchsize=3"], "Did you mean 'batch_size'?"),
        ("causal-lm", ["--max_steps=3"], "Did you mean 'trainer.max_steps'?"),
        ("causal-lm", ["--out=a.jsonl"], "Cannot write"),
        ("seq2seq", ["--packing=true"], "Unknown setting 'packing'"),
        (
            "classification",
            ["--val=odd.jsonl"],
            "odd.jsonl, line 1: no training row has the label 'Long'. Did you mean",
        ),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capsys, task, flags, words):
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b}\n')
    (tmp_path / "odd.jsonl").write_text(json.dumps({"text": "a", "label": "Long"}))
    arguments = make_job(tmp_path, task)
    make_model(tmp_path, "bert")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        finetune(arguments, *flags)
    assert words in capsys.readouterr().err.splitlines()[-1]


def test_targets_that_rouge_cannot_read_are_counted():
    targets = ["the cat sat", "кошка сидела"]
    with pytest.warns(UserWarning, match="1 of the 2 targets have none"):
        scores = Seq2Seq("unloaded").score(targets, [{"target": target} for target in targets])
    assert scores["val_rouge1"] == 50
