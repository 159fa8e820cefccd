"""`horovod`: a full model on every rank, joined by Horovod's collectives."""

import os
import socket
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import nn

from abreast.config import Job, Settings
from abreast.distributed.communicator import Communicator
from abreast.distributed.store import ensure_job_store, is_first_to
from abreast.engine.reduce.buckets import Bucketing
from abreast.errors import ConfigurationError, inexact
from abreast.launch import failures
from abreast.launch.detect import horovodrun_job, require_match
from abreast.strategies.ddp import DDPStrategy
from abreast.strategies.devices import claim_device, count_of
from abreast.strategies.registry import register
from abreast.strategies.requirements import missing_package
from abreast.utils.environment import LOOPBACK, environment

_OLDEST = "0.28.1"
_INSTALL = (
    "CXX=$PWD/engines/cxx20 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 pip install "
    "--no-build-isolation horovod==0.28.1 (in Abreast's repository; see docs/guides/backends.md)"
)


class HorovodStrategy(DDPStrategy):
    """Data parallelism on Horovod's collectives. Start it with `horovodrun`, or with `python` and several devices.

    Args:
        devices: The number of devices on each node, or their indices. By default the Trainer's.
        num_nodes: The number of machines. By default the Trainer's.
        sync_batchnorm: Compute BatchNorm's statistics over the micro-batches that the ranks run side by side.
        find_unused_parameters: False makes it an error if no rank uses a parameter in an update.
        bucket_cap_mb: The size of the buckets in which gradients are summed, in MiB.

    Examples:
        >>> strategy = abreast.strategies.HorovodStrategy(devices=4, bucket_cap_mb=64)
        >>> strategy.name, strategy.devices
        ('horovod', 4)
    """

    name = "horovod"

    def __init__(
        self,
        *,
        devices: int | Sequence[int] | None = None,
        num_nodes: int | None = None,
        sync_batchnorm: bool | None = None,
        find_unused_parameters: bool | None = None,
        bucket_cap_mb: float = Bucketing.cap_mb,
    ) -> None:
        super().__init__(
            devices=devices,
            num_nodes=num_nodes,
            sync_batchnorm=sync_batchnorm,
            find_unused_parameters=find_unused_parameters,
            bucket_cap_mb=bucket_cap_mb,
        )

    @classmethod
    def missing(cls) -> str | None:
        """Say what to install unless a supported version of Horovod is there."""
        return missing_package("horovod", _OLDEST, _INSTALL)

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        """Return this process's place in the job of `horovodrun` or `mpirun`, or else in an ordinary job.

        Args:
            settings: The Trainer's settings.
            module: The model, or None before a call has brought one.
        """
        job = horovodrun_job(or_mpirun=True)
        if job is None:
            return super().locate(settings, module)
        require_match(job, count_of(self._asked.get("devices")), self._asked.get("num_nodes"))
        return job

    def require_exact(self, job: Job, settings: Settings) -> None:
        """Refuse `exact=True`.

        Args:
            job: What `locate` returned.
            settings: The Trainer's settings.
        """
        raise inexact("Horovod", "it sums the gradients in an order of its own", "Use 'ddp'")

    def connect(self, job: Job, settings: Settings) -> Communicator:
        """Initialise Horovod unless it is initialised, and return a communicator on its collectives.

        Args:
            job: What `locate` returned.
            settings: The Trainer's settings.
        """
        if job.world_size == 1:
            return super().connect(Job(local_rank=job.local_rank), settings)
        hvd = _import_horovod()
        from abreast.backends.horovod.communicator import HorovodCommunicator

        device = claim_device(settings.accelerator, self.devices, job.local_rank)
        if not hvd.is_initialized():
            with environment(_defaults(settings)):
                if horovodrun_job(or_mpirun=True):
                    hvd.init()
                else:
                    _rendezvous(hvd, job, super().connect(job, settings))
        if (hvd.rank(), hvd.size()) != (job.rank, job.world_size):
            raise ConfigurationError(
                f"Horovod has this process as rank {hvd.rank()} of {hvd.size()}, but it is rank {job.rank} of "
                f"{job.world_size}. Leave hvd.init() to the Trainer, and start the job with `horovodrun --gloo`."
            )
        comm = HorovodCommunicator(self.topology(job), device)
        ensure_job_store(comm)
        failures.report_once(job.rank, lambda: is_first_to("failure"))
        return comm


def _import_horovod() -> Any:
    try:
        import horovod.torch as hvd

        hvd.is_initialized()
    except (ImportError, AttributeError, OSError) as error:
        detail = " ".join(str(error).split())[:200]
        raise ConfigurationError(f"Horovod was not built for this torch ({detail}). Run: {_INSTALL}") from None
    return hvd


def _defaults(settings: Settings) -> dict[str, object]:
    defaults = {
        # Gradients are bucketed already. Fusing them by time of arrival would round each run's sums differently.
        "HOROVOD_FUSION_THRESHOLD": 0,
        # A stall is for Abreast's own report to explain.
        "HOROVOD_STALL_CHECK_DISABLE": 1,
        "HOROVOD_GLOO_TIMEOUT_SECONDS": int(max(60, 2 * settings.hang_timeout)),
    }
    return {name: value for name, value in defaults.items() if name not in os.environ}


def _rendezvous(hvd: Any, job: Job, ranks: Communicator) -> None:
    """Set up Horovod's rendezvous, as `horovodrun` does, for another launcher's ranks. `ranks` carries the address."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    alone = job.num_nodes == 1
    host = "127.0.0.1" if alone else socket.gethostname()
    slot = SimpleNamespace(
        hostname=host,
        rank=job.rank,
        size=job.world_size,
        local_rank=job.local_rank,
        local_size=job.devices_per_node,
        cross_rank=job.rank // job.devices_per_node,
        cross_size=job.num_nodes,
    )
    slots = ranks.all_gather_object(slot)
    server = None
    if job.rank == 0:
        server = RendezvousHTTPServer((host if alone else "", 0), RendezvousHandler, 0)
        server.init(slots)
        serving = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        serving.start()
    try:
        variables = {f"HOROVOD_{name.upper()}": value for name, value in vars(slot).items()} | {
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": slots[0].hostname,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": ranks.broadcast_object(server.server_port if server else 0),
        }
        if alone:
            variables["HOROVOD_GLOO_IFACE"] = LOOPBACK
        with environment(variables):
            hvd.init()
        ranks.reduce_values([0])
    finally:
        if server is not None:
            server.shutdown()
            server.server_close()
            serving.join()


register("horovod", HorovodStrategy)
