"""Importing DeepSpeed, joining it to the ranks, and undoing what it does to torch."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
import torch.distributed as dist
from torch import nn

from abreast._compat.deepspeed import patch_runtime
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.utils.environment import environment
from abreast.utils.patching import Patches

# DeepSpeed's warnings about the dummy optimizer, and about dropped updates that Abreast has reported already.
_NOISE = ("untested optimizer", "Overflow detected", "OVERFLOW", "unknown inputs or outputs type")


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _NOISE)


@contextmanager
def connected(comm: Communicator, timeout: float) -> Iterator[None]:
    """DeepSpeed's own idea of the job, for the length of a call."""
    with ExitStack() as stack:
        stack.enter_context(_linear_restored())
        _import_for(comm.device)
        import deepspeed

        if comm.topology.world_size == 1:
            stack.enter_context(groups.group_of_one(comm.device))
        stack.enter_context(environment({"LOCAL_RANK": comm.device.index or 0}))
        stack.enter_context(warnings.catch_warnings())
        # About DeepSpeed's own calls.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        deepspeed.logger.addFilter(_is_worth_showing)
        stack.callback(deepspeed.logger.removeFilter, _is_worth_showing)
        patches = stack.enter_context(closing(Patches()))
        group = groups.own_group(comm.device.type, timeout, for_mesh=True)
        patch_runtime(patches.set, group, is_alone=comm.topology.world_size == 1)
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
