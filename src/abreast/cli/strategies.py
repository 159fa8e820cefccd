"""`abreast strategies`: every name, its options, and whether it can run here."""

import inspect
import textwrap

from abreast.errors import ConfigurationError
from abreast.strategies import Strategy, registry

_SHARED = list(inspect.signature(Strategy).parameters)


def print_strategies(arguments: list[str]) -> None:
    if arguments and arguments not in (["-h"], ["--help"]):
        raise ConfigurationError(f"`abreast strategies` takes no arguments, and was given {arguments[0]!r}.")
    for name in registry.names():
        try:
            cls, preset = registry.look_up(name)
        except ConfigurationError as error:
            print(f"{name}: cannot run: {error}")
            continue
        problem = cls.missing()
        print(f"{name}: {'ready' if problem is None else f'cannot run: {problem}'}")
        options = ", ".join(f"{option}={default!r}" for option, default in (_options(cls) | dict(preset)).items())
        print(textwrap.fill(f"{cls.__name__}({options})", 100, initial_indent=" " * 4, subsequent_indent=" " * 8))
    print(f"\nAll take {', '.join(_SHARED)}, which default to the Trainer's.")


def _options(cls: type[Strategy]) -> dict[str, object]:
    parameters = inspect.signature(cls).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty and parameter.name not in _SHARED
    }
