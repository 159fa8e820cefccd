"""Finding a task's columns in a file, and checking each row's values."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from abreast.errors import ConfigurationError, listed, suggestion
from abreast.recipes.files.records import ROW_LIMIT, Place
from abreast.recipes.files.sources import Source

# A layout of a task's data: for each role, the names that its column usually has.
Form = Mapping[str, Sequence[str]]
# A row's values by role: text, and for "messages" a list of {"role": ..., "content": ...}.
Row = dict[str, Any]

# Roles whose column a form can do without, and whose cells may be empty.
OPTIONAL = ("context", "pair", "system")
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    # In order of preference.
    forms: Sequence[Form]
    # The columns that the user has named, by role.
    named: Mapping[str, str]
    # The notices about files with unused columns, in the order in which the files were read.
    choices: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self._possible():
            ways = " or ".join(" + ".join(f"{role}_column" for role in form) for form in self.forms)
            given = " with ".join(f"{role}_column" for role in self.named)
            raise ConfigurationError(f"This task cannot use {given}. It takes {ways}.")

    def rows_of(self, source: Source, counts: Counter[str]) -> Iterator[tuple[Place, Row]]:
        """Leaves out the empty rows, and counts them."""
        for records in source.records(lambda names: bool(self._matches(names))):
            chosen: dict[str, str] = {}
            keys: tuple[str, ...] = ()
            own: dict[str, str | None] = {}
            for place, record in records:
                row = None
                if any(value not in (None, "", []) for value in record.values()):
                    values = _flattened(record)
                    chosen = chosen or self._choose(list(values), place)
                    if tuple(values) != keys:
                        keys = tuple(values)
                        own = {role: _find(name, keys) for role, name in chosen.items()}
                    row = _checked({role: values.get(name or "") for role, name in own.items()}, chosen, own, place)
                if row is None:
                    counts["empty"] += 1
                else:
                    yield place, row

    def _possible(self) -> list[Form]:
        return [form for form in self.forms if self.named.keys() <= form.keys()]

    def _matches(self, names: Sequence[str]) -> dict[str, list[str]]:
        """For the first form that fits, the columns that could play each role."""
        for form in self._possible():
            free = [name for name in names if _plain(name) not in map(_plain, self.named.values())]
            found = {
                role: [name for name in names if _plain(name) == _plain(self.named[role])]
                if role in self.named
                else [name for name in free if _plain(name) in map(_plain, usual)]
                for role, usual in form.items()
            }
            if all(each or (role in OPTIONAL and role not in self.named) for role, each in found.items()):
                return {role: each for role, each in found.items() if each}
        return {}

    def _choose(self, names: list[str], place: Place) -> dict[str, str]:
        found = self._matches(names)
        for role, candidates in found.items():
            # The role's own name, or the very spelling that was asked for, settles it.
            exact = [name for name in candidates if name == self.named.get(role)]
            found[role] = candidates = exact or [name for name in candidates if _plain(name) == role] or candidates
            if len(candidates) > 1:
                raise place.error(
                    f"the {role} could be in {' or in '.join(map(repr, candidates))}. Say which with {role}_column."
                )
        if found:
            chosen = {role: candidates[0] for role, candidates in found.items()}
            if spare := [repr(name[:40]) for name in names if name not in chosen.values()]:
                used = ", ".join(f"{name!r} as the {role}" for role, name in chosen.items())
                self.choices[f"Columns: {used}. Not used: {listed(spare)}."] = None
            return chosen
        for role, name in self.named.items():
            if _plain(name) not in map(_plain, names):
                raise place.error(f"{role}_column is {name!r}, and there is no such column. {suggestion(name, names)}")
        ways = dict.fromkeys(
            " and ".join(f"{r}_column" for r in form if r not in OPTIONAL) for form in self._possible()
        )
        raise place.error(
            f"cannot tell what to use of the columns {listed(repr(name[:40]) for name in names)}. Name them with "
            f"{', or '.join(ways)}. A table needs a header."
        )


def _flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    """{"translation": {"en": ...}} has the column "translation.en"."""
    values: dict[str, Any] = {}
    for name, value in record.items():
        values |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return values


def _find(name: str, keys: Sequence[str]) -> str | None:
    return name if name in keys else next((key for key in keys if _plain(key) == _plain(name)), None)


def _checked(values: Row, chosen: Mapping[str, str], own: Mapping[str, str | None], place: Place) -> Row | None:
    for role, name in own.items():
        if name is None and role not in OPTIONAL:
            raise place.error(f"the row has no {chosen[role]!r}. Add it, or remove the row.")
    row: Row = {
        role: _messages(value, place) if role == "messages" else _text(value, chosen[role], place)
        for role, value in values.items()
    }
    if "label" in row:
        row["label"] = row["label"].strip()
    first, *answers = (role for role in row if role not in OPTIONAL)
    is_blank = {role: not (value if role == "messages" else value.strip()) for role, value in row.items()}
    if is_blank[first] or any(is_blank[role] for role in answers if role != "label"):
        return None
    if is_blank.get("label"):
        raise place.error(f"the row's {chosen['label']!r} is empty. Give it a label, or remove the row.")
    return row


def _text(value: Any, name: str, place: Place) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise place.error(f"{name!r} must be text, and is a {type(value).__name__}.")
    if len(value) > ROW_LIMIT:
        raise place.too_long()
    if not value.isascii() and (half := _SURROGATE.search(value)):
        raise place.error(
            f"{name!r} holds half of a character ({half[0]!r}), as text that was cut off does. Remove it."
        )
    return value


def _messages(value: Any, place: Place) -> list[dict[str, str]]:
    if isinstance(value, str) and value.strip():
        # A table's cell can hold them only as JSON.
        try:
            value = json.loads(value)
        except ValueError:
            value = [None]
    messages = []
    for message in (value or []) if isinstance(value, list | str | None) else [None]:
        fields = {key.lower(): each for key, each in message.items()} if isinstance(message, dict) else {}
        role = fields.get("role") or fields.get("from")
        if not isinstance(role, str) or not fields.keys() & {"content", "value"} or fields.get("tool_calls"):
            raise place.error('messages must be a list of {"role": ..., "content": ...}, with text as the content.')
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
            content = "".join(_text(part.get("text"), "text", place) for part in content)
        content = _text(content, "content", place)
        messages.append({"role": _SPEAKERS.get(role.lower(), role.lower()), "content": content})
    return messages
