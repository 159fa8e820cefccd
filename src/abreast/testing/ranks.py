"""Running a function on fresh, connected processes."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from abreast.launch.supervisor import die_with_parent, flush_output
from abreast.utils.environment import LOOPBACK

T = TypeVar("T")

# Importing these takes seconds, so each rank is forked from a server that has done so, and nothing else.
_PRELOADED = [
    "abreast.testing",
    "torch._dynamo",
    "abreast.engine.pipeline",
    "abreast.parallel.fsdp.units",
    "torch.distributed.tensor.parallel",
]


def preload(*modules: str) -> None:
    """Import modules once for all ranks of `run_ranks`, which then start faster. Call it before the first run.

    Args:
        *modules: The names of the modules.
    """
    _PRELOADED.extend(modules)


def run_ranks(
    function: Callable[..., T], world_size: int, *args: Any, timeout: float = 90, on_gpus: bool = False
) -> list[T]:
    """Call `function(*args)` on fresh processes, in an empty folder.

    The ranks share a gloo process group, which a Trainer or a Session joins.

    Args:
        function: What each rank runs. It must be importable.
        world_size: The number of ranks.
        *args: The function's arguments, which must be picklable.
        timeout: How many seconds the ranks may take.
        on_gpus: Use NCCL. Ranks share a GPU if there are too few. The function must not return a CUDA tensor.

    Returns:
        What each rank returned, in rank order.

    Raises:
        AssertionError: If a rank raises, dies or runs out of time. All ranks are ended first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory(prefix="abreast-ranks-") as name:
        folder = Path(name)
        (folder / "work").mkdir()
        ranks = [
            context.Process(target=_run_rank, args=(function, args, rank, world_size, folder, timeout, on_gpus))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            _await(ranks, time.monotonic() + timeout)
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
        if errors := sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns):
            raise AssertionError(errors[0].read_text())
        if any(code != 0 for code in codes):
            stacks = "".join(f"\n{path.name}: {path.read_text()}" for path in sorted(folder.glob("stack-*")))
            raise AssertionError(
                f"The ranks' exit codes are {codes}; None is a rank that did not end in {timeout} s.{stacks}"
            )
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _await(ranks: list[Any], deadline: float) -> None:
    while running := [process.sentinel for process in ranks if process.exitcode is None]:
        if any(process.exitcode for process in ranks) or not wait(running, max(0, deadline - time.monotonic())):
            return


def _take_a_gpu(rank: int) -> torch.device:
    turn, index = divmod(rank, torch.cuda.device_count())
    # NCCL refuses two ranks on one GPU unless it takes them for two machines, which then talk through sockets.
    os.environ.update(
        LOCAL_RANK=str(index), NCCL_HOSTID=f"abreast-{turn}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME=LOOPBACK
    )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _run_rank(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    rank: int,
    world_size: int,
    folder: Path,
    timeout: float,
    on_gpus: bool,
) -> None:
    try:
        die_with_parent()
        # A collection would walk, and so copy, all that the fork server has loaded.
        gc.freeze()
        faulthandler.dump_traceback_later(
            0.9 * timeout, file=os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
        )
        os.chdir(folder / "work")
        os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, LOCAL_RANK=str(rank))
        # As in a real job: loader workers start the platform's way, and no two ranks share a random state.
        multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
        torch.seed()
        np.random.seed()
        random.seed()
        torch.set_num_threads(1)
        gpu = _take_a_gpu(rank) if on_gpus else None
        if world_size > 1:
            store = dist.FileStore(str(folder / "store"), -1)
            dist.init_process_group(
                "nccl" if on_gpus else "gloo",
                store=store,
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=timeout),
                device_id=gpu,
            )
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(*args)))
        if world_size > 1:
            dist.barrier()
    except BaseException:
        (folder / f"error-{rank}").write_text(f"Rank {rank} of {world_size} failed:\n{traceback.format_exc()}")
        flush_output()
        os._exit(1)
    flush_output()
    # Tearing the interpreter down would only cost time.
    os._exit(0)
