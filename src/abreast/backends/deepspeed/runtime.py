"""Importing DeepSpeed, joining it to the ranks, and undoing what it does to torch."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.utils.environment import environment
from abreast.utils.patching import Patches

# True of the stand-in optimizer and of updates that Abreast has dropped and reported, and no news to the user.
_NOISE = ("untested optimizer", "Overflow detected", "OVERFLOW", "unknown inputs or outputs type")


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _NOISE)


@contextmanager
def connected(comm: Communicator, timeout: float) -> Iterator[None]:
    """DeepSpeed's own idea of the job, for the length of a call."""
    with ExitStack() as stack:
        stack.enter_context(_linear_restored())
        _import_for(comm.device)
        import deepspeed
        from deepspeed.runtime.zero import partitioned_param_coordinator
        from deepspeed.utils import groups as its_groups

        # By name, because their package has other things under these.
        its_comm, its_backend = import_module("deepspeed.comm.comm"), import_module("deepspeed.comm.torch")
        if comm.topology.world_size == 1:
            stack.enter_context(groups.group_of_one(comm.device))
        stack.enter_context(environment({"LOCAL_RANK": comm.device.index or 0}))
        stack.enter_context(warnings.catch_warnings())
        # About DeepSpeed's own calls.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        deepspeed.logger.addFilter(_is_news)
        stack.callback(deepspeed.logger.removeFilter, _is_news)
        patches = stack.enter_context(closing(Patches()))
        # Its shared-memory collectives serve inference alone, and take two minutes to compile.
        patches.set(its_backend, "build_shm_op", lambda: None)
        # It would stop ranks that run different layers. Here they serve each other's gathers.
        patches.set(partitioned_param_coordinator, "assert_ints_same_as_other_ranks", lambda _: None)
        patches.set(its_groups, "_WORLD_GROUP", groups.own_group(comm.device.type, timeout, for_mesh=True))
        if comm.topology.world_size == 1:
            patches.set(its_comm, "cdb", None)
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
        yield


def _import_for(device: torch.device) -> None:
    with environment({} if "deepspeed" in sys.modules else {"DS_ACCELERATOR": device.type}):
        from deepspeed.accelerator import get_accelerator

        chosen = get_accelerator().device_name()
    if chosen != device.type:
        raise ConfigurationError(
            f"DeepSpeed was imported for {chosen} devices, and this run is on {device.type}. Set "
            f"DS_ACCELERATOR={device.type} in the environment."
        )


@contextmanager
def _linear_restored() -> Iterator[None]:
    linear = nn.functional.linear
    try:
        yield
    finally:
        nn.functional.linear = linear


@contextmanager
def classes_restored() -> Iterator[None]:
    """`zero.Init` patches every Module class and `Tensor`, and leaves copies and stand-ins behind."""
    before = {cls: dict(vars(cls)) for cls in (Tensor, *_module_classes())}
    try:
        yield
    finally:
        for cls in (Tensor, *_module_classes()):
            own = before.get(cls, {name: value for name, value in vars(cls).items() if not name.startswith("_old_")})
            for name in [name for name in vars(cls) if name.startswith(("_old_", "__old_")) or name in _PATCHED]:
                if name not in own:
                    delattr(cls, name)
                elif vars(cls)[name] is not own[name]:
                    setattr(cls, name, own[name])


_PATCHED = ("__new__", "__init__", "__init_subclass__", "apply", "_apply")


def _module_classes() -> list[type]:
    classes: list[type] = [nn.Module]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return list(dict.fromkeys(classes))
