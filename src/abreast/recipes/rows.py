"""A record's values, by their columns' roles, as the row that a task encodes."""

import re
from collections.abc import Mapping
from typing import Any

from abreast.recipes.cells import integers_of, is_blank, json_of, text_of
from abreast.recipes.files.records import Place
from abreast.recipes.messages import MEDIA, TRL_ROUTE, history_of, media_error, messages_of, tools_of

# Text by role. "messages", "history" and "tools" are lists, and "input_ids" and its companions are lists of numbers.
Row = dict[str, Any]

TOKEN_MASKS = "attention_mask", "completion_mask", "assistant_masks", "loss_mask"
# Roles whose column a form can do without, and whose cells may be empty.
OPTIONAL = "context", "pair", "system", "history", "tools", "chat_template_kwargs", "labels", *TOKEN_MASKS
# True in a row whose prompt is something to answer, and not the start of a text.
IS_INSTRUCTION = "is_instruction"
# As a table's cell holds one.
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_INSTRUCTIONS = "instruction", "question", "query", "input"


def refuse_other_kinds(record: Mapping[str, Any], place: Place, *, has_named_columns: bool) -> None:
    """For a task that learns to write. It would learn a rejected answer, or one about an image that it cannot see."""
    values = {name.lower(): value for name, value in record.items() if not is_blank(value)}
    marks = {name: str(values.get(name)).lower() for name in ("label", "kto_tag")}
    has_answer = not values.keys().isdisjoint(("completion", "output", "response", "messages", "conversations"))
    if marks["kto_tag"] in ("false", "0") or (marks["label"] == "false" and has_answer):
        raise place.error(f"the row is marked as a bad answer. Remove such rows. Or: {TRL_ROUTE.format('KTOTrainer')}")
    if has_named_columns:
        return
    if "input_ids" in values and (packed := values.keys() & {"seq_lengths", "position_ids"}):
        raise place.error(f"{min(packed)!r} says that the row is packed. Give the rows one by one, and use packing.")
    last = chat[-1] if isinstance(chat := values.get("messages"), list) else None
    if (
        isinstance(last, dict)
        and last.get("role") == "user"
        and (beside := values.keys() & {"response", "completion", "output"})
    ):
        raise place.error(
            f"the answer is in {min(beside)!r}, beside the messages. Name both, as prompt_column and completion_column."
        )
    if {"chosen", "rejected"} <= values.keys():
        raise place.error(f"this is a preference pair, with 'chosen' and 'rejected'. {TRL_ROUTE.format('DPOTrainer')}")
    for name in values.keys() & MEDIA:
        raise media_error(name, place)


def row_of(values: Mapping[str, Any], columns: Mapping[str, str], place: Place, unused: dict[str, None]) -> Row | None:
    """None for an empty row. `values` and `columns` are by role, with the input first."""
    prompt = values.get("prompt")
    if "completion" in values and (isinstance(prompt, list) or _LIST_OF_MESSAGES.match(str(prompt))):
        return _conversation(values, columns, place, unused)
    row = {role: _checked(role, value, columns[role], place, unused) for role, value in values.items()}
    if "label" in row:
        row["label"] = row["label"].strip()
    required = {
        role: value.strip() if isinstance(value, str) else value for role, value in row.items() if role not in OPTIONAL
    }
    if not all(value for role, value in required.items() if role != "label"):
        return None
    if not required.get("label", True):
        raise place.error(f"the row's {columns['label']!r} is empty. Give it a label, or remove the row.")
    if "prompt" in row and "target" in row:
        return {"source": "\n\n".join(filter(None, [row["prompt"], row.get("context")])), "target": row["target"]}
    if "prompt" in row and columns["prompt"].strip().lower() in _INSTRUCTIONS:
        row[IS_INSTRUCTION] = True
    return row


def _conversation(
    values: Mapping[str, Any], columns: Mapping[str, str], place: Place, unused: dict[str, None]
) -> Row | None:
    """TRL's form, in which the prompt and the completion are lists of messages."""
    answer = values["completion"]
    if isinstance(answer, str) and answer.strip() and not _LIST_OF_MESSAGES.match(answer):
        answer = [{"role": "assistant", "content": answer}]
    prompt, completion = (messages_of(each, place, unused) for each in (values["prompt"], answer))
    for role in (role for role in ("context", "history") if not is_blank(values.get(role))):
        raise place.error(
            f"{columns[role]!r} does not go with a prompt that is a list of messages. Put it in that list."
        )
    others = (role for role in ("system", "tools", "chat_template_kwargs") if role in values)
    messages = [each | {"train": False} if each["role"] == "assistant" else each for each in prompt] + completion
    rest = {role: _checked(role, values[role], columns[role], place, unused) for role in others}
    return {"messages": messages} | rest if prompt and completion else None


def _checked(role: str, value: Any, column: str, place: Place, unused: dict[str, None]) -> Any:
    if role == "messages":
        return messages_of(value, place, unused)
    if role in ("tools", "history"):
        return tools_of(value, place) if role == "tools" else history_of(value, place)
    if role in ("input_ids", "labels", *TOKEN_MASKS):
        return integers_of(value, column, place)
    if role == "chat_template_kwargs":
        if not isinstance(options := json_of(value, column, place) or {}, dict):
            raise place.error(f"{column!r} must be a JSON object.")
        return options
    return text_of(value, column, place)
