"""The job that Abreast starts itself.

The process that the user started is rank 0. It starts a small supervisor, which starts the other ranks and
ends everything when one of them fails. They talk through two shared files, so nothing listens for
them, and rank 0 needs no thread.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import NoReturn

from abreast.errors import ConfigurationError
from abreast.launch import clusters, failures, shared_files, supervisor
from abreast.launch.command import rerun_command
from abreast.launch.output import print_error
from abreast.launch.supervisor import StatusDir, flush_output
from abreast.utils.environment import LOOPBACK

# Set by `abreast run`: its process id and its status file, where a rank may mark that a restart would not help.
AGENT, FINAL = "ABREAST_AGENT", "final"


@dataclass
class LocalJob:
    # The paths of the status file and of the store.
    files: list[str]
    rank: int
    world_size: int
    joined: bool = False
    supervisor: "subprocess.Popen[bytes] | None" = None

    def __post_init__(self) -> None:
        self.status = StatusDir(self.files[0])
        self.store_file = self.files[1]


_current: LocalJob | None = None


def current() -> LocalJob | None:
    return _current


def is_replaying_script() -> bool:
    """Whether this process is repeating what rank 0 did before it started the others."""
    return _current is not None and not _current.joined


def adopt_job() -> None:
    """Notice that a launcher started this process, so that even an early failure is reported once."""
    global _current
    # Removed, so that programs which the script starts do not take themselves for ranks.
    token = os.environ.pop(supervisor.JOB_TOKEN, None)
    if os.environ.get(AGENT, "").partition(":")[0] == str(os.getppid()):
        # The agent gives each rank a session of its own, in which it would outlive a killed agent.
        supervisor.die_with_parent()
    if AGENT in os.environ:
        failures.on_mistake(refuse_restart)
    if token is None:
        _adopt_outside_job()
        return
    parent, files = json.loads(token)
    if parent == os.getppid():
        for descriptor in shared_files.descriptors_of(files):
            os.set_inheritable(descriptor, False)
        _current = LocalJob(files, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        failures.report_once(_current.rank, _current.status.claim_failure, _current.status.mark_reported)
        _explain_early_process_groups()


def _explain_early_process_groups() -> None:
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if is_replaying_script() and isinstance(error, ValueError) and "env:// rendezvous" in str(error):
            error = ConfigurationError(
                "The script starts a process group of its own before the Trainer has started the ranks, as "
                "Accelerate's Accelerator() does. Call trainer.connect() before that line, or leave it out."
            )
        earlier_hook(type(error), error.with_traceback(trace), trace)

    sys.excepthook = hook


def _adopt_outside_job() -> None:
    # The Trainer will complain of what cannot be read.
    with contextlib.suppress(ValueError):
        cluster = clusters.detect()
        if os.environ.get("HOROVOD_RANK", "").isdigit():
            failures.report_once(int(os.environ["HOROVOD_RANK"]))
        elif cluster is not None and cluster.job.world_size > 1:
            failures.report_once(cluster.job.rank, on_this_node=cluster.identity if cluster.is_named else None)


def note_usage_error() -> None:
    if _current is not None:
        _current.status.mark(supervisor.MISTAKE)
    refuse_restart()


def refuse_restart() -> None:
    if AGENT in os.environ and (path := shared_files.open_address(os.environ[AGENT].partition(":")[2])):
        with contextlib.closing(StatusDir(path)) as status:
            status.mark(FINAL)


def ensure_started(world_size: int) -> LocalJob:
    """Start the other ranks, unless they run already."""
    global _current
    if _current is None:
        _current = _start(world_size)
    if _current.world_size != world_size:
        raise ConfigurationError(
            f"devices={world_size}, but this script already runs on {_current.world_size} ranks, which last "
            f"until it exits. Use devices={_current.world_size} or 1 here, or a script for each count."
        )
    _current.status.mark(f"joined-{_current.rank}")
    _current.joined = True
    return _current


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_rank(ranks: int) -> int | None:
    """Each rank's share of the cores, or `None` where the user has chosen a number."""
    return None if "OMP_NUM_THREADS" in os.environ else max(1, usable_cores() // ranks)


def variables_for(world_size: int) -> dict[str, str]:
    return {
        clusters.OWN_RANKS: "1",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        # Whatever a cluster's profile sets: these ranks are all on this machine.
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }


def allow_exit_codes() -> None:
    """Tell the supervisor that the ranks agreed to end, so that their exit code is no failure."""
    if _current is not None and _current.joined:
        _current.status.mark(supervisor.AGREED_EXIT)


def has_failed() -> bool:
    """Whether a rank's failure is ending the job."""
    return _current is not None and _current.status.has("failure")


def quit_job(code: int) -> NoReturn:
    """Leave at once, from any thread and whatever the main one is doing, and take the other ranks along."""
    flush_output()
    if _current is not None:
        _current.status.claim_failure()
        _current.status.mark(supervisor.QUIT)
        if _current.supervisor is not None:
            _current.status.mark(supervisor.LEAVING)
            with contextlib.suppress(subprocess.TimeoutExpired):
                _current.supervisor.wait(2)
            supervisor.remove_files(_current.files)
    os._exit(code)


def note_exit(code: object) -> None:
    """End the job because `sys.exit` was called in the middle of a run."""
    if _current is None or not _current.joined or _current.status.has(supervisor.AGREED_EXIT):
        return
    if code not in (None, 0):
        message = f"abreast: rank {_current.rank} called sys.exit({code!r}); ending the job."
        failures.report(lambda: print_error(message))


def _start(world_size: int) -> LocalJob:
    command, start_folder = rerun_command()
    job = LocalJob([shared_files.create_file(), shared_files.create_file()], 0, world_size)
    descriptors = shared_files.descriptors_of(job.files)
    os.environ.update(variables_for(world_size), RANK="0", LOCAL_RANK="0")
    environment = dict(os.environ)
    if (threads := threads_per_rank(world_size)) is not None:
        environment["OMP_NUM_THREADS"] = str(threads)
    order = json.dumps([job.files, descriptors, os.getpid(), world_size, command, start_folder])
    flush_output()
    job.supervisor = subprocess.Popen(
        [sys.executable, "-I", "-S", supervisor.__file__, order],
        env=environment,
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
    )
    failures.report_once(0, job.status.claim_failure, job.status.mark_reported)
    # Registered before the process group's handler, so run after it: a rank that still waits for rank 0
    # then gets an error, and cannot hang.
    atexit.register(_wait_for_ranks, job.supervisor, job, os.getpid())
    return job


class _AwaitedLast:
    """Waits for a process when it is deleted. It is kept in `sys`, which Python clears after all other modules."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        # No global name can be counted on by then.
        self._wait = partial(os.waitpid, process.pid, 0)
        self._already_ended = ChildProcessError
        # Or the object would warn that its process still runs.
        process.returncode = 1

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._wait()
        except self._already_ended:
            pass


def _wait_for_ranks(process: "subprocess.Popen[bytes]", job: LocalJob, pid: int) -> None:
    if os.getpid() != pid:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    job.status.mark(supervisor.LEAVING)
    if failures.failed_here() and process.poll() is None:
        # Python takes a second or more to shut down with torch, which it can do while the other ranks end.
        vars(sys)["_abreast_supervisor"] = _AwaitedLast(process)
        return
    code = process.wait()
    supervisor.remove_files(job.files)
    if code and not failures.failed_here():
        flush_output()
        # The only way to change the exit code from an exit handler.
        os._exit(code if code > 0 else 1)
