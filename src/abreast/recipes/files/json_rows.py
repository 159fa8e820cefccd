"""JSON Lines, and JSON that holds a list of rows. Numbers stay as they were typed."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from abreast.recipes.files.lines import lines_of, opened
from abreast.recipes.files.records import ROW_LIMIT, Place, Records

_AHEAD = 1 << 16
_GAP = re.compile(r"[\s\ufeff\x1a]*")
# A list of rows under a key, perhaps after some plain fields, as in {"version": 1, "data": [{...}]}.
_WRAPPER = re.compile(r'\{(?:\s*"[^"\\]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,)*\s*"(data|rows|examples|train)"\s*:\s*\[')


class Number(str):
    """A number as it was typed. It is text in a text column, and a number inside a tool call."""


class _Twice(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise _Twice(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return values


_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def read_json(path: str, encoding: str | None = None) -> Records:
    with opened(path, encoding) as file:
        head = file.read(_AHEAD)
        file.seek(0)
        start = head[_skip(head, 0) :]
        first_line = start.partition("\n")[0].strip()
        is_lines = ".json." not in f"{path.lower()}." and first_line not in ("{", "") and not start.startswith("[")
        values = _by_line(file, path) if is_lines and not _WRAPPER.match(start) else _Stream(file, path).values()
        for place, value in values:
            yield from _rows_in(value, place)


def _rows_in(value: Any, place: Place) -> Records:
    if isinstance(value, str):
        yield place, {"text": value}
    elif not isinstance(value, dict):
        kind = "a list" if isinstance(value, list) else json.dumps(value)
        raise place.error(f'a row must be an object such as {{"text": "..."}}, and this is {kind}.')
    elif (columns := _as_columns(value)) is None:
        yield place, value
    else:
        for number, cells in enumerate(zip(*columns, strict=True), start=1):
            yield Place(place.file, number, "row"), dict(zip(value, cells, strict=True))


def _as_columns(value: dict[str, Any]) -> list[list[Any]] | None:
    """A whole table in one object, as pandas writes it by default."""
    first = next(iter(value.values()), None)
    if not (isinstance(first, dict) and first and all(map(str.isdecimal, first))):
        return None
    is_table = all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values())
    return [[column[key] for key in first] for column in value.values()] if is_table else None


def _by_line(file: TextIO, path: str) -> Iterator[tuple[Place, Any]]:
    for number, line in enumerate(lines_of(file, path), start=1):
        place, text = Place(path, number), line.strip().removesuffix(",")
        try:
            yield place, _DECODER.decode(text) if text else {}
        except (ValueError, RecursionError) as error:
            raise place.error(_explained(error, text)) from None


def _explained(error: Exception, text: str) -> str:
    if isinstance(error, _Twice):
        return f"the key {error.args[0]!r} comes twice. Keep one."
    if not isinstance(error, json.JSONDecodeError):
        return "the row is nested too deeply."
    advice = " JSON takes straight double quotes." if text[error.pos : error.pos + 1] in ("'", "“", "”") else ""
    near = text[max(0, error.pos - 20) : error.pos + 20]
    return f"this is not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}).{advice}"


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    assert gap is not None
    return gap.end()


class _Stream:
    """Reads consecutive JSON values, however they are laid out in lines."""

    def __init__(self, file: TextIO, path: str) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[Place, Any]]:
        while self._next_character():
            wrapper = _WRAPPER.match(self._text, self._at)
            if wrapper or self._next_character() == "[":
                self._move_to(wrapper.end() if wrapper else self._at + 1)
                yield from self._items()
                if wrapper:
                    return self._end_wrapper()
            else:
                yield self._value()
        return None

    def _items(self) -> Iterator[tuple[Place, Any]]:
        while self._next_character() != "]":
            yield self._value()
            if self._next_character() == ",":
                self._move_to(self._at + 1)
            elif self._next_character() != "]":
                cause = "a comma is missing between two rows" if self._next_character() else "the file is cut short"
                raise self._place().error(f"{cause}.")
        self._move_to(self._at + 1)

    def _end_wrapper(self) -> None:
        if "[" in self._text[self._at :] + self._file.read(_AHEAD):
            raise self._place().error("the file holds several lists. Save the one that is meant by itself.")

    def _value(self) -> tuple[Place, Any]:
        place = self._place()
        for size in (_AHEAD << doubling for doubling in itertools.count()):
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                line = self._line + self._text.count("\n", self._at, getattr(error, "pos", 0))
                at_the_edge = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self._text) - 8 or error.msg.startswith("Unterminated")
                )
                if at_the_edge and len(self._text) - self._at > ROW_LIMIT:
                    raise place.too_long("Save the rows as a list, or as JSON Lines.") from None
                if not at_the_edge or not self._read(size):
                    raise Place(self._path, line).error(_explained(error, self._text)) from None
            else:
                if end - self._at > ROW_LIMIT:
                    raise place.too_long()
                self._move_to(end)
                return place, value
        raise AssertionError

    def _place(self) -> Place:
        return Place(self._path, self._line)

    def _next_character(self) -> str:
        while True:
            self._move_to(_skip(self._text, self._at))
            if len(self._text) - self._at > _AHEAD // 16 or not self._read(_AHEAD):
                return self._text[self._at : self._at + 1]

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _read(self, size: int) -> bool:
        if more := self._file.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
