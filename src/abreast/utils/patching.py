"""Replacing attributes of the user's objects for the length of a call."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class PatchedMethod:
    """Calls `function`. Copied or pickled, it becomes `original`, so a copy of its owner is not tied to the run."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._function = function
        # Under this name, `inspect.signature` shows the original's arguments.
        self.__wrapped__ = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Built-ins only, so that the pickle loads without Abreast.
        return list.pop, ([self.__wrapped__],)


class Patches:
    """Attributes set on objects, never on their classes, and taken back in the opposite order."""

    def __init__(self) -> None:
        self._earlier: list[tuple[object, str, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._earlier.append((owner, name, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Make the method call `around(method, *args, **kwargs)`."""
        method = method_of(owner, name)
        self.set(owner, name, PatchedMethod(partial(around, method), method))

    def close(self) -> None:
        while self._earlier:
            owner, name, value = self._earlier.pop()
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


def method_of(owner: object, name: str) -> Callable[..., Any]:
    # Not the bound method, which a pickle would look up on the owner again, and so find the patch.
    return vars(owner).get(name) or partial(getattr(type(owner), name), owner)
