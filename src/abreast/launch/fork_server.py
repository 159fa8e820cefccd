"""A process that has imported torch and done nothing else, from which ranks are forked.

Importing takes seconds, which adds up where one job is started many times. The server runs this file as a script, and
must not import Abreast, which reads a rank's place from the environment when it is imported.
"""

import fcntl
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

_PRELOADED = ("torch", "torch._dynamo", "torch.distributed.fsdp", "numpy.random")
_SERVER_CODE = "import runpy, sys; sys.path[:] = {!r}; runpy.run_path({!r}, run_name='__main__')"


class ForkServer:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._channel = Connection(os.dup(self._socket.fileno()))
        code = _SERVER_CODE.format([str(entry) for entry in sys.path], __file__)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, str(theirs.fileno())],
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def start(self, code: str, arguments: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int]) -> "Forked":
        """As `python -c` in a new session. `fds` maps each of the child's descriptors to one of this process."""
        self._channel.send((code, list(arguments), dict(env), list(fds)))
        socket.send_fds(self._socket, [b"."], list(fds.values()))
        return Forked(self._channel.recv()[0], self._channel)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()
        self._socket.close()


class Forked:
    """The part of `subprocess.Popen` that a launcher needs."""

    def __init__(self, pid: int, channel: Connection) -> None:
        self.pid, self._channel = pid, channel
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None:
            self._channel.send(self.pid)
            # Ctrl-C may have left an earlier answer unread.
            while (answer := self._channel.recv())[0] != self.pid:
                pass
            self._code = answer[1]
        return self._code

    def wait(self) -> None:
        while self.poll() is None:
            time.sleep(0.01)

    def kill(self) -> None:
        if self.poll() is None:
            self.send_signal(signal.SIGKILL)

    def send_signal(self, signum: int) -> None:
        os.kill(self.pid, signum)


def _serve(descriptor: int) -> tuple[Any, ...]:
    """Returns only in a forked child, with its request and its descriptors."""
    codes: dict[int, int] = {}
    with socket.socket(fileno=descriptor) as requests, Connection(os.dup(descriptor)) as channel:
        while True:
            try:
                request = channel.recv()
            except EOFError:
                sys.exit()
            if isinstance(request, int):
                if request not in codes and (ended := os.waitpid(request, os.WNOHANG))[0]:
                    codes[request] = os.waitstatus_to_exitcode(ended[1])
                channel.send((request, codes.get(request)))
                continue
            received = socket.recv_fds(requests, 1, len(request[-1]))[1]
            if not (pid := os.fork()):
                return *request, received
            channel.send((pid, None))
            for each in received:
                os.close(each)


def _become(code: str, arguments: list[str], env: dict[str, str], numbers: list[int], received: list[int]) -> None:
    os.setsid()
    # Move the descriptors aside first, since one of them may have the number that another is to get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(*numbers, *received) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(env)
    if env.get("OMP_NUM_THREADS", "").isdigit():
        sys.modules["torch"].set_num_threads(int(env["OMP_NUM_THREADS"]))
    sys.modules["numpy.random"].seed()
    sys.argv = ["-c", *arguments]
    exec(code, {})


if __name__ == "__main__":
    for module in _PRELOADED:
        importlib.import_module(module)
    _become(*_serve(int(sys.argv[1])))
