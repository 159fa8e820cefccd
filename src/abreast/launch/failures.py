"""Showing a job's failure once: the cause, and not what it does to the other ranks."""

import contextlib
import hashlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from abreast.errors import ConfigurationError, RankLostError
from abreast.launch.output import guard_output

# A rank that only lost its peer holds back for this long, so that the cause gets to speak first.
_PATIENCE_SECONDS = 0.5
# Before the ranks are connected: how long one gives rank 0 to report a mistake that both have found.
_UNCONNECTED_SECONDS = 3.0
_MARK_SECONDS = 60.0


@dataclass
class _Reporter:
    rank: int
    pid: int
    # True for the first rank that calls it.
    claim: Callable[[], bool] | None = None
    # Tells Abreast's own launcher that the report is out.
    reported: Callable[[], None] | None = None
    # A name for the job, under which the ranks of a node can agree without a connection.
    on_this_node: str | None = None
    failed_here: bool = False
    silent: bool = False

    def is_first(self) -> bool:
        return not self.silent and (self.claim is None or self.claim()) and self._is_first_here()

    def _is_first_here(self) -> bool:
        if self.on_this_node is None:
            return True
        name = hashlib.blake2b(self.on_this_node.encode(), digest_size=8).hexdigest()
        # With no usable temporary folder, each rank reports.
        with contextlib.suppress(OSError):
            mark = Path(tempfile.gettempdir(), f"abreast-{name}.failed")
            try:
                mark.touch(exist_ok=False)
            except FileExistsError:
                # Job numbers come round again.
                return time.time() - mark.stat().st_mtime > _MARK_SECONDS
        return True


_reporter: _Reporter | None = None


def report_once(
    rank: int,
    claim: Callable[[], bool] | None = None,
    reported: Callable[[], None] | None = None,
    on_this_node: str | None = None,
) -> None:
    """From now on, print an uncaught exception only if this rank is the first to fail."""
    global _reporter
    if _reporter is None:
        _reporter = _Reporter(rank, os.getpid(), on_this_node=on_this_node)
        _install_hook(_reporter)
    if _reporter.claim is None:
        _reporter.claim, _reporter.reported = claim, reported


def leave_the_report_to_others() -> None:
    if _reporter is not None:
        _reporter.silent = True


def on_mistake(action: Callable[[], None]) -> None:
    """Call `action` if the process ends with an error in its settings."""
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, ConfigurationError):
            action()
        earlier_hook(kind, error, trace)

    sys.excepthook = hook


def failed_here() -> bool:
    """Whether this process is the one that reported the job's failure."""
    return _reporter is not None and _reporter.failed_here


def report(show: Callable[[], None], *, shared: bool = True) -> None:
    """Call `show` unless another rank reports the job's failure. `shared` says that all ranks may have it."""
    reporter = _reporter
    if reporter is None or reporter.pid != os.getpid():
        with guard_output():
            show()
        return
    if reporter.claim is None and reporter.rank and shared:
        # The launcher ends this process meanwhile, unless the mistake is this rank's alone.
        time.sleep(_UNCONNECTED_SECONDS)
    if reporter.is_first():
        reporter.failed_here = True
        with guard_output():
            show()
        if reporter.reported is not None:
            reporter.reported()
    elif reporter.reported is None:
        # Another launcher that saw this rank exit might kill the rank that is still writing.
        time.sleep(2 * _PATIENCE_SECONDS)


def _install_hook(reporter: _Reporter) -> None:
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        def show() -> None:
            print(f"abreast: rank {reporter.rank} failed; ending the job.", file=sys.stderr)
            earlier_hook(kind, error, trace)

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if is_consequence(error):
            time.sleep(_PATIENCE_SECONDS)
        report(show, shared=isinstance(error, ConfigurationError))

    sys.excepthook = hook


def is_consequence(error: BaseException) -> bool:
    # A collective that the user called raises torch's plain error.
    from_torch = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo/", "NCCL"))
    return from_torch or isinstance(error, RankLostError)
