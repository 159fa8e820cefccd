"""Chats through real models' templates, of which TRL ships copies."""

import re
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of

import abreast
from abreast.recipes.batching import IGNORED
from abreast.recipes.causal_tokens import CausalTokeniser

FOLDER = Path(trl.__file__).with_name("chat_templates")
TOOL = {"name": "weather", "description": "TOOL_DESCRIPTION", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"id": "call_0001", "type": "function", "function": {"name": "weather", "arguments": {"days": 3}}}
PLAIN = [
    {"role": "user", "content": "USER_1 says ANSWER_1"},
    {"role": "assistant", "content": "ANSWER_1"},
    {"role": "user", "content": "USER_2"},
    {"role": "assistant", "content": "UNWANTED", "train": False},
    {"role": "user", "content": "USER_3"},
    {"role": "assistant", "content": "ANSWER_2"},
]
CALLING = [
    {"role": "user", "content": "USER_1"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call_0001", "content": "RESULT"},
    {"role": "assistant", "content": "ANSWER_1"},
    {"role": "user", "content": "USER_2"},
    {"role": "assistant", "content": "ANSWER_2"},
]


def tokenizer_for(name):
    """A token for each byte, and for each of the template's marks."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(
        sorted({*re.findall(r"<[|\uff5c][^<>'\" ]+>|<\w+_of_turn>|<\w+\|>|\[/?[A-Z_]+\]", template)})
    )
    marks = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **marks)


def answers(tokenizer, messages, tools=None):
    """The text of each run of tokens that get a loss, having checked that the tokens are the library's."""
    ((tokens, labels),) = CausalTokeniser(tokenizer, len(tokenizer)).encode([{"messages": messages, "tools": tools}])
    assert tokens == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    assert all(label in (token, IGNORED) for token, label in zip(tokens, labels, strict=True))
    marks = "".join("." if label == IGNORED else "x" for label in labels)
    return [tokenizer.decode(tokens[run.start() : run.end()]) for run in re.finditer("x+", marks)]


QWENS_CALL = '<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call><|im_end|>'
WORDS = "a", "S]", "user", "assistant", "end", "final", "weather", "a\nb"
EXPECTED = {
    "qwen2_5": [QWENS_CALL, "ANSWER_1<|im_end|>", "ANSWER_2<|im_end|>"],
    "qwen3": [QWENS_CALL, "ANSWER_1<|im_end|>", "<think>\n\n</think>\n\nANSWER_2<|im_end|>"],
    "llama3_1": [
        '{"name": "weather", "parameters": {"days": 3}}<|eot_id|>',
        "ANSWER_1<|eot_id|>",
        "ANSWER_2<|eot_id|>",
    ],
    "mistral_medium_3_5": ['[TOOL_CALLS]weather[ARGS]{"days": 3}</s>', "ANSWER_1</s>", "ANSWER_2</s>"],
    "gptoss": [
        ' to=functions.weather<|channel|>commentary json<|message|>{"days": 3}<|call|>',
        "<|channel|>final<|message|>ANSWER_1<|end|>",
        "<|channel|>final<|message|>ANSWER_2<|return|>",
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_calls_and_answers_get_a_loss_token_by_token(name):
    assert answers(tokenizer_for(name), CALLING, TOOLS) == EXPECTED[name]


# Those for images take their content in another form.
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not re.search("training|idefics|llava|smolvlm", p.stem))


def test_under_every_template_only_answers_get_a_loss():
    wrong = {}
    for name in NAMES:
        tokenizer = tokenizer_for(name)
        runs = [answers(tokenizer, PLAIN)]
        try:
            runs.append(answers(tokenizer, CALLING, TOOLS))
        except ValueError as error:
            assert "has no place for tool" in str(error), name
        for found, wanted in zip(runs, (["ANSWER_1", "ANSWER_2"], ["days", "ANSWER_1", "ANSWER_2"]), strict=False):
            if re.findall(r"USER_\d|RESULT|UNWANTED|TOOL_DESCRIPTION|ANSWER_\d|days", "".join(found)) != wanted:
                wrong[name] = found
            elif any(each.endswith("ANSWER_1") for each in found):
                wrong[name] = "no end", found
    assert len(NAMES) > 50
    assert not wrong, wrong


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(list(EXPECTED)), st.lists(st.sampled_from(WORDS), min_size=6, max_size=6))
def test_words_that_the_template_also_has_do_not_move_the_loss(name, words):
    tokenizer = tokenizer_for(name)
    messages = [
        each | {"content": word} if each["content"] else each for each, word in zip(CALLING, words, strict=True)
    ]
    expected = [each.replace("ANSWER_1", words[3]).replace("ANSWER_2", words[5]) for each in EXPECTED[name]]
    assert answers(tokenizer, messages, TOOLS) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen3", "<think>\nTHOUGHT\n</think>\n\nANSWER<|im_end|>"), ("gptoss", "<|channel|>analysis<|message|>THOUGHT")],
)
def test_reasoning_goes_under_the_templates_own_key(name, expected):
    tokenizer = tokenizer_for(name)
    messages = [PLAIN[0], {"role": "assistant", "content": "ANSWER", "reasoning_content": "THOUGHT"}]
    ((_, labels),) = CausalTokeniser(tokenizer, len(tokenizer)).encode([{"messages": messages}])
    assert tokenizer.decode([each for each in labels if each != IGNORED]).startswith(expected)


def test_a_turn_that_is_written_differently_later_does_not_move_the_next():
    reasoning = [CALLING[0], CALLING[1] | {"content": "TEXT"}, CALLING[2] | {"content": '{"a": "b"}'}, CALLING[3]]
    with pytest.warns(abreast.AbreastWarning, match="leaves out the text"):
        found = answers(tokenizer_for("gptoss"), reasoning, TOOLS)
    assert found == [EXPECTED["gptoss"][0], "<|channel|>final<|message|>ANSWER_1<|return|>"]
    assert answers(tokenizer_for("qwen3"), [PLAIN[0], PLAIN[3], PLAIN[5]]) == EXPECTED["qwen3"][2:]


def test_a_template_that_takes_arguments_as_text_gets_them_so():
    tokenizer = tokenizer_for("deepseekv3")
    ((_, labels),) = CausalTokeniser(tokenizer, len(tokenizer)).encode([{"messages": CALLING}])
    learned = tokenizer.decode([each for each in labels if each != IGNORED])
    assert re.findall(r'\{"days": 3\}|RESULT|ANSWER_\d|USER', learned) == ['{"days": 3}', "ANSWER_1", "ANSWER_2"]


def test_a_call_or_a_message_that_a_template_drops_is_refused():
    encode = CausalTokeniser(tokenizer_for("gptoss"), 999).encode
    assert "several calls" in error_of(encode, [{"messages": [CALLING[0], CALLING[1] | {"tool_calls": [CALL] * 2}]}])
    late = [*PLAIN[:2], {"role": "system", "content": "LATE"}, *PLAIN[4:]]
    assert "leaves out message 3" in error_of(encode, [{"messages": late}])


def test_what_a_template_would_leave_out_is_refused():
    encode = CausalTokeniser(tokenizer_for("smollm2"), 999).encode
    assert "no place for tool calls" in error_of(encode, [{"messages": CALLING}])
    assert "no place for tools" in error_of(encode, [{"messages": PLAIN, "tools": TOOLS}])
    assert "no place for reasoning" in error_of(
        encode, [{"messages": [PLAIN[0], PLAIN[1] | {"reasoning_content": "a"}]}]
    )
