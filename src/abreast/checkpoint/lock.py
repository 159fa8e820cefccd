"""Keeping two live jobs out of one run's folder."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator

from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format.schema import is_finite, is_positive, matches
from abreast.errors import CheckpointError

LOCK = "lock"
# Where there are no file locks, the holder renews a lease, which lapses if its job dies.
_RENEWAL_SECONDS = 15.0
_LEASE_SECONDS = 60.0
_HOLDER_RULES = {"host": str, "pid": lambda pid: is_positive(pid) and pid < 1 << 31, "time": is_finite}
# A process gives up a file lock by closing any handle of that file, so it must not open one twice.
_locked_here: set[Folder] = set()


class InUseError(CheckpointError):
    pass


@contextlib.contextmanager
def locked(run: Folder) -> Iterator[None]:
    if run in _locked_here:
        raise _in_use(run, _identity())
    with contextlib.ExitStack() as stack:
        if run.local is None or not _lock_file(run, stack):
            stack.enter_context(_leased(run))
        _locked_here.add(run)
        stack.callback(_locked_here.discard, run)
        yield


def _identity() -> dict[str, object]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}


def _holder(run: Folder) -> dict[str, object]:
    """A damaged file names nobody: a live holder has the system's lock, or is about to write its lease again."""
    holder = run.read_small_json(LOCK)
    return holder if holder is not None and matches(holder, _HOLDER_RULES) else {}


def _in_use(run: Folder, holder: dict[str, object]) -> InUseError:
    who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
    return InUseError(f"Another job{who} is running in {run}. End it first, or use another default_root_dir.")


def _lock_file(run: Folder, stack: contextlib.ExitStack) -> bool:
    """The system lets go of it however the process ends, and loader workers do not inherit it."""
    handle = os.open(f"{run.path}/{LOCK}", os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, handle)
    try:
        fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise _in_use(run, _holder(run)) from None
        return False
    os.ftruncate(handle, 0)
    os.write(handle, json.dumps(_identity()).encode())
    return True


@contextlib.contextmanager
def _leased(run: Folder) -> Iterator[None]:
    def renew() -> None:
        run.write(LOCK, [json.dumps(_identity()).encode()])

    def keep_renewing() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                renew()

    _await_lapse(run)
    renew()
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, name="abreast-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            run.remove(LOCK)


def _await_lapse(run: Folder) -> None:
    """A restarted job may find its own lease from another machine. Only time tells that from a live one."""
    holder = _holder(run)
    if holder.get("host") == socket.gethostname():
        if _is_alive(int(str(holder["pid"]))):
            raise _in_use(run, holder)
        return
    deadline = min(float(str(holder.get("time", 0))), time.time()) + _LEASE_SECONDS
    while holder and time.time() < deadline:
        time.sleep(1)
        if (now := _holder(run)) and now != holder:
            raise _in_use(run, now)
        holder = now


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return pid != os.getpid()
