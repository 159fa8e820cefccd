"""Replacing a method of one of the user's objects for the length of a call."""

from collections.abc import Callable
from typing import Any


class StandIn:
    """Calls `function`. Copied or pickled, it becomes `original`, so a copy of its owner is not tied to the run."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._function = function
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Built-ins only, so that the pickle loads without Abreast.
        return list.pop, ([self._original],)
