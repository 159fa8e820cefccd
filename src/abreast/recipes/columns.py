"""Finding a task's columns in a file."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from abreast.errors import ConfigurationError, listed, suggestion
from abreast.recipes.cells import is_blank
from abreast.recipes.files.records import Place, Records
from abreast.recipes.files.sources import Source
from abreast.recipes.rows import OPTIONAL, Row, refuse_other_kinds, row_of

__all__ = ["Columns", "Form", "Row"]

# A layout of a task's data: for each role, the names that its column usually has.
Form = Mapping[str, Sequence[str]]
# The roles that an option can name. The others' columns have their usual names.
NAMEABLE = "text", "pair", "label", "messages", "system", "prompt", "context", "completion", "source", "target"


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
            ways = (" + ".join(f"{role}_column" for role in form if role in NAMEABLE) for form in self.forms)
            given = " with ".join(f"{role}_column" for role in self.named)
            raise ConfigurationError(f"This task cannot use {given}. It takes {' or '.join(filter(None, ways))}.")

    def rows_of(self, source: Source, counts: Counter[str]) -> Iterator[tuple[Place, Row]]:
        """Leaves out the empty rows, and counts them."""
        for records in source.records(lambda names: self._form_for(names) is not None):
            for place, row in self._rows_in(records):
                if row is None:
                    counts["empty"] += 1
                else:
                    yield place, row

    def _rows_in(self, records: Records) -> Iterator[tuple[Place, Row | None]]:
        """The first row decides the form. Any row may add an optional column."""
        form: Form | None = None
        first: Place | None = None
        keys: tuple[str, ...] = ()
        # Each role's column in the file so far, and in this row.
        chosen: dict[str, str] = {}
        own: dict[str, str] = {}
        unused: dict[str, None] = {}
        is_for_writing = not any("label" in form for form in self.forms)
        for place, record in records:
            if all(map(is_blank, record.values())):
                yield place, None
                continue
            if is_for_writing:
                refuse_other_kinds(record, place, has_named_columns=bool(self.named))
            if tuple(values := _flattened(record)) != keys:
                keys, first = tuple(values), first or place
                form = form or self._form_for(keys) or self._refuse(keys, place)
                own = self._choose(form, keys, chosen, place)
                chosen = {role: (chosen | own)[role] for role in form if role in chosen or role in own}
                unused |= dict.fromkeys(name for name in keys if name not in own.values())
            yield place, row_of({role: values.get(own.get(role, "")) for role in chosen}, chosen, place, unused)
        if first is not None and (missing := self.named.keys() - chosen.keys()):
            raise self._no_such_column(min(missing), list(unused), first)
        if unused:
            used = ", ".join(f"{name!r} as the {role}" for role, name in chosen.items())
            self.choices[f"Columns: {used}. Not used: {listed(repr(name[:40]) for name in unused)}."] = None

    def _possible(self) -> list[Form]:
        return [form for form in self.forms if self.named.keys() <= form.keys()]

    def _candidates(self, form: Form, names: Sequence[str]) -> dict[str, list[str]]:
        """The columns that could play each role."""
        plain, taken = {name: _plain(name) for name in names}, set(map(_plain, self.named.values()))
        wanted = {
            role: {_plain(self.named[role])} if role in self.named else set(map(_plain, usual)) - taken
            for role, usual in form.items()
        }
        return {role: [name for name in names if plain[name] in each] for role, each in wanted.items()}

    def _form_for(self, names: Sequence[str]) -> Form | None:
        for form in self._possible():
            if all(found or role in OPTIONAL for role, found in self._candidates(form, names).items()):
                return form
        return None

    def _choose(self, form: Form, names: Sequence[str], earlier: Mapping[str, str], place: Place) -> dict[str, str]:
        chosen = {}
        for role, found in self._candidates(form, names).items():
            if role in earlier:
                found = [name for name in found if _plain(name) == _plain(earlier[role])]
            # The very spelling that was asked for, or the role's own name, settles it.
            exact = [name for name in found if name == earlier.get(role, self.named.get(role))]
            found = exact or [name for name in found if _plain(name) == _plain(role)] or found
            if len(found) > 1:
                way_out = f"Say which with {role}_column." if role in NAMEABLE else "Keep one."
                raise place.error(f"the {role} could be in {' or in '.join(map(repr, found))}. {way_out}")
            if found:
                chosen[role] = found[0]
            elif role not in OPTIONAL:
                raise place.error(f"the row has no {earlier[role]!r}. Add it, or remove the row.")
        return chosen

    def _refuse(self, names: Sequence[str], place: Place) -> Form:
        for role, name in self.named.items():
            if _plain(name) not in map(_plain, names) and role not in OPTIONAL:
                raise self._no_such_column(role, names, place)
        required = ([role for role in form if role in NAMEABLE and role not in OPTIONAL] for form in self._possible())
        ways = dict.fromkeys(" and ".join(f"{role}_column" for role in roles) for roles in required if roles)
        raise place.error(
            f"cannot tell what to use of the columns {listed(repr(name[:40]) for name in names)}. Name them with "
            f"{', or '.join(ways)}. A table needs a header."
        )

    def _no_such_column(self, role: str, names: Sequence[str], place: Place) -> ConfigurationError:
        name = self.named[role]
        return place.error(f"{role}_column is {name!r}, and there is no such column. {suggestion(name, names)}")


def _flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    """{"translation": {"en": ...}} has the column "translation.en"."""
    values: dict[str, Any] = {}
    for name, value in record.items():
        is_nested = isinstance(value, dict) and name not in ("tools", "chat_template_kwargs")
        values |= {f"{name}.{key}": inner for key, inner in value.items()} if is_nested else {name: value}
    return values
