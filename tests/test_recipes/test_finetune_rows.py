"""Every key, role and part of a row is used as its format means it, or refused with its file and line."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import tuning
from support import ROOT, error_of, trainer
from tuning import make_model, save_rows

from abreast.recipes import CausalLM, Seq2Seq, TextData
from abreast.recipes.batching import IGNORED

TEMPLATE = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content or '' }}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), "llama")


def data_of(model, rows, template=TEMPLATE, kind=CausalLM, **options):
    task = kind(model)
    task.tokenizer.chat_template = template
    return TextData(task, save_rows("a.jsonl", rows), "a.jsonl", cache_dir="c", **options)


def shown(*arguments, **options):
    """The last row."""
    return data_of(*arguments, **options).preview(9).rpartition(" a loss\n")[2]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


CALL = {"name": "f", "arguments": {"n": 1.5}}
AS_TEXT = {"name": "f", "arguments": '{"n": 1.5}'}
TOOL = {"name": "f", "parameters": {"maximum": 2}}
CALLED = (
    '[{"type": "function", "function": {"name": "f", "parameters": {"maximum": 2}}}]<user>a</s><assistant>'
    '[[{"name": "f", "arguments": {"n": 1.5}}</s>]]<tool>3</s><assistant>[[b</s>]]'
)
SECOND_ONLY = "<user>a</s><assistant>b</s><user>c</s><assistant>[[d</s>]]"
SIMPLE = "<user>a</s><assistant>[[b</s>]]"
ROWS = {
    "weight 0": ({"messages": [user("a"), answer("b", weight=0), user("c"), answer("d", weight=1)]}, SECOND_ONLY),
    "train false": (
        {"conversations": [said("human", "a"), said("gpt", "b", train=False), said("human", "c"), said("AI", "d")]},
        SECOND_ONLY,
    ),
    "TRL's prompt": ({"prompt": [user("a"), answer("b"), user("c")], "completion": [answer("d")]}, SECOND_ONLY),
    "OpenAI's tools": (
        {
            "messages": [
                *(user("a"), answer(None, tool_calls=[{"id": "1", "type": "function", "function": AS_TEXT}])),
                *({"role": "tool", "tool_call_id": "1", "content": 3}, answer("b", tool_calls=None)),
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        CALLED,
    ),
    "OpenAI's functions": (
        {
            "messages": [
                user("a"),
                answer(None, function_call=CALL),
                {"role": "function", "content": "3"},
                answer("b"),
            ],
            "functions": [TOOL],
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        {
            "conversations": [
                *(said("human", "a"), said("function_call", json.dumps(CALL)), said("observation", "3")),
                said("gpt", "b"),
            ],
            "tools": json.dumps([TOOL]),
        },
        CALLED,
    ),
    "TRL's prompt as text": ({"prompt": json.dumps([user("a")]), "completion": "b"}, SIMPLE),
    "other names, and a result that is a list": (
        {
            "messages": [
                user("a"),
                answer("", tool_calls=[{"name": "f", "args": {"n": 1}}]),
                {"role": "tool", "content": [{"text": 2}]},
            ]
        },
        '<user>a</s><assistant>[[{"name": "f", "arguments": {"n": 1}}</s>]]<tool>[{"text": 2}]</s>',
    ),
    "reasoning": ({"messages": [user("a"), answer("c", reasoning_content="b")]}, "<user>a</s><assistant>[[bc</s>]]"),
    "parts": (
        {"messages": [user([{"type": "text", "value": "a"}]), answer([{"type": "text", "content": "b"}])]},
        SIMPLE,
    ),
    "Alpaca": (
        {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["x", "y"]]},
        "<system>s</s><user>x</s><assistant>[[y</s>]]<user>a\n\nb</s><assistant>[[c</s>]]",
    ),
    "a good answer": ({"instruction": "a", "output": "b", "kto_tag": True}, SIMPLE),
    "a completion": ({"prompt": "a", "completion": " cat"}, "a[[ cat</s>]]"),
    "templated text": ({"text": "a cat</s>\n"}, "a[[ cat</s>\n]]"),
    "tokens": (
        {"input_ids": [1, 1, 1, 0], "labels": [-100, -100, 1, 0], "attention_mask": [1, 1, 1, 0]},
        "</s></s>[[</s>]]",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_trained_as_its_format_means(model, name):
    assert shown(model, ROWS[name][:1]) == ROWS[name][1]


def test_a_template_from_a_file_takes_the_place_of_the_models(model):
    template, rows = (str(ROOT / "examples/data" / name) for name in ("chatml-tools.jinja", "tools.jsonl"))
    assert '<tool_call>{"name": "get_weather"' in TextData(CausalLM(model, chat_template=template), rows).preview(1)
    assert "reads no chats" in error_of(Seq2Seq, model, chat_template=template)


def test_parquet_adds_no_nulls_to_a_call(model):
    chats = [[user("a"), answer("", tool_calls=[{"name": "f", "arguments": {key: "1"}}])] for key in "xy"]
    datasets.Dataset.from_dict({"messages": chats}).to_parquet("a.parquet")
    task = data_of(model, []).task
    assert TextData(task, "a.parquet").preview(2).endswith('[[{"name": "f", "arguments": {"y": "1"}}</s>]]')


def test_an_instruction_is_kept_and_kept_apart_without_a_template(model, tmp_path):
    row = {"instruction": "a", "input": "b", "output": "c"}
    assert shown(model, [row], None) == "a\n\nb\n\n[[c</s>]]"
    assert shown(make_model(tmp_path, "t5"), [row], None, Seq2Seq) == "a\n\nb</s>\n=> [[c</s>]]"


@pytest.mark.parametrize(("key", "row"), [("input", {"instruction": "a", "output": "b"}), ("system", ROWS["parts"][0])])
def test_a_later_row_may_add_a_column(model, key, row):
    text = data_of(model, [row, row | {key: "dog", "id": 1}]).preview(2)
    assert "dog" in text
    assert "Not used: 'id'" in text


REFUSED = {
    "the role 'narrator'": {"messages": [user("a"), {"role": "narrator", "content": "b"}]},
    "'weight' is 0.5": {"messages": [user("a"), answer("b", weight=0.5)]},
    "only answers get a loss": {"messages": [user("a", train=True), answer("b")]},
    "has images": {"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), answer("b")]},
    "has audio": {"messages": [user("a"), answer("b")], "audios": ["a.wav"]},
    "a part that is not like": {"messages": [user([{"type": "text", "words": "a"}]), answer("b")]},
    "'arguments' must be JSON": {"messages": [user("a"), answer("", function_call={"name": "f", "arguments": "{n"})]},
    "DPOTrainer": {"prompt": "a", "chosen": "b", "rejected": "c"},
    "KTOTrainer": {"prompt": "a", "completion": "b", "label": False},
    "another in its system column": {
        "system": "a",
        "messages": [{"role": "system", "content": "b"}, user("a"), answer("b")],
    },
    "Do not shift": {"input_ids": [5, 6, 7], "labels": [6, 7, -100]},
    "the row is packed": {"input_ids": [5, 6], "seq_lengths": [1, 1]},
    "beside the messages": {"messages": [user("a")], "response": "b"},
    "a part of a message has 'weight'": {"messages": [user("a"), answer([{"type": "text", "text": "b", "weight": 0}])]},
    "the token 300": {"input_ids": [1, 300]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_trained_is_refused_with_its_line(model, words):
    message = error_of(data_of(model, [{}, REFUSED[words]]).prepare_data)
    assert message.startswith("a.jsonl, line 2: ")
    assert words in message


def test_a_long_text_is_split_and_each_token_is_predicted_once(model):
    data = data_of(model, [{"text": (text := " ".join(tuning.WORDS * 5))}], max_length=8)
    data.prepare_data()
    labels = [int(each) for batch in data.val_dataloader() for each in batch["labels"][:, 1:].flatten()]
    expected = [*data.task.tokenizer(text)["input_ids"][1:], 1]
    assert [each for each in labels if each != IGNORED] == expected
    assert f"{len(expected)} training tokens get a loss, and 0 were cut off." in data.summary["notices"]


def test_a_chats_turns_are_each_written_a_few_times(model):
    """Counts the messages that reach the template, where a time would be noisy."""
    data, written = data_of(model, [{"messages": [user("a"), answer("b")] * 200}]), []
    apply = data.task.tokenizer.apply_chat_template
    data.task.tokenizer.apply_chat_template = lambda chat, **options: written.extend(chat) or apply(chat, **options)
    assert data.preview(1).count("[[b</s>]]") > 50
    assert len(written) < 4 * 400


SIZES = tuning.SIZES | tuning.CONFIGS["llama"] | {"num_key_value_heads": 2}


def test_packing_is_refused_for_a_model_that_carries_rows_over(tmp_path):
    task = CausalLM(make_model(tmp_path, "lfm2", **SIZES, layer_types=["conv", "full_attention"]))
    data = TextData(task, save_rows("a.jsonl", tuning.make_rows("causal-lm", 9, 0)), packing=True, cache_dir="c")
    assert "carry one row over into the next" in error_of(trainer().fit, task, data)


def test_a_mixture_of_experts_trains_on_its_balancing_loss(tmp_path):
    asked = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    (task := CausalLM(make_model(tmp_path, "mixtral", **SIZES | asked))).configure_model()
    tokens = torch.randint(3, 64, (2, 8))
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    theirs = task.net(**batch)
    torch.testing.assert_close(task.loss(batch, 0.0), theirs.loss)
    torch.testing.assert_close(task.eval().loss(batch, 0.0), theirs.loss - 0.5 * theirs.aux_loss)


def test_preview_needs_no_folder_and_takes_a_column_that_looks_like_a_comment(model, capsys):
    Path("a.csv").write_bytes("#1 String,text\nЭто очень хороший фильм,no\n\x1b[2J,no\n".encode("cp1251"))  # noqa: RUF001
    tuning.finetune(["causal-lm", "--model", model, "--train", "a.csv", "--text_column", "#1 String", "--preview", "2"])
    output = capsys.readouterr().out
    assert "a.csv is not UTF-8, and is read as Windows-1251" in output
    assert "очень хороший фильм</s>]]" in output
    assert "\x1b" not in output
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_the_export_can_be_the_best_checkpoint_in_the_base_dtype(tmp_path):
    arguments = tuning.make_job(tmp_path, "causal-lm", "llama")
    transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.bfloat16).save_pretrained("llama")
    lora = "--lora_rank", "2", "--lora_targets", "q_proj", "v_proj"
    pace = "--lr=3", "--trainer.max_steps=6", "--trainer.log_every_n_steps=1"
    tuning.finetune(arguments, *lora, *pace, "--export_checkpoint=best", "--export_dtype=base")
    lines = next(Path("out/runs").glob("*/metrics.jsonl")).read_text().splitlines()
    logged = [json.loads(line).get("metrics", {}) for line in lines]
    losses = [row["val_loss"] for row in logged if "val_loss" in row][:6]
    assert tuning.metrics_in("out")["val_loss"] == pytest.approx(min(losses)) != losses[-1]
    exported, tokenizer = tuning.load("causal-lm", "out/model")
    assert exported.dtype == torch.bfloat16
    loss = tuning.mean_loss("causal-lm", exported.float(), tokenizer, tuning.make_rows("causal-lm", 7, 1))
    assert loss.item() == pytest.approx(min(losses), abs=2e-3)
    assert {"grad_norm", "lr"} <= {name for row in logged for name in row}
