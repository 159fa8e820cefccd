"""Patching a library when the script imports it, so that no library is imported that the script does not use."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from abreast.errors import warn


class _AfterImport(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Out of the table, so that the search below passes this finder by.
        if (actions := self.actions.pop(name, None)) is None:
            return None
        try:
            spec = find_spec(name)
        finally:
            self.actions[name] = actions
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                for action in dict.fromkeys(actions):
                    action(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


_finder = _AfterImport()


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function or a property in place, so that subclasses have it too. `around` gets the original first."""
    found = vars(owner).get(name) or getattr(owner, name)
    is_property = isinstance(found, property | functools.cached_property)
    stock: Any = (found.fget if isinstance(found, property) else found.func) if is_property else found

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    if isinstance(found, functools.cached_property):
        found.func = wrapped
    else:
        setattr(owner, name, found.getter(wrapped) if is_property else wrapped)


@functools.cache
def warn_of_untested(package: str, version: str, tested: str) -> None:
    """`tested` is a major and a minor version."""
    if version.split(".")[:2] != tested.split("."):
        warn(
            f"Abreast replaces the loop of {package} {tested}, and this is {version}. Run `abreast check` on your "
            f"script before you rely on it, or: pip install '{package}=={tested}.*'"
        )
