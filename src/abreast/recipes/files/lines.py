"""A text file's lines, whatever its encoding and line ends, without holding it in memory."""

import functools
import gzip
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from abreast.errors import ConfigurationError
from abreast.recipes.files.records import ROW_LIMIT, Place
from abreast.utils.text import marked_encoding

UTF_8 = "utf-8-sig"
_SAMPLE_BYTES = 1 << 17
_LEAST_CONFIDENCE = 0.1
_UNDECODED = re.compile("[\udc80-\udcff]")
_BINARY = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1": "a Parquet file", b"\x1f\x8b": "compressed"}


def _open_bytes(path: str) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.lower().endswith(".gz") else open(path, "rb")


@contextmanager
def opened(path: str, encoding: str | None = None) -> Iterator[TextIO]:
    try:
        with _open_bytes(path) as raw:
            start = raw.read(4)
        for kind in (kind for mark, kind in _BINARY.items() if start.startswith(mark)):
            raise ConfigurationError(f"{path} is {kind}, which its name does not say. Rename it, or save it as CSV.")
        encoding = encoding or encoding_of(path)
        with io.TextIOWrapper(_open_bytes(path), encoding, newline=None) as file:
            yield file
    except UnicodeError as error:
        raise ConfigurationError(
            f"{path} is cut short or is not {encoding} text ({error}). Save it as UTF-8, or name its encoding."
        ) from None
    except (OSError, EOFError) as error:
        raise ConfigurationError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def lines_of(file: TextIO, path: str) -> Iterator[str]:
    number = 0
    while line := file.readline(ROW_LIMIT + 2):
        number += 1
        if len(line) > ROW_LIMIT + line.endswith("\n"):
            raise Place(path, number).too_long()
        # Files that were joined keep each part's mark, and DOS ends a file with one of its own.
        yield line.lstrip("\ufeff").rstrip("\x1a")


def encoding_of(path: str) -> str:
    return _encoding_of(path, (stat := os.stat(path)).st_size, stat.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _encoding_of(path: str, size: int, changed: int) -> str:
    with _open_bytes(path) as file:
        start = file.read(4)
    if (marked := marked_encoding(start)) not in (None, UTF_8):
        return str(marked)
    sample, first_bad_line, bad, good = bytearray(), 0, 0, 0
    with io.TextIOWrapper(_open_bytes(path), UTF_8, "surrogateescape") as text:
        for number, line in enumerate(lines_of(text, path), start=1):
            if not line.isascii() and _UNDECODED.search(line):
                first_bad_line, bad = first_bad_line or number, bad + 1
                sample += line.encode("utf-8", "surrogateescape") if len(sample) < _SAMPLE_BYTES else b""
            else:
                good += not line.isascii()
    if not bad:
        return UTF_8
    # A few short lines in another encoding are valid UTF-8 by chance.
    if good * 10 > bad:
        raise Place(path, first_bad_line).error(
            "this is not UTF-8, though other parts of the file are. Repair the line, or save the file in one encoding."
        )
    import chardet

    found = chardet.detect(bytes(sample), encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    # A few accents tell nothing, and are most often from Western Windows.
    return (found["confidence"] > _LEAST_CONFIDENCE and found["encoding"]) or "Windows-1252"
