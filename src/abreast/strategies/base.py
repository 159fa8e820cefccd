"""The base class of strategies."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from abreast.config import Job, Settings, Topology
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.distributed.store import is_first_to
from abreast.distributed.torch_communicator import DistributedCommunicator
from abreast.engine.base import Engine
from abreast.engine.construction import configure
from abreast.engine.precision import Precision
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.spec import spec_of
from abreast.errors import ConfigurationError, inexact
from abreast.launch import failures, local_job
from abreast.launch.detect import find_job
from abreast.parallel.placement import refuse_to_replicate
from abreast.strategies.devices import Devices, choose_device_type, claim_device, count_of, default_count, read_devices
from abreast.utils.optimizers import Optimization, read_optimization

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Strategy:
    """The base class of strategies: reusable settings that connect the ranks and build an engine.

    Without overrides, it replicates the model and sums gradients through its communicator. A subclass overrides
    `connect` to bring its own collectives, or `build_engine` to run the model another way.

    Args:
        devices: The number of devices on each node, or their indices. By default the Trainer's, like the others.
        num_nodes: The number of machines.
        sync_batchnorm: Compute BatchNorm's statistics over the micro-batches that the ranks run side by side.
        find_unused_parameters: False makes it an error if no rank uses a parameter in an update.

    Examples:
        >>> class Announcing(abreast.strategies.Strategy):
        ...     def build_engine(self, module, comm, settings):
        ...         print("rank", comm.topology.rank, "runs in", settings.precision)
        ...         return super().build_engine(module, comm, settings)
        >>> trainer = abreast.Trainer(strategy=Announcing(devices=1), max_steps=1, enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        rank 0 runs in 32-true
    """

    name = "custom"
    # What the plan line adds to the name: why it was chosen, or its mesh.
    reason: str | None = None
    # The named mesh of a strategy that has one, once it is connected.
    device_mesh: "DeviceMesh | None" = None
    # Above 1 if a single process drives several devices.
    devices_per_rank = 1
    # True if each Trainer call starts its own ranks, as it does in a notebook.
    spawns = False

    # The Trainer fills in each of these that is None.
    devices: Devices | None = None
    num_nodes: int | None = None
    sync_batchnorm: bool | None = None
    find_unused_parameters: bool | None = None

    # `_filled` has the values that a Trainer filled in, which the next Trainer may replace. `_asked` has the values
    # that the user gave, to the strategy or to the Trainer.
    _filled: Mapping[str, Any] = MappingProxyType({})
    _asked: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        *,
        devices: int | Sequence[int] | None = None,
        num_nodes: int | None = None,
        sync_batchnorm: bool | None = None,
        find_unused_parameters: bool | None = None,
    ) -> None:
        self.devices = read_devices(devices)
        self.num_nodes = num_nodes
        self.sync_batchnorm = sync_batchnorm
        self.find_unused_parameters = find_unused_parameters

    @classmethod
    def missing(cls) -> str | None:
        """Return why this strategy cannot run here and what to install, or None if it can run. Imports nothing."""
        return None

    def choose_accelerator(self, accelerator: str, devices: Devices | None) -> str:
        """Return the device type, such as "cpu" or "cuda", for the Trainer's `accelerator` and `devices`."""
        return choose_device_type(accelerator, devices)

    def amend(self, settings: Settings) -> Settings:
        """Return the settings to run with, or raise `ConfigurationError`. Called when the Trainer is made."""
        return settings

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        """Return this process's place in the job, without starting any rank. `module` is None before a call."""
        devices, num_nodes = count_of(self._asked.get("devices")), self._asked.get("num_nodes")
        return find_job(devices, num_nodes, default_count(settings.accelerator), groups.existing_job())

    def require_exact(self, job: Job, settings: Settings) -> None:
        """Raise `ConfigurationError` if the bits would depend on the layout. Called if `settings.exact` is True."""
        if settings.accelerator not in ("cpu", "cuda"):
            reason = "only the CPU's and CUDA's kernels can be made deterministic"
            raise inexact(f"accelerator={settings.accelerator!r}", reason, "Use one of those")
        if self.sync_batchnorm:
            reason = "it joins the micro-batches that run side by side, and those depend on the number of ranks"
            raise inexact("sync_batchnorm", reason, "Use plain BatchNorm")
        if self.topology(job).slice_count > 1:
            reason = "it cuts each batch into as many slices as there are devices"
            raise inexact(f"strategy={self.name!r}", reason, "Use 'ddp'")

    def topology(self, job: Job) -> Topology:
        """Return how the job's ranks split the data. By default, every rank is a data rank."""
        return Topology(job.rank, job.world_size, data_rank=job.rank, data_size=job.world_size)

    def connect(self, job: Job, settings: Settings) -> Communicator:
        """Start or join the job's ranks. Called for every Trainer call; later calls find them running."""
        device = claim_device(settings.accelerator, self.devices, job.local_rank)
        if job.launcher == "none":
            return LocalCommunicator(device)
        store_file = local_job.ensure_started(job.world_size).store_file if job.launcher == "own" else None
        # A scheduler that has bound this rank to some of the cores has shared them out already.
        is_bound = job.launcher == "outside" and local_job.usable_cores() < (os.cpu_count() or 1)
        if (threads := local_job.threads_per_rank(1 if is_bound else job.ranks_here)) is not None:
            torch.set_num_threads(min(threads, torch.get_num_threads()))
        groups.join(job, device, settings.hang_timeout, store_file)
        if job.world_size == 1:
            return LocalCommunicator(device)
        failures.report_once(job.rank, lambda: is_first_to("failure"))
        return DistributedCommunicator(self.topology(job), device, settings.hang_timeout)

    def session(self, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        """Return a context manager that surrounds each Trainer call."""
        return nullcontext()

    def construction(self, module: nn.Module, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        """Return a context manager that surrounds `configure_model` and `build_engine`."""
        return nullcontext()

    def configure_model(self, module: nn.Module, comm: Communicator, settings: Settings) -> None:
        """Call the module's `configure_model`, with the precision's default dtype."""
        with Precision(settings.precision, comm.device).default_dtype():
            configure(module, comm)

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        """Place the module on its devices, and return the engine that runs it."""
        return ReplicatedEngine(
            module, comm, settings, sync_batchnorm=bool(self.sync_batchnorm), strict=self.is_strict(module)
        )

    def has_optimizer_for(self, module: nn.Module) -> bool:
        """Whether the module can be given an optimizer. A fit asks before it starts any rank."""
        return spec_of(module).configure_optimizers is not None

    def optimization_for(self, module: nn.Module, batch_size: int | None, update_size: int) -> Optimization:
        """Build the optimizers and schedulers, once the engine has placed the model.

        Args:
            module: The model that is to be trained.
            batch_size: The loader's batch size, or None if it has no fixed size.
            update_size: The number of micro-batches in an update.
        """
        spec = spec_of(module)
        assert spec.configure_optimizers is not None
        return read_optimization(spec.configure_optimizers(), manual=spec.manual_optimization)

    def is_strict(self, module: nn.Module) -> bool:
        """Whether it is an error if no rank uses a parameter in an update."""
        of_module, asked = spec_of(module).find_unused_parameters, self._asked.get("find_unused_parameters")
        if of_module is not None and asked is not None and of_module != asked:
            by_trainer = "find_unused_parameters" in self._filled
            other = (
                f"Trainer(find_unused_parameters={asked})" if by_trainer else self._describe("find_unused_parameters")
            )
            raise ConfigurationError(
                f"{type(module).__name__}.find_unused_parameters is {of_module} on the Module, which "
                f"contradicts {other}. Remove one of them."
            )
        return False in (of_module, asked)

    def own_setting(self, name: str) -> Any:
        """Return the value that the user gave this object for `name`, or None if a Trainer filled it in."""
        value = getattr(self, name)
        if name in self._filled and self._filled[name] == value:
            return None
        return read_devices(value) if name == "devices" else value

    def adopt(
        self,
        from_trainer: Mapping[str, Any],
        settings: Settings,
        module: nn.Module | None,
        elsewhere: Job | None = None,
    ) -> Job:
        """Take the Trainer's settings where this object has none of its own, and find the job unless it is given."""
        owned = {name: self.own_setting(name) for name in from_trainer}
        for name, value in from_trainer.items():
            if owned[name] is not None and value is not None and owned[name] != value:
                raise ConfigurationError(
                    f"Trainer({name}={value}) contradicts {self._describe(name)}. Remove one of them."
                )
        self._asked = {name: value if owned[name] is None else owned[name] for name, value in from_trainer.items()}
        job = elsewhere or self.locate(settings, module)
        if module is not None:
            refuse_to_replicate(module, job.world_size)
        defaults = {"devices": job.ranks_here, "num_nodes": job.num_nodes, "sync_batchnorm": False}
        resolved = {name: defaults.get(name) if value is None else value for name, value in self._asked.items()}
        self._filled = {name: value for name, value in resolved.items() if owned[name] is None}
        vars(self).update(resolved)
        if settings.exact:
            self.require_exact(job, settings)
        return job

    def _describe(self, setting: str) -> str:
        own_words = f"{type(self).__name__}({setting}={getattr(self, setting)})"
        return f"strategy={self.name!r}, which is {own_words}" if "name" in vars(self) else f"the strategy {own_words}"
