"""`abreast check`: runs a script or a config file up to its first `fit`, and checks that job."""

import argparse
import functools
import io
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from abreast.cli.parser import Parser, count
from abreast.cli.run import split_trainer_flags
from abreast.errors import ConfigurationError
from abreast.integrations.check.comparison import check_script
from abreast.integrations.imports import after_import
from abreast.integrations.replacement import Replacement
from abreast.integrations.script import replacement_from
from abreast.tools.check.comparison import run_comparisons
from abreast.tools.check.runs import Fit
from abreast.trainer.trainer import Trainer

_CONFIG_FLAGS = "-c", "--config", "--model"
_OTHER_TRAINERS = "lightning.pytorch", "pytorch_lightning", "transformers.trainer"


class _Reached(BaseException):
    """Leaves the script, past any `except Exception` in it."""


def run_check(summary: str, arguments: list[str]) -> NoReturn:
    usage = "abreast check [options] SCRIPT.py [its arguments]\n       abreast check [options] --config FILE.yaml [...]"
    parser = Parser("check", summary, usage=usage)
    parser.add_argument("--devices", type=count, default=2, help="The CPU processes to compare with one (2).")
    parser.add_argument("--strategy", help="By default, the job's own.")
    parser.add_argument("--steps", type=count, default=6, help="The updates in each run (6).")
    parser.add_argument(*_CONFIG_FLAGS, dest="flags", nargs=argparse.REMAINDER, help="As for `abreast fit`.")
    parser.add_argument(
        "--replace-trainer",
        action="store_true",
        help="As for `abreast run`. It is implied if the script makes a "
        "Trainer of Lightning, transformers or TRL, and by -m or --trainer.NAME before the script.",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="The script is a module, as in `python -m`.")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="It runs up to its first fit.")
    for_replacing, rest = split_trainer_flags(parser, arguments, until=_CONFIG_FLAGS)
    options = parser.parse_args(rest)
    flags = None if options.flags is None else arguments[-len(options.flags) - 1 :]
    if flags is None and not (options.script and (options.is_module or os.path.isfile(options.script[0]))):
        raise ConfigurationError("Name the script to check, or give --config FILE.yaml. See `abreast check --help`.")
    is_replaced = options.replace_trainer or options.is_module or for_replacing
    if is_replaced and flags is not None:
        raise ConfigurationError("With --config, put the Trainer's options after it, and leave --replace-trainer out.")
    if is_replaced or (found := _run_up_to_fit(options.script, flags, options.devices)) is None:
        _check_replaced(options, for_replacing)
    (trainer, fit), again = found, None
    if flags is None:
        # Build the job again, as a second rank would. Some scripts cannot run twice in one process.
        with suppress(Exception, SystemExit), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            again = _run_up_to_fit(options.script, None, options.devices)
    print(f"Rehearsing {options.steps} steps on the CPU, several times over.", flush=True)
    verdicts = run_comparisons(trainer, fit, options.devices, options.strategy, options.steps, again)
    sys.exit(0 if verdicts.passed else 1)


def _check_replaced(options: argparse.Namespace, flags: list[str]) -> NoReturn:
    replacement_from(flags).check()
    print(f"Rehearsing {options.steps} steps on the CPU, in four runs of the script.", flush=True)
    command = [*(["-m"] if options.is_module else []), *options.script]
    print(verdicts := check_script(flags, command, options.devices, options.strategy, options.steps))
    sys.exit(0 if verdicts.passed else 1)


@contextmanager
def _leaving_at_other_trainers() -> Iterator[None]:
    patches, is_open = ExitStack(), True

    def leave(*_: Any, **__: Any) -> None:
        raise _Reached

    def watch(module: ModuleType) -> None:
        # Where Lightning is not installed, its import paths may lead to `abreast.lightning`.
        if is_open and module.__name__ in _OTHER_TRAINERS:
            patches.enter_context(patch.object(module.Trainer, "__init__", leave))

    for name in _OTHER_TRAINERS:
        after_import(name, watch)
    patches.enter_context(patch.object(Replacement, "activate", leave))
    try:
        yield
    finally:
        is_open = False
        patches.close()


def _run_up_to_fit(script: list[str], flags: list[str] | None, devices: int) -> tuple[Trainer, Fit] | None:
    """None for a script that is written for another trainer."""
    build, fit = Trainer.__init__, Trainer.fit

    def on_the_cpu(self: Trainer, **options: Any) -> None:
        # The script may ask for hardware that is not here, and must start no ranks.
        here: dict[str, Any] = {"accelerator": "cpu", "devices": devices, "num_nodes": None, "launcher": "spawn"}
        is_elsewhere = str(getattr(given := options.get("strategy"), "name", given)).startswith(("single", "xla"))
        if not isinstance(given, str | None):
            given.devices = given.num_nodes = None
        here |= {"strategy": "ddp"} if is_elsewhere else {}
        build(self, **options | here)

    def stop(
        self: Trainer, model: Any, train_dataloaders: Any = None, val_dataloaders: Any = None, *_: Any, **__: Any
    ) -> None:
        raise _Reached(self, (model, train_dataloaders, val_dataloaders))

    Trainer.__init__, Trainer.fit = functools.wraps(build)(on_the_cpu), stop  # type: ignore[method-assign]
    try:
        if flags is not None:
            from abreast.cli.commands import run_command

            run_command("fit", "", flags)
        else:
            sys.argv = list(script)
            sys.path.insert(0, os.path.dirname(os.path.abspath(script[0])))
            # Run it as the main module, so that its classes are pickled by value for the ranks.
            with _leaving_at_other_trainers():
                runpy.run_path(script[0], run_name="__main__")
    except _Reached as reached:
        return reached.args or None
    finally:
        Trainer.__init__, Trainer.fit = build, fit  # type: ignore[method-assign]
    raise ConfigurationError("The script has ended without calling fit, so there is nothing to check.")
