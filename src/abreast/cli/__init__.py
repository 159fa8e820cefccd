"""The `abreast` command."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from abreast.cli.run import restart_if_asked, run_script
from abreast.errors import CheckpointError, ConfigurationError, suggestion
from abreast.launch import failures, local_job
from abreast.launch.output import guard_output

_COMMANDS = {
    "fit": "Train a model, or resume a run",
    "validate": "Run validation_step over the validation data",
    "test": "Run test_step over the test data",
    "predict": "Run predict_step over the prediction data, and save the outputs",
    "finetune": "Fine-tune a Hugging Face model on your own file",
    "check": "Rehearse a job on the CPU: one process against several, and a resumed run against an unbroken one",
    "report": "Write one HTML page on one or several runs",
    "plan": "Estimate each strategy's memory on a device, without making the model",
    "inspect": "Show a checkpoint, and verify its files",
    "export": "Write a checkpoint's weights as one plain safetensors file, or all of it as Lightning's .ckpt",
    "run": "Run a script, and start it again from its checkpoint when a rank or a node is lost",
    "doctor": "Show versions, devices, the cluster and the engines, and try an all-reduce",
    "strategies": "List the strategies, their options, and whether they can run here",
}
_USAGE_ERROR = 2
# Their results are files, so they go on when their output fails. The other commands then have nothing left to do.
_WRITE_FILES = ("fit", "finetune", "predict", "run")


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return
    if command == "--version":
        from importlib.metadata import version

        print(f"abreast {version('abreast')}")
        return
    try:
        if command not in _COMMANDS:
            raise ConfigurationError(f"Unknown command {command!r}. {suggestion(command, _COMMANDS)}")
        # Only now, so that help and a misspelt command do not wait for torch.
        with guard_output() if command in _WRITE_FILES else nullcontext():
            _run(command, rest)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ConfigurationError, CheckpointError) as error:
        if isinstance(error, ConfigurationError):
            local_job.note_usage_error()
        failures.report(partial(print, f"abreast: error: {error}", file=sys.stderr))
        sys.exit(_USAGE_ERROR if isinstance(error, ConfigurationError) else 1)


def _run(command: str, arguments: list[str]) -> None:
    if command == "strategies":
        from abreast.cli.strategies import print_strategies

        print_strategies(arguments)
    elif command in ("inspect", "export"):
        from abreast.cli.checkpoints import run_export, run_inspect

        (run_inspect if command == "inspect" else run_export)(_COMMANDS[command], arguments)
    elif command == "finetune":
        restart_if_asked(command, arguments)
        from abreast.cli.finetune import run_finetune

        run_finetune(_COMMANDS[command], arguments)
    elif command == "check":
        from abreast.cli.check import run_check

        run_check(_COMMANDS[command], arguments)
    elif command == "report":
        from abreast.cli.report import run_report

        run_report(_COMMANDS[command], arguments)
    elif command == "run":
        run_script(_COMMANDS[command], arguments)
    elif command == "doctor":
        from abreast.cli.doctor import run_doctor

        run_doctor(_COMMANDS[command], arguments)
    else:
        if command == "fit":
            restart_if_asked(command, arguments)
        from abreast.cli.commands import run_command

        run_command(command, _COMMANDS[command], arguments)


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in _COMMANDS.items())
    return (
        "usage: abreast COMMAND [--config FILE.yaml] [--trainer.devices 2 ...]\n\n"
        f"commands:\n{commands}\n\n"
        "`abreast COMMAND --help` lists a command's settings."
    )
