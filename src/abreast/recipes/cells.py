"""One value of a row, checked: as text, as JSON or as tokens."""

import json
import math
import re
from typing import Any

from abreast.recipes.files.json_rows import Number
from abreast.recipes.files.records import ROW_LIMIT, Place

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def text_of(value: Any, name: str, place: Place) -> str:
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
    return str(value)


def json_of(value: Any, name: str, place: Place) -> Any:
    """With its numbers as numbers. A table's cell, and some formats, hold it as text."""
    if type(value) is not str:
        return _with_numbers(value)
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise place.error(f"{name!r} must be JSON, and is {value[:40]!r}.") from None


def integers_of(value: Any, name: str, place: Place) -> list[int]:
    numbers = json_of(value, name, place) or []
    if not isinstance(numbers, list) or not all(isinstance(each, int) for each in numbers):
        raise place.error(f"{name!r} must be a list of whole numbers.")
    return numbers


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return json.loads(value) if isinstance(value, Number) else value
