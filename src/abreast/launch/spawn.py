"""Ranks for one call, in fresh processes on this machine: for notebooks, and for `ddp_spawn`.

They are not forked, since a process that has used CUDA, autograd or a thread pool does not survive that.
"""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection
from typing import Any

from abreast.config import Job
from abreast.errors import TrainingError
from abreast.launch import local_job, shared_files, supervisor
from abreast.launch.fork_server import Forked, ForkServer
from abreast.launch.launcher import Failure, Launcher, Messenger, raise_first, serve
from abreast.launch.output import drop_stalled_output
from abreast.launch.payload import Payload

_POLL_SECONDS = 0.05
# After a rank has lost its connection, how long to wait for the exit of the rank that caused it.
_CAUSE_SECONDS = 3.0
_RANK_CODE = "import sys; sys.path[:] = {!r}; from abreast.launch.spawn import run_rank; run_rank()"


class SpawnLauncher(Launcher):
    def fork_server(self) -> ForkServer | None:
        """For the next rank. None starts a new interpreter."""
        return None

    def run(self, parcel: Payload, job: Job, accelerator: str, hear: Messenger) -> Any:
        with contextlib.ExitStack() as stack:
            ranks = _Ranks(parcel, job.world_size, hear, stack)
            stack.enter_context(ranks.signals_passed_on())
            ranks.start(self.fork_server)
            return ranks.result()


class _Ranks:
    def __init__(self, payload: Payload, count: int, hear: Messenger, stack: contextlib.ExitStack) -> None:
        status, store, self._payload_file, *self._reply_files = (
            stack.enter_context(shared_files.temporary_file()) for _ in range(3 + count)
        )
        payload.write(self._payload_file)
        self._job_files = [status, store]
        self._status = stack.enter_context(contextlib.closing(supervisor.StatusDir(status)))
        self._payload = payload
        self._hear = hear
        self._stack = stack
        self._processes: list[subprocess.Popen[bytes] | Forked] = []
        self._channels: list[Any] = []
        self._outputs: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self._interrupted = self._signalled = False

    def start(self, fork_server: Callable[[], ForkServer | None]) -> None:
        count = len(self._reply_files)
        environment = os.environ | local_job.variables_for(count) | {"PYTHONUNBUFFERED": "1"}
        if (threads := local_job.threads_per_rank(count)) is not None:
            environment["OMP_NUM_THREADS"] = str(threads)
        code = _RANK_CODE.format([str(entry) for entry in sys.path])
        with contextlib.ExitStack() as their_ends:
            # Through this process, since a notebook shows only what goes to its `sys.stdout`.
            stderr, stdout = (self._open_output(name, their_ends) for name in ("stderr", "stdout"))
            self._stack.callback(self._end)
            for rank in range(count):
                ours, theirs = connection.Pipe(duplex=False)
                self._channels.append(self._stack.enter_context(ours))
                their_ends.enter_context(theirs)
                files = [self._payload_file, self._reply_files[rank]]
                arguments, server = [str(theirs.fileno()), *files], fork_server()
                token = supervisor.make_job_token(self._job_files, server.pid if server else None)
                env = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), supervisor.JOB_TOKEN: token}
                fds = [theirs.fileno(), *shared_files.descriptors_of(self._job_files + files)]
                self._processes.append(
                    server.start(code, arguments, env, {1: stdout, 2: stderr} | {fd: fd for fd in fds})
                    if server
                    else subprocess.Popen(
                        [sys.executable, "-c", code, *arguments],
                        env=env,
                        stdin=subprocess.DEVNULL,
                        stdout=stdout,
                        stderr=stderr,
                        pass_fds=fds,
                        # Ctrl-C then reaches this process alone, which knows whether the ranks are ready for it.
                        start_new_session=True,
                    )
                )

    def result(self) -> Any:
        failures: dict[int, Failure] = {}
        give_up_at = None
        while True:
            codes = [process.poll() for process in self._processes]
            self._relay(_POLL_SECONDS if None in codes else 0)
            for rank, code in enumerate(codes):
                if code and rank not in failures:
                    failures[rank] = self._failure_of(rank, code)
                    give_up_at = give_up_at or time.monotonic() + _CAUSE_SECONDS
            has_cause = any(not failure.is_consequence for failure in failures.values())
            if None not in codes or has_cause or (give_up_at and time.monotonic() > give_up_at):
                raise_first(failures.items())
                return self._payload.read_reply(self._reply_files[0])

    @contextlib.contextmanager
    def signals_passed_on(self) -> Iterator[None]:
        def pass_on(signum: int, frame: object) -> None:
            is_ready = self._status.has("joined-0") and self._processes[0].poll() is None
            if signum == signal.SIGINT:
                if self._interrupted or not is_ready:
                    raise KeyboardInterrupt
                self._interrupted = True
            if not is_ready:
                raise SystemExit(128 + signum)
            self._processes[0].send_signal(signum)
            if not self._signalled:
                self._signalled = True
                drop_stalled_output()

        in_main = threading.current_thread() is threading.main_thread()
        signums = [signal.SIGINT, *supervisor.termination_signals()] if in_main else []
        # A handler that was not set from Python cannot be put back.
        before = {signum: signal.signal(signum, pass_on) for signum in signums if signal.getsignal(signum) is not None}
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, handler)

    def _open_output(self, name: str, their_ends: contextlib.ExitStack) -> int:
        ours, theirs = os.pipe()
        self._stack.callback(os.close, ours)
        their_ends.callback(os.close, theirs)
        self._outputs[ours] = name, codecs.getincrementaldecoder("utf-8")("replace")
        return theirs

    def _relay(self, patience: float) -> None:
        """Until nothing more is waiting, or a rank that never stops talking has had its turn."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (ready := connection.wait([*self._outputs, *self._channels], patience)):
            patience = 0
            for source in [source for source in self._outputs if source in ready]:
                name, decoder = self._outputs[source]
                if chunk := os.read(source, 65536):
                    print(decoder.decode(chunk), end="", file=getattr(sys, name), flush=True)
                else:
                    del self._outputs[source]
            for channel in [channel for channel in self._channels if channel in ready]:
                try:
                    message = channel.recv()
                except (EOFError, OSError):
                    self._channels.remove(channel)
                else:
                    self._hear(message)
        if patience and not self._outputs and not self._channels:
            time.sleep(patience)

    def _failure_of(self, rank: int, code: int) -> Failure:
        if self._status.has(f"failed-{rank}"):
            failure: Failure = self._payload.read_reply(self._reply_files[rank])
            return failure
        # The watchdog leaves this way, having printed its report.
        cause = "the job was stuck" if self._status.has(supervisor.QUIT) else supervisor.describe_exit(rank, code)
        return Failure(TrainingError(f"The call has ended, because {cause}."), "", is_consequence=False)

    def _end(self) -> None:
        for process in self._processes:
            # The entire process group, so that loader workers end too.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()


def run_rank() -> None:
    supervisor.die_with_parent()
    job = local_job.current()
    if job is None:
        sys.exit("abreast: the process that started this rank has ended.")
    # A spawned rank does not replay the script.
    job.joined = True
    # The ranks share these pipes, and `print` would write each of its arguments by itself.
    for stream in sys.stdout, sys.stderr:
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    channel, lock = connection.Connection(int(sys.argv[1]), readable=False), threading.Lock()
    pid, (payload_file, reply_file) = os.getpid(), sys.argv[2:]

    def tell(message: Any) -> None:
        # A loader's worker would mix its bytes with the rank's.
        if os.getpid() == pid:
            with lock:
                channel.send(message)

    if not serve(payload_file, reply_file, tell, lambda _: None):
        job.status.mark(f"failed-{job.rank}")
        supervisor.flush_output()
        os._exit(1)
