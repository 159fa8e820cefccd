"""Notices and warnings during a call: each once, however many ranks have it."""

import hashlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from abreast.distributed.communicator import Communicator
from abreast.errors import AbreastWarning, LocalWarning


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the progress bar redirects it.
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def notices_shown(shown: bool) -> Iterator[None]:
    """Print the "abreast" logger's notices. A user quietens them by setting its level."""
    logger = logging.getLogger("abreast")
    level, propagate = logger.level, logger.propagate
    handler = _ToStandardError()
    logger.setLevel((level or logging.INFO) if shown else logging.ERROR)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def warnings_shown_once(comm: Communicator, shown: bool) -> Iterator[None]:
    show, format_warning = warnings.showwarning, warnings.formatwarning
    seen: set[str] = set()
    pid = os.getpid()

    def show_once(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        key = hashlib.blake2b(f"{category.__name__}{message}".encode(errors="replace"), digest_size=8).hexdigest()
        if key in seen or not shown:
            return
        seen.add(key)
        if os.getpid() != pid:
            # A loader's worker must not use its parent's connections.
            first = True
        elif issubclass(category, AbreastWarning) and not issubclass(category, LocalWarning):
            first = comm.topology.rank == 0
        else:
            first = comm.is_first_to(key)
        if first:
            show(message, category, *args, **kwargs)

    def format_ours(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, AbreastWarning):
            return f"abreast: warning: {message}\n"
        return format_warning(message, category, *args, **kwargs)

    warnings.showwarning, warnings.formatwarning = show_once, format_ours
    try:
        with warnings.catch_warnings():
            # True of an idle rank, and harmless: the others' samples are joined in.
            warnings.filterwarnings("ignore", r"The ``compute`` method of metric .* before the ``update``")
            yield
    finally:
        warnings.showwarning, warnings.formatwarning = show, format_warning
