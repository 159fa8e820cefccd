"""What an exact run sets in its process, and the platform that its bits hold for."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from abreast._compat.dynamo import static_shapes
from abreast.checkpoint.reader import Checkpoint
from abreast.config import Settings
from abreast.distributed.communicator import Communicator
from abreast.errors import inexact, warn
from abreast.utils.environment import environment

# Each key of a checkpoint's "exact" section that bears on the bits, as a message names it.
_PLATFORM = {"hardware": "the hardware", "torch": "torch's version", "threads": "exact_threads"}


@contextmanager
def exact_process(comm: Communicator, settings: Settings) -> Iterator[None]:
    """Make kernels depend on nothing but their arguments and the platform. A collective."""
    with ExitStack() as stack:
        # A kernel that splits a sum among threads rounds by their number, which would follow the ranks on a machine.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.exact_threads or 1)
        # torch takes this path only in layers without hooks, and FSDP's layers have some.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Otherwise the code for a shape would depend on which shapes this rank has seen before.
        stack.enter_context(static_shapes())
        stack.enter_context(_deterministic_kernels())
        _require_one_platform(comm)
        yield


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    memory: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    before = cudnn.benchmark, memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    # Filling each new tensor with NaN is a help in debugging, and costs a pass over it.
    cudnn.benchmark, memory.fill_uninitialized_memory = False, was_on and memory.fill_uninitialized_memory
    try:
        # Later versions ask for no such setting, and it would change cuBLAS's choices only in a fresh process.
        with environment({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if torch.__version__ < "2.10" else {}):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark, memory.fill_uninitialized_memory = before


def platform_of(device: torch.device) -> dict[str, Any]:
    return {"hardware": _hardware(device), "torch": str(torch.__version__), "threads": torch.get_num_threads()}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    # The libraries choose their kernels by the maker too, and not by the instruction set alone.
    maker = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        maker = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{maker} ({torch.backends.cpu.get_cpu_capability()})"


def _require_one_platform(comm: Communicator) -> None:
    own = platform_of(comm.device)
    first = comm.broadcast_object(own)
    if comm.reduce_values([own != first])[0]:
        rank, other = next((rank, each) for rank, each in enumerate(comm.all_gather_object(own)) if each != first)
        key = next(key for key in _PLATFORM if other[key] != first[key])
        raise inexact(
            "ranks that differ",
            f"{_PLATFORM[key]} is {first[key]} on rank 0 and {other[key]} on rank {rank}, and they round differently",
            "Run on machines of one kind",
        )


def resume_exactly(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> None:
    """Take the run's number of threads, and say where the bits may part from those of an unbroken run."""
    saved: Mapping[str, Any] | None = checkpoint.manifest.get("exact")
    if saved is None:
        return
    step = checkpoint.manifest["step"]
    if not settings.exact:
        warn(f"The saved run is exact and this run is not, so the bits may part at step {step}. Pass exact=True.")
        return
    torch.set_num_threads(settings.exact_threads or saved["threads"])
    before, now = dict(saved), platform_of(device)
    for key in "precision", "compile":
        before[key], now[key] = checkpoint.manifest["settings"].get(key), getattr(settings, key)
    changes = [
        f"{_PLATFORM.get(key, key)} was {before[key]} and is now {now[key]}" for key in now if before[key] != now[key]
    ]
    if changes:
        warn(f"The bits may part from those of an unbroken run at step {step}: {'; '.join(changes)}.")
