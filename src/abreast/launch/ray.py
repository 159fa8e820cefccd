"""Ranks for one call, as actors on a Ray cluster."""

import contextlib
import io
import itertools
import os
import queue
import socket
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from abreast.config import Job
from abreast.errors import ConfigurationError, TrainingError, inform, require_count
from abreast.launch import restarts
from abreast.launch.clusters import LOCALHOST
from abreast.launch.launcher import Failure, Launcher, Messenger, Work, raise_first, serve
from abreast.launch.payload import Payload

_POLL_SECONDS = 0.1
# After a rank has lost its connection, how long to wait for the failure of the rank that caused it.
_CAUSE_SECONDS = 10.0


class _WorkerLostError(TrainingError):
    pass


class RayLauncher(Launcher):
    """Runs each Trainer call on the cluster that `ray.init` has connected to, on `num_nodes` × `devices` ranks.

    Args:
        resources: What each rank needs, by Ray's names. By default one "CPU", and one "GPU" when training on GPUs.
        max_restarts: How often a call resumes from its last checkpoint after a worker is lost.
        placement_timeout: How many seconds to wait for the resources.

    Examples:
        Pass it as `Trainer(launcher=launcher, devices=2)`, after `ray.init()`.

        >>> launcher = abreast.RayLauncher(resources={"CPU": 4}, max_restarts=1)
        >>> launcher.resources
        {'CPU': 4}
    """

    def __init__(
        self, *, resources: Mapping[str, float] | None = None, max_restarts: int = 3, placement_timeout: float = 600
    ) -> None:
        if find_spec("ray") is None:
            raise ConfigurationError("Ray is not installed. Run: pip install ray")
        require_count("max_restarts", max_restarts, 0)
        if not placement_timeout > 0:
            raise ConfigurationError(f"placement_timeout must be above 0, not {placement_timeout!r}.")
        self.resources = dict(resources or {})
        self.max_restarts = max_restarts
        self.placement_timeout = placement_timeout

    def place(self, accelerator: str, devices: object, num_nodes: int | None) -> tuple[str, Job]:
        """Return the device type and the job that the ranks will have on the cluster. Starts no rank.

        Args:
            accelerator: The Trainer's `accelerator` argument. "auto" chooses GPUs if the cluster has any.
            devices: The number of ranks on each node.
            num_nodes: The number of nodes, by default 1.
        """
        import ray

        if type(devices) is not int:
            raise ConfigurationError("On Ray, say how many ranks each node is to run, as in devices=2.")
        if not ray.is_initialized():
            if "RAY_ADDRESS" not in os.environ:
                raise ConfigurationError("Ray is not connected. Call ray.init() before you make the Trainer.")
            ray.init()
        if accelerator == "auto":
            accelerator = "cuda" if self.resources.get("GPU", ray.cluster_resources().get("GPU")) else "cpu"
        accelerator = "cuda" if accelerator == "gpu" else accelerator
        if accelerator not in ("cpu", "cuda") or self.resources.get("GPU") not in (None, int(accelerator == "cuda")):
            raise ConfigurationError(
                f"On Ray a rank has one whole GPU or none, which accelerator={accelerator!r} with "
                f"resources={self.resources} is not. Use 'cuda' or 'cpu', and leave 'GPU' out."
            )
        return accelerator, Job(world_size=devices * (num_nodes or 1), num_nodes=num_nodes or 1, launcher="outside")

    def run(self, parcel: Payload, job: Job, accelerator: str, hear: Messenger) -> Any:
        """Run one call on new Ray actors. Returns rank 0's result, or raises the error of the first rank to fail.

        Args:
            parcel: The call, with the Trainer, the model and the data, as it is sent to the ranks.
            job: What `place` returned.
            accelerator: "cpu" or "cuda".
            hear: Called in this process with each message from the ranks, such as a progress update.
        """
        import ray

        parcel.write(file := io.BytesIO())
        content, launch = ray.put(file.getvalue()), uuid.uuid4().hex
        del file
        needs = {"CPU": 1.0, "GPU": float(accelerator == "cuda"), **self.resources}
        for attempt in itertools.count():
            try:
                with contextlib.ExitStack() as stack:
                    ranks = self._start(job, {name: amount for name, amount in needs.items() if amount}, stack)
                    variables = {restarts.LAUNCH: launch, restarts.ATTEMPT: str(attempt)}
                    return _Attempt(ranks, parcel, hear).result(content, job, variables)
            except _WorkerLostError as lost:
                if attempt == self.max_restarts:
                    raise TrainingError(f"{lost} With max_restarts={attempt}, the call ends here.") from None
                inform(f"abreast: {lost} Restart {attempt + 1} of {self.max_restarts}.")
        raise AssertionError

    def _start(self, job: Job, needs: dict[str, float], stack: contextlib.ExitStack) -> list[Any]:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        per_node = {name: amount * job.devices_per_node for name, amount in needs.items()}
        group = ray.util.placement_group([per_node] * job.num_nodes, strategy="STRICT_SPREAD")
        stack.callback(ray.util.remove_placement_group, group)

        def shortage() -> str:
            free = {name: ray.available_resources().get(name, 0) for name in needs}
            nodes = sum(node["Alive"] for node in ray.nodes())
            return f"{job.num_nodes} node(s) with {per_node} each, and the cluster's {nodes} have {free} free in all"

        if not group.wait(min(10, self.placement_timeout)):
            if self.placement_timeout > 10:
                inform(f"abreast: waiting for {shortage()}.")
            if self.placement_timeout <= 10 or not group.wait(self.placement_timeout - 10):
                raise ConfigurationError(
                    f"Ray could not place the job within {self.placement_timeout:g} s. It needs {shortage()}. Ask for "
                    "less, or raise placement_timeout."
                )
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        options: dict[str, Any] = {"num_cpus": 0} | {named[name]: needs[name] for name in named if name in needs}
        options["resources"] = {name: amount for name, amount in needs.items() if name not in named}
        ranks = []
        for rank in range(job.world_size):
            on_node = PlacementGroupSchedulingStrategy(group, rank // job.devices_per_node)
            ranks.append(ray.remote(_Rank).options(max_concurrency=2, scheduling_strategy=on_node, **options).remote())
            stack.callback(ray.kill, ranks[-1])
        return ranks


class _Attempt:
    def __init__(self, ranks: list[Any], payload: Payload, hear: Messenger) -> None:
        self._ranks = ranks
        self._payload = payload
        self._hear = hear
        self._failures: dict[int, Failure] = {}

    def result(self, content: Any, job: Job, variables: dict[str, str]) -> Any:
        places = [
            self._get(rank, call) for rank, call in enumerate([actor.whereabouts.remote() for actor in self._ranks])
        ]
        running = {
            actor.work.remote(content, variables | _variables_of(rank, job, places)): rank
            for rank, actor in enumerate(self._ranks)
        }
        replies: dict[int, Any] = {}
        try:
            self._collect(running, replies)
        except KeyboardInterrupt:
            if not self._get(0, self._ranks[0].stop.remote()):
                raise
            inform("abreast: stopping at the end of this step. Interrupt again to quit at once.")
            self._collect(running, replies)
        return replies[0]

    def _collect(self, running: dict[Any, int], replies: dict[int, Any]) -> None:
        import ray

        while running:
            # After a mere consequence, the rank that is the cause has still to be heard of.
            ended, _ = ray.wait(list(running), timeout=_CAUSE_SECONDS if self._failures else _POLL_SECONDS)
            if self._failures and not ended:
                break
            for call in ended:
                rank = running[call]
                reply, news = self._get(rank, call)
                for message in news:
                    self._hear(message)
                replies[rank] = self._payload.read_reply(io.BytesIO(reply))
                del running[call]
                if isinstance(replies[rank], Failure):
                    self._failures[rank] = replies[rank]
            if any(not failure.is_consequence for failure in self._failures.values()):
                break
            for message in self._get(0, self._ranks[0].news.remote()):
                self._hear(message)
        if self._failures and all(failure.is_consequence for failure in self._failures.values()):
            raise _WorkerLostError(f"{next(iter(self._failures.values())).error}")
        raise_first(self._failures.items())

    @staticmethod
    def _get(rank: int, call: Any) -> Any:
        import ray

        try:
            return ray.get(call)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            cause = " It ran out of memory." if "memory" in type(error).__name__.lower() else ""
            raise _WorkerLostError(f"The Ray worker of rank {rank} is lost.{cause}") from None


def _variables_of(rank: int, job: Job, places: list[tuple[str, int, list[str]]]) -> dict[str, str]:
    node, local_rank = divmod(rank, job.devices_per_node)
    values = {
        "RANK": rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": job.devices_per_node,
        "GROUP_WORLD_SIZE": job.num_nodes,
        "MASTER_ADDR": LOCALHOST if job.num_nodes == 1 else places[0][0],
        "MASTER_PORT": places[0][1],
    }
    # Ray shows an actor its own GPU only, but NCCL links a node's GPUs directly only if it sees them all.
    neighbours = places[node * job.devices_per_node :][: job.devices_per_node]
    if gpus := [gpu for *_, own in neighbours for gpu in own]:
        values["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {name: str(value) for name, value in values.items()}


class _Rank:
    def __init__(self) -> None:
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._work: Work | None = None

    def whereabouts(self) -> tuple[str, int, list[str]]:
        import ray

        with socket.create_server((LOCALHOST, 0)) as probe:
            return ray.util.get_node_ip_address(), probe.getsockname()[1], [*map(str, ray.get_gpu_ids())]

    def work(self, content: bytes, variables: dict[str, str]) -> tuple[bytes, list[Any]]:
        os.environ.update(variables)
        serve(io.BytesIO(content), reply := io.BytesIO(), self._news.put, lambda work: setattr(self, "_work", work))
        return reply.getvalue(), self.news()

    def news(self) -> list[Any]:
        news = []
        with contextlib.suppress(queue.Empty):
            while True:
                news.append(self._news.get_nowait())
        return news

    def stop(self) -> bool:
        return self._work is not None and self._work.stop("interrupt")
