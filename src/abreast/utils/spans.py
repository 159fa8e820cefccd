"""Names for what a function is doing, which a hang report reads off a stuck rank's stack.

A span is attached to a function's code object, so it costs nothing when the function runs, and moves with it.
"""

import inspect
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Kind = Literal["entry", "purpose", "collective", "loading", "step", "device"]


class Span(NamedTuple):
    """One mark on a function.

    Args:
        kind: What the function is:
            "entry", a public call, above which lies only the script;
            "purpose", the reason for the collectives beneath it;
            "collective", a wait for other ranks;
            "loading", reading data;
            "step", running the model, where no healthy run stays for long;
            "device", a wait for the device.
        name: For a purpose, completes "rank 1 waits in ...".
    """

    kind: Kind
    name: str = ""


_spans: dict[CodeType, list[Span]] = {}


def span(kind: Kind, name: str = "") -> Callable[[T], T]:
    """Marks a function, or every method that a class defines."""

    def mark(target: T) -> T:
        for member in vars(target).values() if isinstance(target, type) else [target]:
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function):
                _spans.setdefault(inspect.unwrap(function).__code__, []).append(Span(kind, name))
        return target

    return mark


def spans_of(frame: FrameType) -> list[Span]:
    return _spans.get(frame.f_code, [])
