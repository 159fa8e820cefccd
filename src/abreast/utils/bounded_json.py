"""Parsing JSON that may be damaged. Python's parser recurses, and so fails or crashes on deep nesting."""

import itertools
import json
import re
from typing import Any

# The code that reads a manifest recurses too, with a few of Python's 1,000 frames for each level.
MAX_DEPTH = 150
_NOT_A_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+', re.DOTALL)


class TooDeepError(ValueError):
    pass


def check_depth(text: str) -> None:
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", text))
    if any(depth > MAX_DEPTH for depth in depths):
        raise TooDeepError(f"it is nested more than {MAX_DEPTH} levels deep")


def parse_json(content: bytes | str) -> Any:
    """Raises only `ValueError`."""
    text = content.decode(json.detect_encoding(content)) if isinstance(content, bytes) else content
    check_depth(text)
    return json.loads(text)
