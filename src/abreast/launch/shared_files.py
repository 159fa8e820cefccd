"""Files that the processes of a job on one machine share.

On Linux they are in memory and have no name on a disk, so it does not matter if $TMPDIR is cleaned or fills up. Each
process holds a descriptor, and gives `/proc/self/fd/N` to code that needs a path. Elsewhere they are temporary files.
"""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from abreast.launch.output import reserve_standard_descriptors

_OWN = "/proc/self/fd/"
_MFD_CLOEXEC = 1


def create_file() -> str:
    """Returns the path of a new, empty file."""
    reserve_standard_descriptors()
    name = f"abreast-{uuid.uuid4().hex}"
    if sys.platform == "linux" and os.path.isdir(_OWN):
        import ctypes

        # Python builds for old C libraries, such as conda's, have no os.memfd_create.
        create = getattr(ctypes.CDLL(None), "memfd_create", None)
        if create is not None and (descriptor := create(name.encode(), _MFD_CLOEXEC)) >= 0:
            return f"{_OWN}{descriptor}"
    descriptor, path = tempfile.mkstemp(prefix="abreast-")
    os.close(descriptor)
    return path


@contextmanager
def temporary_file() -> Iterator[str]:
    path = create_file()
    try:
        yield path
    finally:
        for descriptor in descriptors_of([path]):
            os.close(descriptor)
        with suppress(OSError):
            os.remove(path)


def descriptors_of(paths: Iterable[str]) -> list[int]:
    """For `pass_fds`: a child process that inherits these can use the same paths."""
    return [int(path.removeprefix(_OWN)) for path in paths if path.startswith(_OWN)]


def address_of(path: str) -> str:
    """For `open_address`, in a process that inherits no descriptor from this one."""
    return f"/proc/{os.getpid()}/fd/{path.removeprefix(_OWN)} {os.readlink(path)}" if path.startswith(_OWN) else path


def open_address(address: str) -> str | None:
    """A path that stays valid after the file's creator has exited, or None if the file is out of reach."""
    if not address.startswith("/proc/"):
        return address if os.path.exists(address) else None
    link, _, target = address.partition(" ")
    with suppress(OSError):
        # In another container, that process id is some other process's.
        if os.readlink(link) == target:
            reserve_standard_descriptors()
            return f"{_OWN}{os.open(link, os.O_RDWR)}"
    return None
