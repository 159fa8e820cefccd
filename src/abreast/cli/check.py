"""`abreast check`: runs a script or a config file up to its first `fit`, and checks that job."""

import argparse
import functools
import io
import os
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn

from abreast.cli.parser import Parser, count
from abreast.errors import ConfigurationError
from abreast.tools.check.comparison import run_comparisons
from abreast.tools.check.runs import Fit
from abreast.trainer.trainer import Trainer


class _Reached(BaseException):
    """Leaves the script, past any `except Exception` in it."""


def run_check(summary: str, arguments: list[str]) -> NoReturn:
    usage = "abreast check [options] SCRIPT.py [its arguments]\n       abreast check [options] --config FILE.yaml [...]"
    parser = Parser("check", summary, usage=usage)
    parser.add_argument("--devices", type=count, default=2, help="The CPU processes to compare with one (2).")
    parser.add_argument("--strategy", help="By default, the job's own.")
    parser.add_argument("--steps", type=count, default=6, help="The updates in each run (6).")
    parser.add_argument(
        "-c", "--config", "--model", dest="flags", nargs=argparse.REMAINDER, help="As for `abreast fit`."
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="It runs up to its first fit.")
    options = parser.parse_args(arguments)
    flags = None if options.flags is None else arguments[-len(options.flags) - 1 :]
    if flags is None and not (options.script and os.path.isfile(options.script[0])):
        raise ConfigurationError("Name the script to check, or give --config FILE.yaml. See `abreast check --help`.")
    (trainer, fit), again = _run_up_to_fit(options.script, flags, options.devices), None
    if flags is None:
        # Build the job again, as a second rank would. Some scripts cannot run twice in one process.
        with suppress(Exception, SystemExit), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            again = _run_up_to_fit(options.script, None, options.devices)
    print(f"Rehearsing {options.steps} steps on the CPU, several times over.", flush=True)
    verdicts = run_comparisons(trainer, fit, options.devices, options.strategy, options.steps, again)
    sys.exit(0 if verdicts.passed else 1)


def _run_up_to_fit(script: list[str], flags: list[str] | None, devices: int) -> tuple[Trainer, Fit]:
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
            runpy.run_path(script[0], run_name="__main__")
    except _Reached as reached:
        return reached.args
    finally:
        Trainer.__init__, Trainer.fit = build, fit  # type: ignore[method-assign]
    raise ConfigurationError("The script has ended without calling fit, so there is nothing to check.")
