"""A row's tokens for next-token prediction, and which of them get a loss."""

import bisect
from collections.abc import Sequence
from typing import Any

from abreast.errors import ConfigurationError
from abreast.recipes.batching import IGNORED
from abreast.recipes.chat import ChatWriter
from abreast.recipes.messages import Message
from abreast.recipes.rows import IS_INSTRUCTION, TOKEN_MASKS, Row

# The roles that only a chat has a place for.
OF_A_CHAT = "system", "history", "tools", "chat_template_kwargs"
# A row's tokens, and their labels.
Tokens = tuple[list[int], list[int]]


class CausalTokeniser:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._tokenizer, self._vocabulary_size = tokenizer, vocabulary_size
        self.chat = ChatWriter(tokenizer)

    def encode(self, rows: Sequence[Row]) -> list[Tokens]:
        # Texts go to the tokenizer together, which is several times faster.
        plain = {place: _opening_of(row) for place, row in enumerate(rows) if self._is_plain(row)}
        encoded = self._tokenizer(list(plain.values()), verbose=False)["input_ids"] if plain else []
        openings = dict(zip(plain, encoded, strict=True))
        return [self._tokens_of(row, openings.get(place)) for place, row in enumerate(rows)]

    def _tokens_of(self, row: Row, opening: list[int] | None) -> Tokens:
        if opening is not None:
            return self._plain(row, opening)
        return self._given(row) if "input_ids" in row else self._chat(row)

    def _is_plain(self, row: Row) -> bool:
        if "prompt" not in row or "text" in row:
            return "text" in row
        is_templated = (self.chat.answers.end_of_turn or "\0") in row["prompt"]
        is_asked = self.chat.template and (row.get(IS_INSTRUCTION) or row.get("context")) and not is_templated
        return not is_asked and not any(row.get(role) for role in OF_A_CHAT)

    def _plain(self, row: Row, tokens: list[int]) -> Tokens:
        tokenizer, opening = self._tokenizer, _opening_of(row)
        # The tokenizer may add marks that a templated text has already, and some add the end-of-text token.
        if tokens[-1:] == [tokenizer.eos_token_id] and (
            not opening.endswith(tokenizer.eos_token) or self._ends_twice(opening, tokens)
        ):
            tokens = tokens[:-1]
        if tokens[:2] == [tokenizer.bos_token_id] * 2 and not opening.startswith(2 * tokenizer.bos_token):
            tokens = tokens[1:]
        if "text" in row:
            tokens = tokens + self._ending(opening)
            return tokens, tokens
        answer = tokenizer(row["completion"], add_special_tokens=False, verbose=False)["input_ids"]
        answer += self._ending(row["completion"])
        return tokens + answer, [IGNORED] * len(tokens) + answer

    def _ends_twice(self, text: str, tokens: list[int]) -> bool:
        return tokens[-2:] == [self._tokenizer.eos_token_id] * 2 and not text.endswith(2 * self._tokenizer.eos_token)

    def _ending(self, text: str) -> list[int]:
        marks = tuple(filter(None, [self._tokenizer.eos_token, self.chat.answers.end_of_turn]))
        return [] if text.rstrip().endswith(marks) else [self._tokenizer.eos_token_id]

    def _chat(self, row: Row) -> Tokens:
        options = row.get("chat_template_kwargs", {}) | ({"tools": row["tools"]} if row.get("tools") else {})
        text, answers = self.chat.write(_messages_in(row), options)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise ConfigurationError("chats need a fast tokenizer, which can tell where each token stands.")
        # A token is in an answer if its last character is, and so lies after an odd number of these.
        edges = [edge for answer in answers for edge in (answer.start, answer.stop)]
        labels = [
            token if bisect.bisect_right(edges, max(start, end - 1)) % 2 else IGNORED
            for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]
        return encoded["input_ids"], labels

    def _given(self, row: Row) -> Tokens:
        tokens, size = row["input_ids"], self._vocabulary_size
        labels, masks = row.get("labels") or tokens, {role: row[role] for role in TOKEN_MASKS if row.get(role)}
        for role, values in (masks | {"labels": labels}).items():
            if len(values) != len(tokens):
                raise ConfigurationError(f"the row has {len(tokens)} input_ids, and {len(values)} {role}.")
        for token in (each for each in tokens if not 0 <= each < size):
            raise ConfigurationError(
                f"the row has the token {token}, and the model has {size:,}. Use its own tokenizer."
            )
        if any(label not in (token, IGNORED) for token, label in zip(tokens, labels, strict=True)):
            raise ConfigurationError(f"each label must be the token beside it, or {IGNORED}. Do not shift them.")
        places = [place for place, is_real in enumerate(masks.get("attention_mask", [1] * len(tokens))) if is_real]
        return [tokens[n] for n in places], [
            labels[n] if all(m[n] for m in masks.values()) else IGNORED for n in places
        ]


def _opening_of(row: Row) -> str:
    if "text" in row:
        return str(row["text"])
    opening, answer = _request_in(row), row["completion"]
    is_glued = (row.get(IS_INSTRUCTION) or row.get("context")) and not (opening[-1:].isspace() or answer[:1].isspace())
    return opening + "\n\n" * bool(is_glued)


def _request_in(row: Row) -> str:
    return "\n\n".join(filter(None, [row["prompt"], row.get("context")]))


def _messages_in(row: Row) -> list[Message]:
    messages: list[Message] = row.get("messages") or [
        *row.get("history", ()),
        {"role": "user", "content": _request_in(row)},
        {"role": "assistant", "content": row["completion"]},
    ]
    if not row.get("system") or messages[0] == {"role": "system", "content": row["system"]}:
        return messages
    if messages[0]["role"] == "system":
        raise ConfigurationError("the row has a system message, and another in its system column. Keep one.")
    return [{"role": "system", "content": row["system"]}, *messages]
