"""Reading the `accelerator` and `devices` arguments."""

from collections.abc import Sequence

import torch

from abreast.distributed import groups
from abreast.errors import ConfigurationError, require_choice
from abreast.launch import local_job
from abreast.launch.detect import horovodrun_job, outside_job

ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "mps", "tpu", "xla")

# A count, or the indices of the devices to use.
Devices = int | tuple[int, ...]


def read_devices(devices: object) -> Devices | None:
    """`None` stands for the default: every GPU, or one CPU process."""
    if devices is None or devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, str) and devices.isdecimal():
        devices = int(devices)
    if type(devices) is int and devices > 0:
        return devices
    if isinstance(devices, Sequence) and not isinstance(devices, str):
        indices = tuple(devices)
        if indices and all(type(i) is int and i >= 0 for i in indices) and len(set(indices)) == len(indices):
            return indices
    raise ConfigurationError(
        f"devices={devices!r} is not a device count. Use a number such as 2, a list of GPU indices such as "
        "[0, 2], or 'auto'. The kind of device goes in `accelerator`."
    )


def count_of(devices: Devices | None) -> int | None:
    return len(devices) if isinstance(devices, tuple) else devices


def default_count(device_type: str) -> int:
    return torch.cuda.device_count() if device_type == "cuda" else 1


def choose_device_type(accelerator: str, devices: Devices | None) -> str:
    require_choice("accelerator", accelerator, ACCELERATORS)
    if accelerator in ("tpu", "xla"):
        raise ConfigurationError(
            f"This strategy cannot run on accelerator={accelerator!r}. Use strategy='xla', or 'xla_fsdp' to shard."
        )
    if accelerator == "auto":
        usable_mps = torch.mps.is_available() and count_of(devices) in (None, 1)
        accelerator = "cuda" if torch.cuda.is_available() else "mps" if usable_mps else "cpu"
    elif accelerator == "gpu":
        accelerator = "mps" if torch.mps.is_available() else "cuda"
    if accelerator == "cpu":
        if isinstance(devices, tuple):
            raise ConfigurationError(
                f"devices={list(devices)} names GPUs, but this run is on the CPU. Use devices={len(devices)}."
            )
        return accelerator
    backend = torch.get_device_module(accelerator)
    present = backend.device_count() if backend.is_available() else 0
    needed = max(devices) + 1 if isinstance(devices, tuple) else devices or 1
    # A launcher may show each rank its own GPU alone. The count is then checked against its job.
    if needed > present and not (present and isinstance(devices, int) and _is_one_of_a_launchers_ranks()):
        raise ConfigurationError(
            f"This run needs {needed} {accelerator} device(s), and torch {torch.__version__} sees {present}. "
            "Ask for fewer devices, or use accelerator='cpu'."
        )
    return accelerator


def _is_one_of_a_launchers_ranks() -> bool:
    return local_job.current() is None and bool(horovodrun_job() or outside_job(None, groups.existing_job()))


def claim_device(device_type: str, devices: Devices | None, local_rank: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    index = devices[local_rank] if isinstance(devices, tuple) else local_rank
    if device_type == "cuda":
        # A launcher may show a rank only some of the node's GPUs. If two ranks end up on one, NCCL says so.
        index %= torch.cuda.device_count()
        torch.cuda.set_device(index)
        torch.cuda.init()
    return torch.device(device_type, index)
