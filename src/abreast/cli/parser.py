"""The parser of the commands that take plain flags."""

import argparse
from typing import Any, NoReturn

from abreast.errors import ConfigurationError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, summary: str, **options: Any) -> None:
        super().__init__(prog=f"abreast {command}", description=f"{summary}.", allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        vars(self).setdefault("_with_value", set()).update(names if action.nargs != 0 else ())
        return action

    def takes_value(self, flag: str) -> bool:
        return flag in vars(self)["_with_value"]

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
