"""Launchers that run one call on fresh ranks, while the process that made the call waits for the result."""

import copy
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from abreast.config import Job
from abreast.errors import TrainingError
from abreast.launch.failures import is_consequence
from abreast.launch.payload import File, Payload, Received

# SIGTERM or SIGUSR1, SIGUSR1 alone, and Ctrl-C.
Signal = Literal["termination", "warning", "interrupt"]
# Takes a rank's news to the caller while the work goes on.
Messenger = Callable[[Any], None]


class Work(Protocol):
    """The content of a `Payload`."""

    def run(self, received: Received, tell: Messenger) -> Any:
        """Called on every rank. The caller gets what rank 0 returns."""

    def stop(self, cause: Signal) -> bool:
        """Called from another thread. False if the work has no orderly way to stop."""


class Launcher(ABC):
    # False leaves the caller's objects as they were.
    brings_back = True

    @abstractmethod
    def run(self, parcel: Payload, job: Job, accelerator: str, hear: Messenger) -> Any:
        """Raises what the first rank to fail has raised."""

    def place(self, accelerator: str, devices: object, num_nodes: int | None) -> tuple[str, Job] | None:
        """The device type and the job, where the ranks do not run on this machine."""
        return None


class RankTraceback(Exception):
    """Shows, as the cause of an error, where a rank raised it."""


@dataclass
class Failure:
    error: BaseException
    trace: str
    # True where the rank has only lost its connection to a rank that failed earlier.
    is_consequence: bool


def serve(source: File, reply_to: File, tell: Messenger, opened: Callable[[Work], None]) -> bool:
    """A rank's side of a launch. Says whether the work has succeeded."""
    received = None
    try:
        received = Received(source)
        opened(received.content)
        received.reply(received.content.run(received, tell), reply_to)
    except BaseException as error:
        _send_failure(error, received, reply_to)
        return False
    return True


def _send_failure(error: BaseException, received: Received | None, reply_to: File) -> None:
    trace, consequence = traceback.format_exc(), is_consequence(error)
    if received is None:
        error = TrainingError(
            f"A rank cannot rebuild the model, the data or the callbacks ({error!r}). Each class must be defined in "
            "the notebook or script itself, or in a module that the ranks can import."
        )
    elif isinstance(error, SystemExit):
        error = TrainingError(f"A rank called sys.exit({error.code!r}).")
    elif received.obstacle_to(error) is not None or not _can_be_rebuilt(error):
        error = TrainingError(f"{type(error).__name__}: {error}")
    if not isinstance(reply_to, str):
        reply_to.seek(0)  # type: ignore[union-attr]
        reply_to.truncate()  # type: ignore[union-attr]
    (torch.save if received is None else received.reply)(Failure(error, trace, consequence), reply_to)


def _can_be_rebuilt(error: BaseException) -> bool:
    """Unpickling calls the class with the error's `args`, which a class with a signature of its own may refuse."""
    try:
        return str(copy.copy(error)) == str(error)
    except Exception:
        return False


def raise_first(failures: Iterable[tuple[int, Failure]]) -> None:
    for rank, failure in sorted(failures, key=lambda each: each[1].is_consequence):
        raise failure.error from (RankTraceback(f"on rank {rank}:\n{failure.trace}") if failure.trace else None)
