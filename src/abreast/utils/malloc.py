"""Making the C library give freed tensors back to the system."""

import ctypes
import os
import platform

_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """For the rest of the process, unless the user has set the threshold.

    glibc learns to serve blocks of up to 32 MB from its heap, where the weights that sharding gathers and frees
    at every step leave holes which it keeps.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
