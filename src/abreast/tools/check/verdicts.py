"""What `check` returns and prints."""

import textwrap
from dataclasses import dataclass

_WORDS = {True: "same", False: "DIFFERS", None: "not judged"}


@dataclass(frozen=True)
class Verdict:
    comparison: str
    # None where it could not be judged.
    same: bool | None
    detail: str
    # Where they first differ.
    step: int | None = None
    name: str | None = None
    cause: str | None = None


class Verdicts(list[Verdict]):
    @property
    def passed(self) -> bool:
        return all(verdict.same is not False for verdict in self)

    def __str__(self) -> str:
        width, lines = max(len(verdict.comparison) for verdict in self), []
        for verdict in self:
            lines.append(f"{verdict.comparison:<{width}}  {_WORDS[verdict.same]:<10}  {verdict.detail}")
            if verdict.cause:
                lines.append(
                    textwrap.fill(verdict.cause, 110, initial_indent="    Likely cause: ", subsequent_indent="    ")
                )
        return "\n".join(lines)
