"""Finding the answers in the text that a chat template has written."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from abreast.errors import ConfigurationError, warn
from abreast.recipes.messages import Message

_PROBE = "probe_of_abreast"


def _shared_start(first: str, second: str) -> str:
    return first if second.startswith(first) else os.path.commonprefix([first, second])  # noqa: RUF071 (text)


def require_all_written(text: str, turns: Sequence[Message], spans: Mapping[int, range]) -> None:
    """By one word of each message, since a template may trim or quote it. Some keep only the first of several calls."""
    position = 0
    for place, turn in enumerate(turns):
        span, role = spans.get(place), turn["role"]
        word = max(re.findall(r"\w+", turn["content"].rpartition("</think>")[2][:200]), key=len, default="")
        if span is None:
            if text.find(word, 0 if role in ("system", "developer") else position) < 0:
                raise ConfigurationError(f"the model's chat template leaves out message {place + 1}, from {role!r}.")
            continue
        answer, position = text[span.start : span.stop], span.start
        names = Counter(call["function"]["name"] for call in turn.get("tool_calls", ()))
        if any(answer.count(name) < count for name, count in names.items()):
            raise ConfigurationError(
                "the model's chat template has no place for several calls in one message. Split it."
            )
        if word not in answer:
            warn(
                "The model's chat template leaves out the text of a message that also calls a tool, so it gets no loss."
            )


class AnswerFinder:
    """`render` writes messages with the template."""

    def __init__(self, tokenizer: Any, render: Callable[..., str]) -> None:
        self._tokenizer, self._render = tokenizer, render
        marks = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._mark = re.compile(rf"\s*({'|'.join(map(re.escape, marks)) or '(?!)'})")

    @cached_property
    def end_of_turn(self) -> str | None:
        """The mark that follows an answer."""
        try:
            text = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}])
        except Exception:
            return None
        found = self._mark.match(text.rpartition(_PROBE)[2])
        return found and found[1]

    def find_all(self, text: str, turns: Sequence[Message], options: Mapping[str, Any]) -> dict[int, range]:
        """Each answer is written again after only its nearest turns, so that the time grows with the chat's length."""
        spans, position, question, answer = {}, 0, -1, -1
        head = int(turns[0]["role"] in ("system", "developer"))
        for place, turn in enumerate(turns):
            if turn["role"] == "user":
                question = place
            if turn["role"] != "assistant" or not place:
                continue
            nearest = [
                *range(head),
                *([question] if question >= 0 else []),
                *range(max(question + 1, answer, head), place),
            ]
            earlier = [turns[each] for each in nearest]
            # The turn before may hold the template's own words.
            words = earlier[-1]["content"].strip()
            if earlier[-1]["role"] != "assistant" and (found := text.find(words, position)) >= 0:
                position = found + len(words)
            spans[place] = span = self._find(text, position, earlier, turn, options)
            follows_at_once = place + 1 < len(turns) and turns[place + 1]["role"] == "assistant"
            position, answer = span.start if follows_at_once else span.stop, place
        return spans

    def _find(
        self, text: str, position: int, earlier: list[Message], turn: Message, options: Mapping[str, Any]
    ) -> range:
        # Only what follows the turn before counts, since earlier ones may be written differently in the whole chat.
        earlier = [*earlier[:-1], earlier[-1] | {"content": _PROBE}]
        asked = self._render(earlier, **{**options, "add_generation_prompt": True})
        answered = self._render([*earlier, turn], **options).rstrip()
        has_probe = _PROBE in asked and _PROBE in answered
        asked, answered = (each.rpartition(_PROBE)[2] if has_probe else each for each in (asked, answered))
        cut = len(_shared_start(asked, answered))
        # The template may open the reasoning, which it drops from earlier turns.
        opening, think, rest = asked[0 if has_probe else max(0, cut - 16) : cut].partition("<think>")
        if (found := text.find(opening, position)) >= 0:
            start = found + len(opening)
            start += len(think + rest) if text.startswith(think + rest, start) else 0
            if (stop := self._end_of(text, start, answered[cut:], turn)) is not None:
                return range(start, stop if self._has_end(text, start, stop) else self._through_mark(text, stop))
        raise ConfigurationError("the model's chat template changes an answer, so that it cannot be found in the text.")

    def _has_end(self, text: str, start: int, stop: int) -> bool:
        return self.end_of_turn is not None or text.endswith(self._tokenizer.eos_token, start, stop)

    def _through_mark(self, text: str, position: int) -> int:
        """Under GLM's templates, the next speaker's mark ends an answer."""
        return match.end() if (match := self._mark.match(text, position)) else position

    def _end_of(self, text: str, start: int, as_last: str, turn: Message) -> int | None:
        """Templates write an answer differently once a turn follows it: without reasoning, or with another mark."""
        calls = turn.get("tool_calls")
        words = calls[-1]["function"]["name"] if calls else turn["content"].rpartition("</think>")[2].strip()
        for skipped in range(max(0, as_last.rfind(words)) + 1):
            if text.startswith(as_last[skipped : skipped + 16], start) and text.startswith(as_last[skipped:], start):
                return start + len(as_last) - skipped
        found = text.find(words, start, start + 2 * len(as_last) + 64)
        if found < 0:
            return None
        # As far as the two agree, and then through the mark that ends the turn.
        tail = as_last[as_last.rfind(words) :] if words in as_last else words
        stop = found + len(_shared_start(tail, text[found : found + len(tail)]))
        ends = (match.end() for at in range(stop, found + len(words) - 1, -1) if (match := self._mark.match(text, at)))
        return max(stop, next(ends, stop))
