"""A text file's lines, whatever its encoding and line ends, without holding it in memory."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from abreast.errors import ConfigurationError
from abreast.recipes.files.records import ROW_LIMIT, Place
from abreast.utils.text import marked_encoding

_CHUNK_BYTES = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_BINARY = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1": "a Parquet file", b"\x1f\x8b": "compressed"}


def _open_bytes(path: str) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.lower().endswith(".gz") else open(path, "rb")


@contextmanager
def opened(path: str) -> Iterator[TextIO]:
    try:
        encoding = _encoding_of(path)
        with io.TextIOWrapper(_open_bytes(path), encoding, newline=None) as file:
            yield file
    except UnicodeError as error:
        raise ConfigurationError(f"{path} is cut short or is not text ({error}). Save it as UTF-8.") from None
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


def _encoding_of(path: str) -> str:
    with _open_bytes(path) as file:
        chunk = file.read(_CHUNK_BYTES)
        for mark, kind in _BINARY.items():
            if chunk.startswith(mark):
                raise ConfigurationError(
                    f"{path} is {kind}, which its name does not say. Rename it, or save it as CSV."
                )
        if (marked := marked_encoding(chunk)) not in (None, "utf-8-sig"):
            return str(marked)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        line, first_bad_line, bad, good = 1, 0, 0, 0
        while chunk:
            text = decoder.decode(chunk, final=len(chunk) < _CHUNK_BYTES)
            if not text.isascii():
                strays = len(_UNDECODED.findall(text))
                if strays and not bad:
                    first_bad_line = line + text.count("\n", 0, next(_UNDECODED.finditer(text)).start())
                bad, good = bad + strays, good + len(text) - len(text.encode("ascii", "ignore")) - strays
            line += text.count("\n")
            chunk = file.read(_CHUNK_BYTES)
    # A few pairs of Windows-1252 characters are valid UTF-8 by chance.
    if bad and good * 50 > bad:
        raise Place(path, first_bad_line).error(
            "this is not UTF-8, though other parts of the file are. Repair the line, or save the file in one encoding."
        )
    return "cp1252" if bad else "utf-8-sig"
