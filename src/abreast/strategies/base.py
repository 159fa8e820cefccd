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
from abreast.errors import ConfigurationError
from abreast.launch import failures, local_job
from abreast.launch.detect import find_job
from abreast.parallel.placement import refuse_to_replicate
from abreast.strategies.devices import Devices, choose_device_type, claim_device, count_of, default_count, read_devices
from abreast.utils.optimizers import Optimization, read_optimization

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Strategy:
    """Reusable settings that connect the ranks and build an engine.

    As it stands it replicates the model and sums gradients through its communicator. A subclass overrides
    `connect` to bring its own collectives, or `build_engine` to run the model another way.
    """

    name = "custom"
    # What the plan line adds to the name: why it was chosen, or its mesh.
    reason: str | None = None
    # The named mesh of a strategy that has one, once it is connected.
    device_mesh: "DeviceMesh | None" = None
    # More than one where a single process drives several.
    devices_per_rank = 1
    # True where a script's calls get ranks of their own, as a notebook's do.
    spawns = False

    # What is left as None here is filled in from the Trainer.
    devices: Devices | None = None
    num_nodes: int | None = None
    sync_batchnorm: bool | None = None
    find_unused_parameters: bool | None = None

    # The values that a Trainer filled in, which the next Trainer may replace, and those that anyone asked for.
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
        """Why it cannot run here, and what to install. Imports nothing."""
        return None

    def choose_accelerator(self, accelerator: str, devices: Devices | None) -> str:
        return choose_device_type(accelerator, devices)

    def amend(self, settings: Settings) -> Settings:
        """Refuse the Trainer's settings, or add to them, as soon as the Trainer is made."""
        return settings

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        """This process's place in the job. Starts nothing. `module` is None until a call brings one."""
        devices, num_nodes = count_of(self._asked.get("devices")), self._asked.get("num_nodes")
        return find_job(devices, num_nodes, default_count(settings.accelerator), groups.existing_job())

    def topology(self, job: Job) -> Topology:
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
        """The context of a whole Trainer call."""
        return nullcontext()

    def construction(self, module: nn.Module, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        """The context of `configure_model` and `build_engine`."""
        return nullcontext()

    def configure_model(self, module: nn.Module, comm: Communicator, settings: Settings) -> None:
        with Precision(settings.precision, comm.device).default_dtype():
            configure(module, comm)

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        return ReplicatedEngine(
            module, comm, settings, sync_batchnorm=bool(self.sync_batchnorm), strict=self.is_strict(module)
        )

    def has_optimizer_for(self, module: nn.Module) -> bool:
        """Asked before a fit starts any rank."""
        return spec_of(module).configure_optimizers is not None

    def optimization_for(self, module: nn.Module, batch_size: int | None, update_size: int) -> Optimization:
        """Called once the engine has laid the model out. `update_size` counts micro-batches of `batch_size`."""
        spec = spec_of(module)
        assert spec.configure_optimizers is not None
        return read_optimization(spec.configure_optimizers(), manual=spec.manual_optimization)

    def is_strict(self, module: nn.Module) -> bool:
        """Whether a parameter that a whole update left unused is an error."""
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
        """The value that this object's user gave it, as against one that a Trainer filled in."""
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
        return job

    def _describe(self, setting: str) -> str:
        own_words = f"{type(self).__name__}({setting}={getattr(self, setting)})"
        return f"strategy={self.name!r}, which is {own_words}" if "name" in vars(self) else f"the strategy {own_words}"
