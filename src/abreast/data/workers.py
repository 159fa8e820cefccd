"""Loading in worker processes with the settings of the user's loader."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast.launch.supervisor import die_with_parent

# The ranks save at the next step boundary, for which they need their workers, and then end them.
_THE_RANKS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
# A thread that feeds a killed worker may be stuck on its full pipe.
_SECONDS_TO_END = 1.0


@contextmanager
def signals_held_back(loader: object) -> Iterator[None]:
    """Workers that the loader starts in here inherit it, and so outlive a signal to the whole process group."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    if (
        has_workers
        and (getattr(loader, "multiprocessing_context", None) or multiprocessing).get_start_method() != "fork"
    ):
        # Starting this lets the signals through again.
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _THE_RANKS_SIGNALS if has_workers else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass
class _StartWorker:
    users_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        die_with_parent()
        # Also where the worker has not inherited that, as one from a fork server that was already running.
        signal.pthread_sigmask(signal.SIG_BLOCK, _THE_RANKS_SIGNALS)
        info: Any = get_worker_info()
        # The user's code expects its own dataset there, not our wrapper.
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users_init is not None:
            self.users_init(worker_id)


def _unchanged(loaded: Any) -> Any:
    return loaded


class Workers:
    """Runs `wrapper`, which yields whole batches and has the user's dataset as `.dataset`."""

    def __init__(self, users: DataLoader[Any], wrapper: Any, sampler: Any = None, *, probe: bool = False) -> None:
        count = min(users.num_workers, 1) if probe else users.num_workers
        self._generator = torch.Generator()
        self._running: Any = None
        self._loader = DataLoader(
            wrapper,
            batch_size=None,
            sampler=sampler,
            collate_fn=_unchanged,
            generator=self._generator,
            worker_init_fn=_StartWorker(users.worker_init_fn),
            num_workers=count,
            pin_memory=users.pin_memory,
            timeout=users.timeout,
            multiprocessing_context=users.multiprocessing_context,
            prefetch_factor=users.prefetch_factor,
            persistent_workers=users.persistent_workers,
        )

    def start(self, seed: int) -> Iterator[Any]:
        """`seed` is the base of what workers see as `get_worker_info().seed`."""
        if not self._loader.persistent_workers:
            self.close()
        self._generator.manual_seed(seed)
        with signals_held_back(self._loader):
            running = self._running = iter(self._loader)
        return running

    def close(self) -> None:
        if hasattr(self._running, "_shutdown_workers"):
            self._running._shutdown_workers()
            # One that is stuck has just been sent SIGTERM, which it holds back.
            for worker in self._running._workers:
                worker.kill()
            # torch waits for neither those workers nor the threads that feed its queues.
            queues = (*self._running._index_queues, self._running._worker_result_queue)
            feeders = [queue._thread for queue in queues if queue._thread is not None]
            deadline = time.monotonic() + _SECONDS_TO_END
            for ending in (*self._running._workers, *feeders):
                ending.join(max(0.0, deadline - time.monotonic()))
        self._running = self._loader._iterator = None


def needs_workers(loader: Any) -> bool:
    """False where a `DataLoader` would add nothing but its overhead."""
    return isinstance(loader, DataLoader) and (loader.num_workers > 0 or loader.pin_memory)
