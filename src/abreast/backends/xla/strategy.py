"""`xla`: one device, or SPMD over all of a host's."""

import os
from typing import Any

import torch
from torch import nn

from abreast.config import Job, Settings
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.engine.base import Engine
from abreast.errors import ConfigurationError, inexact
from abreast.launch.detect import outside_job
from abreast.strategies.base import Strategy
from abreast.strategies.devices import Devices
from abreast.strategies.registry import register
from abreast.strategies.requirements import missing_package


class XLAStrategy(Strategy):
    """One process drives one XLA device, or all of a host's devices through SPMD.

    Each micro-batch is split over the devices, which together count as one data-parallel rank.

    Args:
        shard: Shard the weights, gradients and optimizer state over the devices too.
        **kwargs: `devices` and `find_unused_parameters`, as for `Strategy`.

    Examples:
        >>> strategy = abreast.strategies.XLAStrategy(shard=True, devices=8)
        >>> strategy.choose_accelerator("auto", strategy.devices)
        'xla'
    """

    name = "xla"
    shard = False

    def __init__(self, *, shard: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard = shard

    @classmethod
    def missing(cls) -> str | None:
        """Say what to install unless a supported version of torch-xla is there."""
        return missing_package("torch-xla", "2.9.0", "pip install 'torch==2.9.*' 'torch-xla[tpu]==2.9.*'")

    def choose_accelerator(self, accelerator: str, devices: Devices | None) -> str:
        """Return "xla" or "tpu", and refuse any other accelerator.

        Args:
            accelerator: The Trainer's `accelerator` argument.
            devices: The devices that were asked for. XLA takes only a count.
        """
        if accelerator not in ("auto", "tpu", "xla"):
            raise ConfigurationError(
                f"accelerator={accelerator!r} contradicts strategy={self.name!r}. Use accelerator='xla', and choose "
                "XLA's device with the variable PJRT_DEVICE."
            )
        if isinstance(devices, tuple):
            raise ConfigurationError(f"XLA takes a number of devices, not a list. Use devices={len(devices)}.")
        return "xla" if accelerator == "auto" else accelerator

    def amend(self, settings: Settings) -> Settings:
        """Refuse a precision that XLA lacks.

        Args:
            settings: The Trainer's settings.
        """
        if settings.precision == "16-mixed" or (settings.precision, settings.accelerator) == ("64-true", "tpu"):
            raise ConfigurationError(f"XLA has no precision={settings.precision!r} here. Use 'bf16-mixed'.")
        return settings

    def locate(self, settings: Settings, module: nn.Module | None) -> Job:
        """Return a job of one process, and refuse to run inside a larger job.

        Args:
            settings: The Trainer's settings.
            module: The model, or None before a call has brought one.
        """
        around = outside_job(None, groups.existing_job())
        if self._asked.get("num_nodes") not in (None, 1) or (around is not None and around.world_size > 1):
            raise ConfigurationError(
                "XLA runs in one process, which drives all devices of one host. Start it with plain `python`, and "
                "leave num_nodes out."
            )
        return Job()

    def require_exact(self, job: Job, settings: Settings) -> None:
        """Refuse `exact=True`.

        Args:
            job: What `locate` returned.
            settings: The Trainer's settings.
        """
        raise inexact(
            "XLA", "its compiler chooses the order of each sum for the number of devices", "Use 'ddp' or 'fsdp'"
        )

    def connect(self, job: Job, settings: Settings) -> Communicator:
        """Start XLA's runtime, with SPMD if there are several devices, and return a communicator of one rank.

        Args:
            job: What `locate` returned.
            settings: The Trainer's settings.
        """
        asked = self._asked.get("devices")
        if asked is not None and os.environ.get("PJRT_DEVICE") == "CPU":
            # Read once, when the runtime starts.
            os.environ.setdefault("CPU_NUM_DEVICES", str(asked))
        import torch_xla
        from torch_xla import runtime

        from abreast._compat.xla import is_spmd_choice_final

        if settings.accelerator == "tpu" and runtime.device_type() != "TPU":
            raise ConfigurationError(
                f"accelerator='tpu', but XLA's device here is {runtime.device_type()}. Use accelerator='xla' for that."
            )
        present = runtime.global_runtime_device_count()
        if present != runtime.addressable_runtime_device_count():
            raise ConfigurationError("This XLA runtime spans several hosts, and Abreast drives the devices of one.")
        if asked not in (None, 1, present):
            raise ConfigurationError(
                f"devices={asked}, but XLA runs on one device or on all, and it has {present}. Leave devices out."
            )
        self.devices_per_rank = asked or present
        if self.devices_per_rank > 1 and not runtime.is_spmd():
            if is_spmd_choice_final():
                raise ConfigurationError(
                    "XLA cannot start to use several devices once a tensor is on one of them. Leave the model and the "
                    "data on the CPU for the Trainer to move, and use one device count in a script."
                )
            runtime.use_spmd()
        _require_autograd(torch_xla.device())
        return LocalCommunicator(torch_xla.device())

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        """Make the engine that runs the module on XLA's devices.

        Args:
            module: The model, with all of its layers.
            comm: What `connect` returned.
            settings: The Trainer's settings.
        """
        from abreast.backends.xla.engine import XLAEngine

        return XLAEngine(module, comm, settings, self.devices_per_rank, shard=self.shard, strict=self.is_strict(module))


def _require_autograd(device: torch.device) -> None:
    try:
        with torch.enable_grad():
            torch.ones((), device=device, requires_grad=True).clone().backward()
    except RuntimeError:
        raise ConfigurationError(
            "torch learns of its devices at a process's first backward pass, and XLA had not started then. Call "
            "trainer.connect() before any other training in this script."
        ) from None


register("xla", XLAStrategy)
register("xla_fsdp", XLAStrategy, shard=True)
