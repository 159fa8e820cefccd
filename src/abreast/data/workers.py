"""Loading in worker processes with the settings of the user's loader."""

import multiprocessing
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker
from types import TracebackType
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from abreast._compat import dataloader
from abreast.launch.output import guard_output
from abreast.launch.supervisor import die_with_parent
from abreast.utils.heartbeat import heartbeat
from abreast.utils.patching import Patches

# The ranks save at the next step boundary, for which they need their workers, and then end them.
_RANK_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP}
# How long all of a loader's workers together may take to finish their batches and exit, before they are killed.
_SECONDS_TO_EXIT = 5.0
# A thread that feeds a killed worker may be stuck on its full pipe.
_SECONDS_TO_END = 1.0
# In a worker: what stays in place until it exits.
_until_worker_exit = ExitStack()


@contextmanager
def signals_blocked(loader: object) -> Iterator[None]:
    """Block the ranks' signals.

    Workers that start in the block inherit the mask, and survive a signal to the process group.
    """
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    blocked = _RANK_SIGNALS if has_workers else set()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        if (
            blocked
            and (getattr(loader, "multiprocessing_context", None) or multiprocessing).get_start_method() != "fork"
        ):
            # Starting this lets the signals through again.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass
class _StartWorker:
    users_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        die_with_parent()
        # Again here, since a worker from a fork server that was already running has not inherited the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, _RANK_SIGNALS)
        _until_worker_exit.enter_context(guard_output())
        _until_worker_exit.enter_context(sockets_off_the_disk())
        info: Any = get_worker_info()
        # The user's code expects its own dataset there, not our wrapper.
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.users_init is not None:
            self.users_init(worker_id)


@contextmanager
def sockets_off_the_disk() -> Iterator[None]:
    """A worker hands over its tensors through a socket in $TMPDIR, and loses batches if it cannot make one there.

    So this process and its forks use a Linux abstract socket, which needs no folder. The connection is authenticated
    with the process's key either way.
    """

    def start_abstract(start: Callable[[], None]) -> None:
        with closing(Patches()) as patches:
            patches.set(connection, "arbitrary_address", lambda family: f"\0abreast-{uuid.uuid4().hex}")
            start()

    with closing(Patches()) as patches:
        if sys.platform == "linux":
            dataloader.wrap_socket_creation(patches.wrap, start_abstract)
        yield


def _unchanged(loaded: Any) -> Any:
    return loaded


class Workers:
    """Worker processes that run `wrapper`, a dataset that yields collated batches and has the user's dataset as
    `.dataset`.
    """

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
        with signals_blocked(self._loader):
            running = self._running = iter(self._loader)
        return running

    def close(self) -> None:
        _end_workers(self._running)
        self._running = None
        dataloader.forget_iterator(self._loader)


def end_stuck_workers(trace: TracebackType | None) -> None:
    """End the workers that an interrupted stack was waiting for, also where the user's own iterable started them."""
    for iterator in dataloader.iterators_waited_on(trace):
        _end_workers(iterator)


def _end_workers(iterator: Any) -> None:
    if not (workers := dataloader.workers_of(iterator)):
        return
    exit_by = time.monotonic() + (0 if heartbeat.hung else _SECONDS_TO_EXIT)
    with closing(Patches()) as patches:
        # torch would wait up to 10 s for each stuck worker in turn.
        for worker in workers:
            patches.wrap(worker, "join", lambda join, timeout=None: join(max(0.0, exit_by - time.monotonic())))
        dataloader.shut_down_workers(iterator)
    # A stuck worker has just been sent SIGTERM, which it holds back.
    for worker in workers:
        worker.kill()
    # torch waits for neither killed workers nor the threads that feed its queues.
    deadline = time.monotonic() + _SECONDS_TO_END
    for ending in (*workers, *dataloader.feeder_threads(iterator)):
        ending.join(max(0.0, deadline - time.monotonic()))


def needs_workers(loader: Any) -> bool:
    """False where a `DataLoader` would add nothing but its overhead."""
    return isinstance(loader, DataLoader) and (loader.num_workers > 0 or loader.pin_memory)
