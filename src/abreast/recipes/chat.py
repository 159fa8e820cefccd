"""Finding the answers in a chat, as the tokenizer's own template writes it."""

from typing import Any

from abreast.errors import ConfigurationError

# For a model with no chat template. It is exported with the tokenizer, so that later prompts match the training.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


def answers_in(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[str, list[range]]:
    """The chat as text, and the characters of each answer with the mark that ends it."""
    from jinja2 import TemplateError

    def written(count: int, *, asking: bool = False) -> str:
        options = {"chat_template": None if tokenizer.chat_template else PLAIN_TEMPLATE}
        return str(
            tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=asking, **options)
        )

    try:
        text, spans = written(len(messages)), []
        for place, message in enumerate(messages):
            if message["role"] != "assistant" or not place:
                continue
            before, through = written(place, asking=True), written(place + 1).rstrip()
            if text.startswith(through) and through.startswith(before):
                spans.append(range(len(before), len(through)))
            else:
                spans.append(_search(text, message["content"].strip(), written(place), tokenizer.eos_token or ""))
    except TemplateError as error:
        raise ConfigurationError(f"the model's chat template refuses these messages: {error}") from None
    return text, spans


def _search(text: str, answer: str, earlier_turns: str, end_mark: str) -> range:
    """Some templates write a turn differently once another follows it, as those do that drop old reasoning."""
    shared = next((i for i, (a, b) in enumerate(zip(text, earlier_turns, strict=False)) if a != b), len(earlier_turns))
    for wanted in answer, answer.rpartition("</think>")[2].strip():
        for candidate in wanted + end_mark, wanted:
            if (start := text.find(candidate, shared)) >= 0:
                return range(start, start + len(candidate))
    raise ConfigurationError("the model's chat template changes an answer, so that it cannot be found in the text.")
