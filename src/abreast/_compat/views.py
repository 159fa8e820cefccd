"""Declaring another library's private attributes, so that one test can check them all."""

from operator import attrgetter
from typing import Any


class View:
    """A subclass gives private attributes of `target` public names, with `private`."""

    def __init__(self, target: Any) -> None:
        self.target = target


def private(path: str) -> Any:
    """A property that reads and writes the attribute at this dotted path of a View's target."""
    holder, _, name = f"target.{path}".rpartition(".")
    find_holder = attrgetter(holder)
    return property(attrgetter(f"target.{path}"), lambda view, value: setattr(find_holder(view), name, value))
