"""The `deepspeed_stage_*` strategies."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from abreast.backends.deepspeed import config as configs
from abreast.backends.deepspeed.optimizers import optimization_for
from abreast.backends.deepspeed.runtime import connected
from abreast.config import Job, Settings
from abreast.distributed import groups
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.engine.spec import builds_layers, spec_of
from abreast.errors import ConfigurationError, inexact
from abreast.strategies.base import Strategy
from abreast.strategies.registry import register
from abreast.strategies.requirements import missing_package
from abreast.utils.optimizers import Optimization


class DeepSpeedStrategy(Strategy):
    """DeepSpeed's ZeRO. Stage 1 shards the optimizer state, stage 2 the gradients too, and stage 3 the weights too.

    Args:
        stage: 1, 2 or 3. By default the config's, or else 2.
        offload_optimizer: Keep the optimizer's state in the host's memory, and step there.
        offload_parameters: At stage 3, keep the partitioned weights there too.
        config: A DeepSpeed JSON file, or its content. "auto" values are filled in.
        **kwargs: `devices`, `num_nodes`, `sync_batchnorm` and `find_unused_parameters`, as for `Strategy`.

    Examples:
        >>> strategy = abreast.strategies.DeepSpeedStrategy(stage=3, offload_optimizer=True)
        >>> strategy.name, strategy.config["zero_optimization"]["offload_optimizer"]["device"]
        ('deepspeed_stage_3_offload', 'cpu')
    """

    name = "deepspeed"

    def __init__(
        self,
        *,
        stage: int | None = None,
        offload_optimizer: bool | None = None,
        offload_parameters: bool | None = None,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        offloads = {"offload_optimizer": offload_optimizer, "offload_param": offload_parameters}
        self.config = configs.with_zero(configs.read_config(config), stage, offloads)
        self.name = f"deepspeed_stage_{self.config['zero_optimization']['stage']}" + (
            "_offload" if configs.offloads_to_host(self.config, "offload_optimizer") else ""
        )

    @classmethod
    def missing(cls) -> str | None:
        """Say what to install unless a supported version of DeepSpeed is there."""
        # The engine reaches into ZeRO's optimizers, which change from one minor version to the next.
        return missing_package("deepspeed", "0.20.3", "pip install 'deepspeed~=0.20.3'", below="0.21")

    def amend(self, settings: Settings) -> Settings:
        """Fill in the config's clipping and batch size, and refuse settings that contradict the config.

        Args:
            settings: The Trainer's settings.
        """
        if settings.accelerator == "mps":
            raise ConfigurationError("DeepSpeed does not run on Apple GPUs here. Use accelerator='cpu'.")
        return configs.amended(self.config, settings)

    def has_optimizer_for(self, module: nn.Module) -> bool:
        """Whether the module or the config gives an optimizer. Refuses manual optimization.

        Args:
            module: The model that is to be trained.
        """
        if spec_of(module).manual_optimization:
            raise ConfigurationError(
                "DeepSpeed has one backward pass and one step for all parameters, so it cannot do manual "
                "optimization. Use strategy='fsdp' or 'ddp_sharded'."
            )
        return "optimizer" in self.config or super().has_optimizer_for(module)

    def optimization_for(self, module: nn.Module, batch_size: int | None, update_size: int) -> Optimization:
        """Build the optimizers and schedulers from the module and the config, and check the config's batch sizes.

        Args:
            module: The model, as the engine has placed it.
            batch_size: The loader's batch size, if it is known.
            update_size: The number of micro-batches in a global batch.
        """
        configs.check_batches(self.config, batch_size, update_size, self._world_size)
        return optimization_for(module, self.config)

    def session(self, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        """The context in which DeepSpeed is imported and connected to the ranks.

        Args:
            comm: The ranks' communicator.
            settings: The Trainer's settings.
        """
        self._world_size = comm.topology.world_size
        return connected(comm, settings.hang_timeout)

    def configure_model(self, module: nn.Module, comm: Communicator, settings: Settings) -> None:
        """Build the module's layers. At stage 3, each layer is partitioned as soon as it exists.

        Args:
            module: The model, whose layers may not exist yet.
            comm: The ranks' communicator.
            settings: The Trainer's settings.
        """
        if self.config["zero_optimization"]["stage"] != 3 or not builds_layers(module):
            super().configure_model(module, comm, settings)
            return
        from abreast.backends.deepspeed.construction import partitioned_construction

        group = groups.own_group(comm.device.type, settings.hang_timeout, for_mesh=True)
        with partitioned_construction(configs.for_deepspeed(self.config, settings.precision, 1, None), group):
            super().configure_model(module, comm, settings)

    def require_exact(self, job: Job, settings: Settings) -> None:
        """Refuse `exact=True`.

        Args:
            job: What `locate` returned.
            settings: The Trainer's settings.
        """
        raise inexact("DeepSpeed", "ZeRO sums the gradients in an order of its own", "Use 'ddp_sharded' or 'fsdp'")

    def build_engine(self, module: nn.Module, comm: Communicator, settings: Settings) -> Engine:
        """Make the engine that runs the module under ZeRO.

        Args:
            module: The model, with all of its layers.
            comm: The ranks' communicator.
            settings: The Trainer's settings.
        """
        from abreast.backends.deepspeed.engine import DeepSpeedEngine

        options = {"sync_batchnorm": bool(self.sync_batchnorm), "strict": self.is_strict(module)}
        return DeepSpeedEngine(module, comm, settings, self.config, **options)


for _stage in 1, 2, 3:
    register(f"deepspeed_stage_{_stage}", DeepSpeedStrategy, stage=_stage)
    register(
        f"deepspeed_stage_{_stage}_offload",
        DeepSpeedStrategy,
        stage=_stage,
        offload_optimizer=True,
        **({"offload_parameters": True} if _stage == 3 else {}),
    )
