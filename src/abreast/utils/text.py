"""Reading a text file as people really save it."""

import codecs
import os
from pathlib import Path

from abreast.errors import ConfigurationError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(name: str | os.PathLike[str], what: str) -> str:
    try:
        text = _decode(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise ConfigurationError(f"Cannot read {what} {name}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigurationError(f"{name} is not a text file. Save it as UTF-8.") from None
    # Indentation that was pasted from a web page.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").split("\n")
    return "\n".join(line.lstrip(" \xa0").rjust(len(line)).rstrip("\t") for line in lines)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zero bytes of UTF-16, show."""
    marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if marked is None and b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return marked


def _decode(content: bytes) -> str:
    try:
        return content.decode(marked_encoding(content) or "utf-8")
    except UnicodeDecodeError:
        return content.decode("cp1252")
