"""Keeping a run alive when its output cannot be written: a broken pipe, a closed terminal or a full disk."""

import errno
import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

# A stream may recover from these, so its descriptor is kept until the guard ends.
_TEMPORARY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EAGAIN)
_STALLED_SECONDS = 2.0


@contextmanager
def guard_output() -> Iterator[None]:
    """Drop what `sys.stdout` and `sys.stderr` cannot write, whoever writes it.

    The methods are replaced on the stream objects, so references taken earlier are guarded too. A stream that is still
    failing at the end is pointed at /dev/null, so that the rest of the script runs and its exit code is kept.
    """
    reserve_standard_descriptors()
    with ExitStack() as stack:
        for name in "stdout", "stderr":
            stream = getattr(sys, name)
            if stream is None or getattr(stream, "closed", False) is True:
                stack.callback(setattr, sys, name, stream)
                setattr(sys, name, stack.enter_context(open(os.devnull, "w", encoding="utf-8")))
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            buffer = getattr(stream, "buffer", None)
            # The lowest layer too, or the buffer would keep the failed bytes and fail again when Python exits.
            for layer in getattr(buffer, "raw", None), buffer, stream:
                if hasattr(layer, "__dict__") and not isinstance(vars(layer).get("write"), _Guard):
                    stack.enter_context(_guard_layer(layer))
        yield


def print_error(text: str, end: str = "\n") -> None:
    with guard_output():
        print(text, end=end, file=sys.stderr, flush=True)


def drop_stalled_output() -> None:
    """For a signal handler: a write that waits for a paused reader would keep the run from its last save."""
    for descriptor in 1, 2:
        with suppress(OSError):
            if not select.select([], [descriptor], [], _STALLED_SECONDS)[1]:
                _replace_with_null(descriptor)


def reserve_standard_descriptors() -> None:
    """After `>&-`, the next file to be opened would get descriptor 1, and with it whatever a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _Guard:
    """Stands in for a stream's `write` or `flush`."""

    def __init__(self, stream: Any, method: Callable[..., Any]) -> None:
        self._stream = stream
        self._method = method
        self.is_failing = False

    def __call__(self, *content: Any) -> Any:
        try:
            try:
                result = self._method(*content)
            except UnicodeEncodeError:
                result = self._method(*(text.encode("ascii", "backslashreplace").decode() for text in content))
        except (OSError, ValueError) as error:
            self.is_failing = isinstance(error, OSError)
            if isinstance(error, OSError) and error.errno not in _TEMPORARY:
                # At once, for the sake of C libraries and of the programs that the script starts.
                _redirect_to_null(self._stream)
            return len(content[0]) if content else None
        # An empty write succeeds even on a full disk.
        self.is_failing = self.is_failing and not any(map(len, content))
        return result


@contextmanager
def _guard_layer(stream: Any) -> Iterator[None]:
    attributes = vars(stream)
    guards = {name: _Guard(stream, getattr(stream, name)) for name in ("write", "flush") if hasattr(stream, name)}
    earlier = {name: attributes[name] for name in guards if name in attributes}
    attributes.update(guards)
    try:
        yield
    finally:
        if "flush" in guards:
            guards["flush"]()
        if ("write" in guards and guards["write"].is_failing) or _is_disconnected(stream):
            _redirect_to_null(stream)
        for name, guard in guards.items():
            # A library that has wrapped the method meanwhile, as wandb does, keeps its wrapper.
            if attributes.get(name) is guard:
                del attributes[name]
                if name in earlier:
                    attributes[name] = earlier[name]


def _is_disconnected(stream: Any) -> bool:
    """Whether the pipe's reader or the terminal is gone, which a run that printed nothing has not noticed."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        poll = select.poll()
        poll.register(stream.fileno(), select.POLLOUT)
        return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
    return False


def _redirect_to_null(stream: Any) -> None:
    # Only the layer that writes to the descriptor: a wrapper that also copies to a log file may have failed there.
    if isinstance(stream, io.FileIO):
        with suppress(OSError, ValueError):
            _replace_with_null(stream.fileno())


def _replace_with_null(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
