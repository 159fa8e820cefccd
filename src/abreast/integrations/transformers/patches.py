"""Where the classes of transformers and Accelerate lead to Abreast. They are changed in place, for subclasses too."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from abreast._compat.huggingface_trainer import (
    CHOOSE_BACKEND,
    SET_UP_DEVICES,
    TESTED_VERSIONS,
    WRAPPED,
    ArgumentsInternals,
    Trainer,
)
from abreast.errors import ConfigurationError
from abreast.integrations.imports import warn_of_untested, wrap
from abreast.integrations.replacement import Replacement
from abreast.integrations.transformers import arguments
from abreast.launch import local_job
from abreast.session.collectives import in_two_turns
from abreast.strategies.devices import claim_device
from abreast.utils.environment import environment

Stock = Callable[..., Any]


@functools.cache
def install(module_name: str) -> None:
    module = import_module(module_name)
    if module_name == "transformers.training_args":
        _patch_arguments(module.TrainingArguments)
    else:
        install("transformers.training_args")
        _patch_trainer(module.Trainer)


def _patch_arguments(kind: Any) -> None:
    accelerate = import_module("accelerate")
    alone = None, accelerate.DistributedType.NO
    wrap(accelerate.PartialState, CHOOSE_BACKEND, lambda stock, *args: alone if Replacement.current else stock(*args))
    wrap(accelerate.PartialState, "__init__", _set_up_accelerate)
    _patch_checks(kind)
    kind.__init_subclass__ = classmethod(_patch_checks)
    logging.getLogger(kind.__module__).addFilter(_is_not_about_the_process_group)
    for name, around in (
        (SET_UP_DEVICES, _set_up_devices),
        ("main_process_first", _main_process_first),
        ("process_index", lambda placement, stock, args: placement.config.job.rank),
        ("local_process_index", lambda placement, stock, args: placement.config.job.local_rank),
        ("world_size", _world_size),
    ):
        wrap(kind, name, _if_placed(around))


def _set_up_accelerate(stock: Stock, state: Any, *args: Any, **options: Any) -> None:
    """With a local rank and a GPU, it would make a process group of its own."""
    with environment({"LOCAL_RANK": "-1"} if Replacement.current else {}):
        stock(state, *args, **options)


def _patch_checks(kind: Any) -> None:
    if "__post_init__" in vars(kind):
        wrap(kind, "__post_init__", _check_arguments)
    for subclass in kind.__subclasses__():
        _patch_checks(subclass)


def _is_not_about_the_process_group(record: logging.LogRecord) -> bool:
    """The library warns of one that it has not made."""
    return Replacement.current is None or "process group is initialized" not in record.getMessage()


def _patch_trainer(kind: Any) -> None:
    from abreast.integrations.transformers import calls

    version = import_module("transformers").__version__
    for name in (name for name in WRAPPED.values() if not hasattr(kind, name)):
        raise ConfigurationError(
            f"Abreast cannot replace the loop of transformers {version}, whose Trainer has no {name}. Run: pip install "
            f"'transformers=={TESTED_VERSIONS['transformers']}.*'"
        )
    wrap(kind, "__init__", _make_trainer)
    for name, around in ({WRAPPED[key]: each for key, each in calls.OF_PRIVATE.items()} | calls.OF_PUBLIC).items():
        wrap(kind, name, functools.partial(_if_replaced, around))
    accelerator = import_module("accelerate").Accelerator
    wrap(accelerator, "is_main_process", lambda stock, own: stock(own) and not calls.job_of(own).rank)
    wrap(accelerator, "is_local_main_process", lambda stock, own: stock(own) and not calls.job_of(own).local_rank)
    wrap(accelerator, "wait_for_everyone", calls.wait_for_everyone)
    for name in "gather", "reduce":
        wrap(accelerator, name, calls.gather_or_reduce)


def _if_placed(around: Callable[..., Any]) -> Callable[..., Any]:
    def choose(stock: Stock, args: Any, *rest: Any, **options: Any) -> Any:
        placement = arguments.placement_of(args)
        return stock(args, *rest, **options) if placement is None else around(placement, stock, args, *rest, **options)

    return choose


def _if_replaced(around: Callable[..., Any], stock: Stock, trainer: Trainer, *args: Any, **options: Any) -> Any:
    if (placement := arguments.placement_of(trainer.args)) is None:
        return stock(trainer, *args, **options)
    named = inspect.signature(stock).bind(trainer, *args, **options).arguments if args else options
    return around(placement, stock, trainer, **{name: value for name, value in named.items() if name != "self"})


def _check_arguments(stock: Stock, args: Any) -> None:
    placement = arguments.placement_of(args)
    if Replacement.current is None or (placement is not None and placement.is_one_process):
        # Or a subclass's has called this one.
        stock(args)
        return
    with arguments.as_one_process(args, arguments.adopt(args, Replacement.current)):
        stock(args)


def _make_trainer(stock: Stock, trainer: Trainer, *args: Any, **options: Any) -> None:
    if Replacement.current is not None:
        given = inspect.signature(stock).bind(trainer, *args, **options).arguments.get("args")
        if given is not None and arguments.placement_of(given) is None:
            raise ConfigurationError("These TrainingArguments were made before replace_trainer. Call it first.")
        for package in (name for name in TESTED_VERSIONS if name in sys.modules):
            warn_of_untested(package, sys.modules[package].__version__, TESTED_VERSIONS[package])
    stock(trainer, *args, **options)
    if arguments.placement_of(trainer.args) is not None:
        arguments.refuse_unsupported(trainer.args)
        _refuse_own_loop(trainer)


def _refuse_own_loop(trainer: Trainer) -> None:
    """A subclass whose loop never leads to the library's would train on every rank by itself."""
    base = import_module("transformers").Trainer
    for name in WRAPPED["loop"], WRAPPED["epoch"]:
        owner = next(kind for kind in type(trainer).__mro__ if name in vars(kind))
        if owner is not base:
            raise ConfigurationError(
                f"{owner.__name__} has a training loop of its own, in {name}, so Abreast has none to replace. "
                "Override training_step or compute_loss instead, or write the loop with abreast.Session."
            )


def _set_up_devices(placement: arguments.Placement, stock: Stock, args: Any) -> Any:
    stock(args)
    config = placement.config
    # Otherwise the library would spread each batch over all of the machine's GPUs.
    ArgumentsInternals(args).gpu_count = int(config.settings.accelerator == "cuda")
    device = claim_device(config.settings.accelerator, config.strategy.devices, config.job.local_rank)
    args.distributed_state.device = device
    return device


def _world_size(placement: arguments.Placement, stock: Stock, args: Any) -> int:
    config = placement.config
    return 1 if placement.is_one_process else config.strategy.topology(config.job).data_size


@contextmanager
def _main_process_first(
    placement: arguments.Placement, stock: Stock, args: Any, local: bool = True, desc: str = "work"
) -> Iterator[None]:
    job, started = placement.config.job, local_job.current()
    if job.launcher != "outside" and not (job.launcher == "own" and started is not None and started.joined):
        # Rank 0 runs the script up to its first call before the other ranks are started.
        yield
        return
    with in_two_turns(placement.config.connect(), goes_first=not (job.local_rank if local else job.rank)):
        yield
