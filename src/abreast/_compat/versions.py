"""The versions of torch that Abreast's tests have run on."""

import functools

import torch

from abreast.errors import warn

OLDEST_TORCH, NEWEST_TORCH = (2, 9), (2, 14)


@functools.cache
def warn_of_untested_torch() -> None:
    """Once in a process."""
    major, minor = map(int, torch.__version__.split(".")[:2])
    if not OLDEST_TORCH <= (major, minor) <= NEWEST_TORCH:
        oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_TORCH, NEWEST_TORCH))
        warn(
            f"Abreast is tested with torch {oldest} to {newest}, and this is {torch.__version__}. Run `abreast check` "
            f"on your job before you rely on it, or: pip install 'torch=={newest}.*'"
        )
