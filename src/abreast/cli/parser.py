"""The parser of the commands that take plain flags."""

import argparse
from typing import Any, NoReturn

from abreast.errors import ConfigurationError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, summary: str, **options: Any) -> None:
        super().__init__(prog=f"abreast {command}", description=f"{summary}.", allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(f"{message}. See `{self.prog} --help`.")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
