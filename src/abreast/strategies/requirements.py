"""Whether an outside engine is installed, found without importing it."""

import re
from importlib import metadata


def missing_package(name: str, oldest: str, install: str, *, below: str | None = None) -> str | None:
    """One line that says what to install, or None if a fitting version is there."""
    try:
        found = metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"{name} is not installed. Run: {install}"
    if _numbers(found) < _numbers(oldest):
        return f"{name} {found} is older than {oldest}, the oldest that is supported. Run: {install}"
    if below is not None and _numbers(found) >= _numbers(below):
        return f"{name} {found} is installed, and only versions below {below} are supported. Run: {install}"
    return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
