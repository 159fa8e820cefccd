"""Writing a chat with the tokenizer's own template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.errors import ConfigurationError
from abreast.recipes.chat_answers import AnswerFinder, require_all_written
from abreast.recipes.messages import Message

# For a model with no chat template. It is exported with the tokenizer, so that later prompts match the training.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{{ 'tools:\\n' + tools | tojson + '\\n' if tools else '' }}"
    "{% for message in messages %}{{ message.role + ':\\n' }}"
    "{{ '<think>' + message.reasoning_content + '</think>' if message.reasoning_content else '' }}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
_OTHER_TEMPLATE = "Give a template that has, with chat_template=FILE, or remove that from the data."
_PROBE = "probe_of_abreast"
_QUESTION, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_CALL = {"id": "call_0001", "type": "function", "function": {"name": "f", "arguments": {"x": _PROBE}}}
_TOOL = {"name": "f", "description": _PROBE, "parameters": {"type": "object", "properties": {}, "required": []}}
_CALLING = _ANSWER | {"content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "call_0001", "content": f"{_PROBE}_result"}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return message | {"tool_calls": [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]}


class ChatWriter:
    """A template leaves out in silence what it does not know, so this tries each such part on it first."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.template = tokenizer, tokenizer.chat_template
        self._known: dict[str, bool] = {}
        self.answers = AnswerFinder(tokenizer, self._render)

    def write(self, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[str, list[range]]:
        """The text, and the characters of each answer that gets a loss, with the mark that ends it."""
        from jinja2 import TemplateError

        if options.get("tools"):
            self._require("tools", [_QUESTION, _ANSWER], tools=[{"type": "function", "function": _TOOL}])
        turns = [self._for_the_template(each) for each in messages]
        try:
            text = self._render(turns, **options)
            spans = self.answers.find_all(text, turns, options)
        except (TemplateError, TypeError) as error:
            raise ConfigurationError(f"the model's chat template refuses these messages: {error}") from None
        require_all_written(text, turns, spans)
        return text, [span for place, span in spans.items() if messages[place].get("train", True)]

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        template = None if self.template else PLAIN_TEMPLATE
        return str(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _writes(self, part: str, messages: Sequence[Message], wanted: str = _PROBE, **options: Any) -> bool:
        if part not in self._known:
            try:
                self._known[part] = wanted in self._render(messages, **options)
            except Exception:
                self._known[part] = False
        return self._known[part]

    def _require(self, part: str, messages: Sequence[Message], wanted: str = _PROBE, **options: Any) -> None:
        if not self._writes(part, messages, wanted, **options):
            raise ConfigurationError(f"the model's chat template has no place for {part}. {_OTHER_TEMPLATE}")

    def _for_the_template(self, given: Message) -> Message:
        message = {key: value for key, value in given.items() if key not in ("train", "reasoning_content")}
        if message["role"] == "developer" and "developer" not in str(self.template):
            message["role"] = "system"
        if message["role"] == "system":
            self._require("a system message", [{"role": "system", "content": _PROBE}, _QUESTION, _ANSWER])
        if "tool_calls" in message and not self._writes("arguments as an object", [_QUESTION, _CALLING]):
            self._require("tool calls", [_QUESTION, _with_arguments_as_text(_CALLING)])
            message = _with_arguments_as_text(message)
        if message["role"] == "tool":
            takes_object = self._writes("arguments as an object", [_QUESTION, _CALLING])
            calling = _CALLING if takes_object else _with_arguments_as_text(_CALLING)
            self._require("tool results", [_QUESTION, calling, _RESULT], _RESULT["content"])
        if "reasoning_content" in given:
            keys = "reasoning_content", "thinking", "reasoning"
            like, wanted = _CALLING if "tool_calls" in given else _ANSWER, f"{_PROBE}_reasoning"
            found = (key for key in keys if self._writes(f"{key} {like}", [_QUESTION, like | {key: wanted}], wanted))
            key = next(found, None)
            if key is None:
                raise ConfigurationError(f"the model's chat template has no place for reasoning. {_OTHER_TEMPLATE}")
            message[key] = given["reasoning_content"]
        return message
