"""The process that starts ranks 1 to N-1 and ends the job when any rank fails.

It is run as a script and imports the standard library alone, so it starts at once and stays small.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

JOB_TOKEN = "ABREAST_JOB"
AGREED_EXIT = "agreed-exit"
QUIT = "quit"
# A command was given wrong settings, which its exit code 2 says.
MISTAKE = "mistake"
LEAVING = "rank-0-leaving"

_POLL_SECONDS = 0.03
# After a failure the ranks get this long to notice it. Rank 0, which completes logs and checkpoints, gets some more.
_NOTICE_SECONDS, _RANK_ZEROS_EXTRA_SECONDS = 0.5, 0.75
_UNWIND_SECONDS = 1.25
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class StatusDir:
    """The file through which the job's processes tell each other things, one appended line for each mark."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_APPEND)

    def close(self) -> None:
        os.close(self._file)

    def mark(self, name: str) -> bool:
        """Leave a mark, and say whether it is the first of that name."""
        token = os.urandom(8).hex()
        with contextlib.suppress(OSError):
            os.write(self._file, f"{name} {token}\n".encode())
        return self._first_token(name) in (token, None)

    def has(self, name: str) -> bool:
        return self._first_token(name) is not None

    def _first_token(self, name: str) -> str | None:
        lines = os.pread(self._file, os.fstat(self._file).st_size, 0).decode().splitlines()
        return next((line.partition(" ")[2] for line in lines if line.startswith(f"{name} ")), None)

    def claim_failure(self) -> bool:
        return self.mark("failure")

    def mark_reported(self) -> None:
        self.mark("reported")


def make_job_token(files: list[str], parent: int | None = None) -> str:
    """Tells a rank who started it, and the paths of the job's status file and store."""
    return json.dumps([parent or os.getpid(), files])


def remove_files(paths: Iterable[str]) -> None:
    """Files in memory need no removal, and refuse it."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.remove(path)


def termination_signals() -> list[signal.Signals]:
    """The signals that ask a job to save and exit, besides Ctrl-C. Call it before installing handlers."""
    # SIGHUP is left alone where nohup ignores it, or the script has its own use for it.
    hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else []
    return [signal.SIGTERM, signal.SIGUSR1, *hangup]


def write_to_stderr(text: str) -> None:
    """Never raises, and is safe in a signal handler."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode())


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def describe_exit(rank: int, code: int) -> str:
    if code > 0:
        return f"rank {rank} exited with code {code}"
    hint = " (out of memory? `abreast plan` shows what fits)" if code == -signal.SIGKILL else ""
    return f"rank {rank} was killed by {signal.Signals(-code).name}{hint}"


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, however that ends. Linux only."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *_descendants(child)]
    return found


def _send(pids: list[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)


class Supervisor:
    def __init__(
        self, files: list[str], descriptors: list[int], rank_zero: int, world_size: int, command: list[str], folder: str
    ) -> None:
        self.files = files
        self.status = StatusDir(files[0])
        self.rank_zero = rank_zero
        token = make_job_token(files)
        self.ranks = {
            rank: subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank), JOB_TOKEN: token},
                pass_fds=descriptors,
                preexec_fn=die_with_parent,
            )
            for rank in range(1, world_size)
        }

    def run(self) -> int:
        while True:
            # Read before the failures, so that a rank which fails in between is not taken for a finished one.
            finished = not self._running()
            if (failure := self._failure()) is not None:
                if self.status.claim_failure():
                    write_to_stderr(f"abreast: {failure}; ending the job.\n")
                is_a_mistake = self.status.has(MISTAKE)
                self._end_job()
                # A rank that is slow to exit is ended before it can give the code itself.
                return max(1 + is_a_mistake, *(process.returncode for process in self.ranks.values()))
            if finished:
                return 0
            time.sleep(_POLL_SECONDS)

    def _failure(self) -> str | None:
        if not self._rank_zero_lives():
            return "rank 0 was killed"
        for rank, process in self.ranks.items():
            code = process.poll()
            if code is None or (code > 0 and self.status.has(AGREED_EXIT)):
                continue
            if code:
                return describe_exit(rank, code)
            if not self.status.has(f"joined-{rank}"):
                return f"rank {rank} reached the end of the script without calling the Trainer"
        return "a rank failed" if self.status.has("reported") or self.status.has(QUIT) else None

    def _end_job(self) -> None:
        if self.status.has(QUIT):
            _send(self._running(), signal.SIGKILL)
            self._wait_until(self._all_leaving, _UNWIND_SECONDS)
        elif self._rank_zero_lives():
            self._wait_until(self._all_leaving, _NOTICE_SECONDS)
            self._wait_until(lambda: not self._rank_zero_stays(), _RANK_ZEROS_EXTRA_SECONDS)
            # An interrupt lets a rank run its `finally` blocks and flush its files.
            _send(self._running() + ([self.rank_zero] if self._rank_zero_stays() else []), signal.SIGINT)
            self._wait_until(self._all_leaving, _UNWIND_SECONDS)
        _send(self._running() + _descendants(os.getpid()), signal.SIGKILL)
        for process in self.ranks.values():
            process.wait()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        is_stuck = self._rank_zero_stays()
        remove_files(self.files)
        if is_stuck:
            family = [pid for pid in _descendants(self.rank_zero) if pid != os.getpid()]
            _send([*family, self.rank_zero], signal.SIGKILL)

    def _running(self) -> list[int]:
        return [process.pid for process in self.ranks.values() if process.poll() is None]

    def _rank_zero_lives(self) -> bool:
        return os.getppid() == self.rank_zero

    def _rank_zero_stays(self) -> bool:
        return self._rank_zero_lives() and not self.status.has(LEAVING)

    def _all_leaving(self) -> bool:
        return not self._running() and not self._rank_zero_stays()

    @staticmethod
    def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def main() -> None:
    files, descriptors, rank_zero, world_size, command, start_folder = json.loads(sys.argv[1])
    # Orphans of a dead rank, such as its loader's workers, become ours to end.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # The ranks decide what a signal means. A handler, unlike SIG_IGN, is not inherited by them.
    signal.signal(signal.SIGINT, lambda *_: None)
    for signum in termination_signals():
        signal.signal(signum, lambda signum, _: _send([rank_zero], signum))
    code = Supervisor(files, descriptors, rank_zero, world_size, command, start_folder).run()
    # An ordinary exit would first take the handlers away, and a repeated signal would then change the code.
    os._exit(code)


if __name__ == "__main__":
    main()
