"""Reading the `accelerator` and `devices` arguments."""

import os
from collections.abc import Sequence

import torch

from abreast.core.errors import ConfigurationError, require_choice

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
    if needed > present:
        raise ConfigurationError(
            f"This run needs {needed} {accelerator} device(s), and torch {torch.__version__} sees {present}. "
            "Ask for fewer devices, or use accelerator='cpu'."
        )
    return accelerator


def claim_device(device_type: str, devices: Devices | None, local_rank: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    index = devices[local_rank] if isinstance(devices, tuple) else local_rank
    if device_type == "cuda":
        present = torch.cuda.device_count()
        # Slurm's --gpus-per-task=1 shows each rank its own GPU alone.
        binds = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        index = 0 if present == 1 and binds else index
        if index >= present:
            raise ConfigurationError(
                f"Local rank {local_rank} has no GPU: torch sees {present} on this machine. Start one process "
                "for each GPU, or use accelerator='cpu'."
            )
        torch.cuda.set_device(index)
        torch.cuda.init()
    return torch.device(device_type, index)
