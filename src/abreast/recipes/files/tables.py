"""CSV and TSV, as spreadsheets and scripts write them. Every cell is text."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from abreast.errors import ConfigurationError
from abreast.recipes.files.lines import lines_of, opened
from abreast.recipes.files.records import ROW_LIMIT, IsHeader, Place, Records

_LINES_SEARCHED = 40
# For a table of one column, in which a comma is just a comma.
_NO_DELIMITER = "\x1f"


@dataclass
class _Header:
    line: int
    delimiter: str
    names: list[str]
    # As in "text, label".
    is_spaced: bool


def read_table(path: str, is_header: IsHeader, encoding: str | None = None) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    with opened(path, encoding) as file:
        header = _find_header(list(itertools.islice(lines_of(file, path), _LINES_SEARCHED)), path, is_header)
        if header is None:
            return
        if twice := next((name for name, count in Counter(header.names).items() if name and count > 1), None):
            raise Place(path, header.line).error(f"two columns are named {twice!r}. Rename one.")
        quoted = header.delimiter not in ("\t", _NO_DELIMITER) or _uses_quotes(file, path, header)
        for place, cells in _rows(file, path, header, quoted=quoted):
            if any(cell.strip() for cell in cells[len(header.names) :]):
                raise place.error(
                    f"the row has {len(cells)} cells, and the header {len(header.names)}. Put a cell that holds "
                    f"{header.delimiter!r} in double quotes."
                )
            # Files that were joined repeat their header.
            is_blank = not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == header.names
            yield (
                place,
                {} if is_blank else {name: cell for name, cell in zip(header.names, cells, strict=False) if name},
            )


def _find_header(lines: list[str], path: str, is_header: IsHeader) -> _Header | None:
    delimiters = "\t,;|" if ".csv" not in path.lower() else ",;\t|"
    readings = []
    for number, line in enumerate(lines, start=1):
        splits = ((each, next(csv.reader([line], delimiter=each, skipinitialspace=True), [])) for each in delimiters)
        delimiter, cells = max(splits, key=lambda split: len(split[1]))
        if any(map(str.strip, cells)) and not line.lower().startswith("sep="):
            is_spaced = len(cells) > 1 and line.count(f"{delimiter} ") >= len(cells) - 1
            names = [cell.strip() for cell in cells]
            readings.append(_Header(number, delimiter if len(cells) > 1 else _NO_DELIMITER, names, is_spaced))
    found = [reading for reading in readings if is_header(reading.names)]
    if not found:
        # Its names will be shown beside those that were looked for.
        return next((reading for reading in readings if sum(map(bool, reading.names)) > 1), next(iter(readings), None))
    # A title of one word may be a column's name too.
    is_title = sum(map(bool, found[0].names)) == 1 and found[1:] and sum(map(bool, found[1].names)) > 1
    return found[1] if is_title and found[1].line <= found[0].line + 3 else found[0]


def _uses_quotes(file: TextIO, path: str, header: _Header) -> bool:
    """Spreadsheets quote a cell that holds a quote or a line end. Scripts write TSV as it is, quotes and all."""
    try:
        cells = (cell for _, row in _rows(file, path, header, quoted=True) for cell in row)
        return not any("\n" in cell and header.delimiter in cell for cell in cells)
    except ConfigurationError:
        return False


def _rows(file: TextIO, path: str, header: _Header, *, quoted: bool) -> Iterator[tuple[Place, list[str]]]:
    file.seek(0)
    reader = csv.reader(
        itertools.islice(lines_of(file, path), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        place = Place(path, header.line + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise place.too_long("Look for a quote that is never closed.") from None
            raise place.error(
                f"a cell's quotes do not pair up ({error}). Put the whole cell in quotes, and write each quote in it "
                'as "".'
            ) from None
        if cells is None:
            return
        yield place, cells
