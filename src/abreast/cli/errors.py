"""Turning jsonargparse's many-line errors into one line with a suggestion."""

import inspect
import pydoc
import re
from collections.abc import Iterable

from abreast import callbacks, loggers, strategies
from abreast.errors import suggestion
from abreast.strategies import registry


def explain(error: str, keys: Iterable[str]) -> str:
    """`keys` are the dotted names that the parser accepts."""
    key = _find(r'Parser key "([^"]+)"', error)
    class_path = _find(r"class_path '([^']+)'", error)
    if extra := _find(r"unrecognized arguments: (\S+)", error):
        if not extra.startswith("-"):
            return f"Unexpected argument {extra!r}. Write --trainer.devices 2 or --config FILE."
        return _unknown(extra.lstrip("-").partition("=")[0], keys)
    if group := re.search(r"Group '([^']+)' does not accept option '([^']+)'", error):
        return _unknown(f"{group[1]}.{group[2]}", keys)
    if option := _find(r"Option '([^']+)' is not accepted", error):
        if class_path is None:
            return _unknown(f"{key}.{option}" if key else option, keys)
        names = _arguments_of(class_path)
        return f"{class_path} has no argument {option!r}. {suggestion(option, names) if names else 'It takes none.'}"
    if missing := _find(r"the following arguments are required: (.+)", error):
        if missing == "model":
            return "No model is given. Name its class: --model my_file.MyModule, or model: in a --config file."
        return f"{class_path or key} needs a value for {missing}."
    if name := _find(r"Expected a dot import path string: (\S+)", error):
        if key == "trainer.strategy" and name in registry.names():
            return f"To give a strategy options, name its class: --{key} {registry.look_up(name).cls.__name__}."
        known = [*callbacks.__all__, *loggers.__all__, *strategies.__all__]
        advice = suggestion(name, known) if key not in ("model", "data") else "Write it as my_file.MyClass."
        return f"{key}: unknown class {name!r}. {advice}"
    if absent := re.search(r"module '([^']+)' has no attribute '([^']+)'", error):
        classes = [name for name, _ in inspect.getmembers(pydoc.locate(absent[1]), inspect.isclass)]
        return f"{key}: {absent[1]} has no class {absent[2]!r}. {suggestion(absent[2], classes)}"
    if package := _find(r"No module named '([^']+)'", error):
        return f"{key}: cannot import {package!r}. Run from the folder that holds it, or install it."
    return _wrong_value(error)


def _find(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _unknown(name: str, keys: Iterable[str]) -> str:
    known = list(keys)
    # A setting that is spelt right, but has lost its group.
    grouped = [key for key in known if key.endswith(f".{name}")]
    return f"Unknown setting {name!r}. {suggestion(grouped[0] if grouped else name, known)}"


def _arguments_of(class_path: str) -> list[str]:
    for candidate in class_path, f"abreast.callbacks.{class_path}", f"abreast.strategies.{class_path}":
        if inspect.isclass(found := pydoc.locate(candidate)):
            return list(inspect.signature(found).parameters)
    return []


def _wrong_value(error: str) -> str:
    path = ".".join(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', error)))
    types = [name for name in re.findall(r"Expected a <class '([^']+)'>", error) if name != "NoneType"]
    value = _find(r"(?:Given|Got) value: (.*)", error)
    if types and value is not None:
        return f"{path} must be {' or '.join(dict.fromkeys(types))}, not {value!r}."
    noise = ("Does not validate", "Subtypes:", "Errors:", "Given value", "NoneType", "Expected a path", "Parser key")
    lines = [line.strip(" -") for line in error.splitlines() if not any(word in line for word in noise)]
    detail = " ".join(dict.fromkeys(filter(None, lines))) or " ".join(error.split())
    return f"{path}: {detail}" if path else detail
