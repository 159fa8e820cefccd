"""What the readers of all formats share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from abreast.errors import ConfigurationError

# In characters. A longer row is more likely a file with no line ends, or a quote that is never closed.
ROW_LIMIT = 1_000_000


class Place(NamedTuple):
    file: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def error(self, cause: str) -> ConfigurationError:
        return ConfigurationError(f"{self}: {cause}")

    def too_long(self, advice: str = "Split it into several rows.") -> ConfigurationError:
        return self.error(f"the row is longer than the limit of {ROW_LIMIT:,} characters. {advice}")


# A row's values by their column's name. An empty row has no values.
Records = Iterator[tuple[Place, dict[str, Any]]]
# Whether a row of names holds the columns that are looked for.
IsHeader = Callable[[Sequence[str]], bool]
