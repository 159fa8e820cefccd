"""Scripts written for other trainers, with those libraries real and only their loops replaced."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any

from abreast.integrations.imports import after_import
from abreast.integrations.replacement import Replacement

# The adapter for each module that it patches.
_ADAPTERS = {
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "transformers.training_args": "transformers",
    "transformers.trainer": "transformers",
}


def replace_trainer(*, ckpt_path: str | os.PathLike[str] | None = None, **options: Any) -> Replacement:
    """Run the Trainers of Lightning, transformers and TRL on Abreast's loop from now on.

    Call it before the script makes a Trainer or its arguments. The libraries may be imported before it or after it.

    Args:
        ckpt_path: The checkpoint that the first fit resumes, in place of the script's. "last" makes each fit go on
            where the same command left it, or start afresh if it saved nothing.
        **options: Arguments of `abreast.Trainer`, such as `devices`, `strategy` or `global_batch_size`. They win over
            the script's.

    Returns:
        A context manager, which you may ignore. Trainers that are made after its block are the libraries' own again.

    Examples:
        >>> with abreast.replace_trainer(devices=1, max_steps=100):
        ...     pass  # Make a lightning.Trainer or a transformers.Trainer here, and train with it.
    """
    return start_replacing(Replacement(options, None if ckpt_path is None else os.fspath(ckpt_path)))


def start_replacing(replacement: Replacement) -> Replacement:
    replacement.check()
    for name in _ADAPTERS:
        after_import(name, patch_library)
    return replacement.activate()


def patch_library(module: ModuleType) -> None:
    # Where Lightning is not installed, its import paths may lead to `abreast.lightning`.
    if (adapter := _ADAPTERS.get(module.__name__)) is not None:
        import_module(f"{__name__}.{adapter}.patches").install(module.__name__)
