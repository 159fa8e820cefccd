"""Lightning's import paths, so that a script's other import lines can stay."""

import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

from abreast.errors import ConfigurationError

_HERE = "abreast.lightning"
# Each module here, and the submodules of Lightning's that are aliases of it.
_INNER = {
    "callbacks": "callback early_stopping finetuning lambda_function lr_monitor model_checkpoint model_summary "
    "prediction_writer progress timer",
    "loggers": "csv_logs logger mlflow tensorboard wandb",
    "plugins": "training_type",
    "strategies": "ddp deepspeed fsdp model_parallel",
    "tuner": "tuning",
    "utilities": "exceptions rank_zero seed types",
}
# Modules with no counterpart: their usual names, and what to use.
_ABSENT = {
    "cli": ("LightningCLI", "Use `abreast fit`."),
    "fabric": ("Fabric", "Use the Trainer, with manual optimization."),
    "plugins.environments": ("SLURMEnvironment LightningEnvironment MPIEnvironment", "The cluster is detected."),
    "profilers": ("PyTorchProfiler SimpleProfiler AdvancedProfiler", "Use abreast.callbacks.Profiler."),
    "utilities.model_summary": ("ModelSummary summarize", "Use the ModelSummary callback."),
}

_NOT_INSTALLED = [
    name for name in ("lightning", "pytorch_lightning") if name not in sys.modules and not find_spec(name)
]
IS_LIGHTNING_INSTALLED = len(_NOT_INSTALLED) < 2


def answer_to_lightnings_paths() -> None:
    """Make Lightning's import paths lead to this package, unless Lightning is installed."""
    roots = [_HERE, f"{_HERE}.pytorch", *_NOT_INSTALLED]
    roots += ["lightning.pytorch"] if "lightning" in _NOT_INSTALLED else []
    for root in roots:
        for path in root, f"{root}.core", f"{root}.core.module", f"{root}.core.datamodule":
            sys.modules.setdefault(path, sys.modules[_HERE])
        for name, (known, advice) in _ABSENT.items():
            absent_module = sys.modules.setdefault(f"{root}.{name}", ModuleType(f"{root}.{name}"))
            vars(absent_module)["__getattr__"] = refusing(name, dict.fromkeys(known.split(), advice))
        for name, inner in _INNER.items():
            for path in name, *(f"{name}.{each}" for each in inner.split()):
                sys.modules.setdefault(f"{root}.{path}", sys.modules[f"{_HERE}.{name}"])


def refusing(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of the names of Lightning's that it lacks."""

    def missing(name: str) -> NoReturn:
        if name in advice:
            raise ConfigurationError(f"Abreast has no {name}. {advice[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def refuse_options(owner: str, options: Mapping[str, object], advice: Mapping[str, str] | str) -> None:
    """Raise for unsupported options. The caller has removed the supported options."""
    for name, value in options.items():
        way_out = advice if isinstance(advice, str) else advice.get(name, "Leave it out.")
        raise ConfigurationError(f"{owner}({name}={value!r}) is not supported. {way_out}")
