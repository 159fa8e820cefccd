"""What a process needs for as long as it takes part in a run: guarded output, the watchdog, and clear errors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from types import TracebackType
from typing import Any

from torch import nn

from abreast._compat.versions import warn_of_untested_torch
from abreast.data.workers import end_stuck_workers, sockets_off_the_disk
from abreast.distributed.communicator import Communicator
from abreast.distributed.store import ensure_job_store
from abreast.distributed.watchdog.watch import Watchdog
from abreast.errors import ConfigurationError, TrainingError
from abreast.launch import local_job
from abreast.launch.output import guard_output
from abreast.session.explanations import (
    explain_nondeterministic,
    explain_out_of_memory,
    explain_sharded_weights,
    is_out_of_memory,
)
from abreast.session.output.terminal import notices_shown, warnings_shown_once
from abreast.session.run_config import RunConfig
from abreast.session.signals import Interrupted, Preempted
from abreast.session.state import RunState
from abreast.utils.heartbeat import heartbeat
from abreast.utils.randomness import preserved_random_state
from abreast.utils.spans import span


@span("purpose", "the start of a Trainer call")
def enter_runtime(
    stack: ExitStack,
    config: RunConfig,
    comm: Communicator,
    state: RunState,
    description: dict[str, Any],
    module: Callable[[], nn.Module | None],
) -> None:
    """Put the contexts on `stack`, and check that all ranks have the same `description`.

    `module` gives the model that is in use, for explaining an error.
    """

    def after_error(kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Preempted | Interrupted):
            _release_other_ranks(error, config, comm, module())

    is_silent = local_job.is_replaying_script()
    stack.enter_context(guard_output())
    stack.enter_context(sockets_off_the_disk())
    stack.push(after_error)
    stack.enter_context(notices_shown(comm.topology.rank == 0 and not is_silent))
    stack.enter_context(warnings_shown_once(comm, not is_silent))
    stack.enter_context(watched(comm, config.settings.hang_timeout, state))
    stack.enter_context(preserved_random_state(comm.device))
    warn_of_untested_torch()
    require_agreement(description, comm)


@contextmanager
def watched(comm: Communicator, timeout: float, state: RunState) -> Iterator[None]:
    """Run the watchdog for the length of the block."""
    ensure_job_store(comm)
    with closing(Watchdog(comm.topology, comm.device, timeout, lambda: state.global_step)) as watchdog:
        try:
            yield
        except KeyboardInterrupt:
            if watchdog.report is None:
                raise
            raise TrainingError(watchdog.report) from None


def before_unwinding(error: BaseException, trace: TracebackType | None) -> None:
    """What must happen before an error closes anything, since closing may wait for other processes."""
    if isinstance(error, SystemExit):
        local_job.note_exit(error.code)
    if heartbeat.hung:
        end_stuck_workers(trace)


def _release_other_ranks(error: BaseException, config: RunConfig, comm: Communicator, module: nn.Module | None) -> None:
    """The script may catch the error and go on, so the other ranks cannot wait for this one to exit."""
    cause = error
    if is_out_of_memory(error):
        cause = explain_out_of_memory(error, config.strategy.name, comm, config.settings)
    elif (refusal := explain_nondeterministic(error, config.settings)) is not None:
        cause = refusal
    elif module is not None:
        cause = explain_sharded_weights(error, config.strategy.name, module) or error
    shown = comm.explain(error) or cause
    comm.abandon(f"{type(cause).__name__}: {cause}")
    if shown is not error:
        raise shown from error


def require_agreement(own: dict[str, Any], comm: Communicator) -> None:
    first = comm.broadcast_object(own)
    if not comm.reduce_values([own != first])[0]:
        return
    for rank, other in enumerate(comm.all_gather_object(own)):
        for name, value in other.items():
            if value != first[name]:
                raise ConfigurationError(
                    f"The ranks disagree on {name}: rank 0 has {first[name]!r} and rank {rank} has {value!r}. "
                    "Every rank must make the same Trainer calls, or open the same Sessions, with the same settings."
                )
