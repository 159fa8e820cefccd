"""Signals during training. They travel with the gradients, so all ranks save and leave at the same step."""

import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from abreast._compat.frames import caller
from abreast.distributed.communicator import Communicator
from abreast.errors import inform
from abreast.launch import local_job, slurm
from abreast.launch.command import is_interactive
from abreast.launch.launcher import Signal
from abreast.launch.output import drop_stalled_output
from abreast.launch.supervisor import termination_signals, write_to_stderr
from abreast.session.state import RunState

_EXIT_CODES = {"termination": 128 + signal.SIGTERM, "interrupt": 128 + signal.SIGINT}


class Preempted(SystemExit):
    """While it is on its way out, a scheduler's repeated signals are ignored, and so cannot change the exit code."""

    def __init__(self, cause: Signal) -> None:
        super().__init__(_EXIT_CODES[cause])
        self.cause = cause
        self.handlers: dict[int, Any] = {}

    def __del__(self) -> None:
        # With no frame above this one, the interpreter is exiting. Otherwise the script has caught it and goes on.
        if caller(0).f_back is not None:
            with suppress(ValueError):
                _install(self.handlers)


class Interrupted(KeyboardInterrupt):
    """The ranks have stopped together. At a prompt this takes the place of `Preempted`, which would end Python."""


def leaving_for(cause: Signal) -> BaseException:
    return Interrupted() if cause == "interrupt" and is_interactive() else Preempted(cause)


def _install(handlers: dict[int, Any]) -> None:
    for signum, handler in handlers.items():
        signal.signal(signum, handler)


@contextmanager
def signals_noted(state: RunState, comm: Communicator, *, saves: bool) -> Iterator[None]:
    """Inside the block a signal is only added to `state.signals`."""
    state.handles_signals = True
    try:
        with _handlers_installed(state, comm, saves):
            yield
    finally:
        state.handles_signals = False


def leave_on_signal(state: RunState, comm: Communicator, saved: str | None, how_to_resume: str) -> NoReturn:
    """End the run for the signal that the ranks have agreed on. `saved` is its newest checkpoint."""
    assert state.agreed_signal is not None
    cause = "Ctrl-C" if state.agreed_signal == "interrupt" else "a signal"
    outcome = f"Saved {saved}; {how_to_resume}." if saved else "Nothing was saved."
    inform(f"abreast: stopped by {cause} after step {state.global_step}. {outcome}")
    # SIGUSR1 is Slurm's warning of the time limit. SIGTERM may be `scancel`, which must stay final.
    if comm.reduce_values(["warning" in state.signals])[0] and (job := slurm.job_name()) is not None:
        local_job.refuse_restart()
        refusal = f"Slurm job {job} is not requeued, since it would start from the beginning."
        # All ranks wait for it, since the first to exit may end the step.
        inform(f"abreast: {comm.on_first_rank(lambda: slurm.requeue(job)) if saved else refusal}")
    local_job.allow_exit_codes()
    raise leaving_for(state.agreed_signal)


@contextmanager
def _handlers_installed(state: RunState, comm: Communicator, saves: bool) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A handler that was not set from Python cannot be put back.
    signums: list[int] = [signal.SIGINT, *termination_signals()]
    before = {n: handler for n in signums if (handler := signal.getsignal(n)) is not None}
    pid = os.getpid()
    action = "saving" if saves else "stopping"
    notice = f"\nabreast: {action} at the end of this step. Press Ctrl-C again to quit at once.\n"

    def note(signum: int, frame: object) -> None:
        if os.getpid() != pid:
            # A process that the user's code has forked must stay as easy to end as it was.
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        if signum == signal.SIGINT:
            if local_job.has_failed():
                raise KeyboardInterrupt
            if "interrupt" in state.signals:
                raise leaving_for("interrupt") if comm.topology.world_size == 1 else KeyboardInterrupt
        is_first = not state.signals
        if signum == signal.SIGUSR1:
            state.signals.add("warning")
        state.signals.add("interrupt" if signum == signal.SIGINT else "termination")
        if is_first:
            drop_stalled_output()
        if signum == signal.SIGINT and comm.topology.world_size == 1:
            write_to_stderr(notice)

    _install(dict.fromkeys(before, note))
    try:
        with _second_interrupt_quits(comm, notice):
            yield
    except Preempted as leaving:
        leaving.handlers = {signum: handler for signum, handler in before.items() if handler is signal.SIG_DFL}
        before |= dict.fromkeys(leaving.handlers, signal.SIG_IGN)
        raise
    finally:
        _install(before)
    # One that came after the last step boundary is not lost.
    if state.signals:
        signal.raise_signal(signal.SIGTERM if "termination" in state.signals else signal.SIGINT)


@contextmanager
def _second_interrupt_quits(comm: Communicator, notice: str) -> Iterator[None]:
    """Python runs no handler while this rank waits in a collective, but it does tell a pipe of each signal."""
    if comm.topology.world_size == 1:
        yield
        return
    source, sink = os.pipe()
    os.set_blocking(sink, False)

    def listen() -> None:
        interrupts = 0
        while (signum := os.read(source, 1)) != b"\0":
            if signum[0] == signal.SIGINT and not local_job.has_failed():
                interrupts += 1
                if interrupts == 2:
                    local_job.quit_job(_EXIT_CODES["interrupt"])
                if comm.topology.rank == 0:
                    write_to_stderr(notice)

    _keep_forks_off_the_pipe()
    earlier = signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    listener = threading.Thread(target=listen, name="abreast-signals", daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.write(sink, b"\0")
        listener.join()
        os.close(source)
        os.close(sink)


@functools.cache
def _keep_forks_off_the_pipe() -> None:
    """A loader's workers get the same Ctrl-C, which would be counted again."""
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
