"""torch's elastic agent, which restarts a node's ranks, taught what Abreast's ranks mean by the way they end."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from abreast._compat.elastic import HookedAgent
from abreast.launch import local_job, restarts, shared_files
from abreast.launch.clusters import LOCALHOST, OWN_RANKS
from abreast.launch.output import print_error
from abreast.launch.supervisor import StatusDir, remove_files, termination_signals

# torch's defaults.
_PORT, _READ_SECONDS = 29400, 60


@dataclass(frozen=True)
class Nodes:
    """The rendezvous of the agents of several nodes."""

    least: int
    most: int
    endpoint: str
    name: str
    address: str | None
    options: dict[str, str]

    @property
    def out_of_reach(self) -> str:
        return f"the node {self.endpoint}, where the job's nodes meet, cannot be reached from here."


class _OneNode(rendezvous.RendezvousHandler):
    """torch's own handlers would listen on every interface."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        with socket.create_server((LOCALHOST, 0)) as probe:
            port = probe.getsockname()[1]
        return rendezvous.RendezvousInfo(dist.HashStore(), 0, 1, rendezvous.RendezvousStoreInfo(LOCALHOST, port))

    def get_backend(self) -> str:
        return "local"

    def get_run_id(self) -> str:
        return self._name

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class _Agent(HookedAgent):
    def __init__(self, spec: WorkerSpec, status_file: str) -> None:
        # The ranks report their own errors, so torch needs no folder for them.
        super().__init__(spec, DefaultLogsSpecs(os.devnull))
        self._status_file, self._status = status_file, StatusDir(status_file)
        # Every handler is named, since torch installs its own whenever it starts the ranks, even under nohup.
        self._handlers = {signal.SIGHUP: signal.getsignal(signal.SIGHUP)}
        self._handlers |= dict.fromkeys([signal.SIGINT, *termination_signals()], self._pass_on)
        self._attempts = 0
        self._pids: Iterable[int] = ()
        self.signum: int | None = None
        self._looked_at = time.monotonic()
        self._listen()

    def leave_if_cut_off(self, nodes: Nodes) -> None:
        """For a thread. Past its own time-out, torch's store waits until TCP gives up, which takes many minutes."""
        patience = int(nodes.options.get("read_timeout", _READ_SECONDS))
        while True:
            time.sleep(patience / 4)
            if time.monotonic() - self._looked_at > patience:
                try:
                    socket.create_connection(parse_rendezvous_endpoint(nodes.endpoint, _PORT), patience / 2).close()
                except OSError:
                    _say(nodes.out_of_reach)
                    remove_files([self._status_file])
                    # The ranks die with this process.
                    os._exit(1)
                self._looked_at = time.monotonic()

    def _listen(self) -> None:
        for signum, handler in self._handlers.items():
            signal.signal(signum, handler)

    def _pass_on(self, signum: int, frame: object) -> None:
        """The ranks get all the time that they need to save. torch's handler would give them 30 seconds."""
        self.signum = signum
        if not self._pids:
            raise SignalException("No rank is running.", signal.Signals(signum))
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signum)

    def before_start(self, group: WorkerGroup) -> None:
        self._attempts += 1
        os.environ[restarts.ATTEMPT] = str(self._attempts)
        if self._attempts > 1 and group.group_rank == 0:
            _say(f"starting again on {group.group_world_size} node(s).")

    def after_start(self, pids: list[int]) -> None:
        self._pids = pids
        self._listen()

    def after_stop(self) -> None:
        self._pids = ()

    def before_poll(self) -> None:
        self._looked_at = time.monotonic()

    def on_failure(self, group: WorkerGroup, result: RunResult) -> None:
        self._pids = ()
        allowed = group.spec.max_restarts
        if self.signum is not None or self._status.has(local_job.FINAL):
            self.forbid_restarts()
            return
        # The agent itself ends the ranks that outlive the first, with SIGTERM.
        rank, failure = min(result.failures.items(), key=lambda item: (item[1].exitcode != -signal.SIGKILL, item[0]))
        code, left = failure.exitcode, self.restarts_left
        cause = f"rank {rank} was killed by SIGKILL" if code == -signal.SIGKILL else "the ranks have stopped"
        if left:
            _say(f"{cause}; restart {allowed - left + 1} of {allowed}.")
        else:
            _say(f"{cause}, and --max-restarts {allowed} allows no more restarts.")


def run_with_restarts(command: list[str], ranks: int | None, max_restarts: int, nodes: Nodes | None) -> int:
    """Returns the exit code. With no number of `ranks`, the command starts its own."""
    # What it would log, the ranks or this agent have said already.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # A store that agents share with their ranks goes stale when the first node changes.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if ranks is None:
        os.environ[OWN_RANKS] = "1"
    elif (threads := local_job.threads_per_rank(ranks)) is not None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
    try:
        with shared_files.temporary_file() as status_file:
            address = shared_files.address_of(status_file)
            os.environ.update({restarts.LAUNCH: uuid.uuid4().hex, local_job.AGENT: f"{os.getpid()}:{address}"})
            spec = WorkerSpec(
                role="rank",
                local_world_size=ranks or 1,
                rdzv_handler=_OneNode() if nodes is None else _handler_for(nodes),
                entrypoint=command[0],
                args=tuple(command[1:]),
                max_restarts=max_restarts,
            )
            agent = _Agent(spec, status_file)
            if nodes is not None:
                threading.Thread(target=agent.leave_if_cut_off, args=(nodes,), daemon=True).start()
            return _run(agent, spec)
    except (rendezvous.RendezvousError, dist.DistError) as error:
        assert nodes is not None
        if isinstance(error, rendezvous.RendezvousTimeoutError):
            _say(f"fewer than {nodes.least} nodes came to {nodes.endpoint} in time (--rdzv-conf join_timeout=SECONDS).")
        elif isinstance(error, rendezvous.RendezvousClosedError):
            _say("the job has ended on another node.")
        else:
            _say(nodes.out_of_reach)
        return 1


def _run(agent: _Agent, spec: WorkerSpec) -> int:
    try:
        result: RunResult | None = agent.run()
    except SignalException as leaving:
        return 128 + leaving.sigval
    # A node that is told to leave does not end the job for the others.
    if agent.signum is None:
        spec.rdzv_handler.shutdown()
    codes = [failure.exitcode for failure in result.failures.values()] if result is not None else []
    return next((code for code in codes if code > 0), 128 - codes[0] if codes else 0)


def _handler_for(nodes: Nodes) -> rendezvous.RendezvousHandler:
    parameters = rendezvous.RendezvousParameters(
        "c10d", nodes.endpoint, nodes.name, nodes.least, nodes.most, nodes.address, **nodes.options
    )
    return get_rendezvous_handler(parameters)


def _say(text: str) -> None:
    print_error(f"abreast: {text}")
