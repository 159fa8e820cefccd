"""The `deepspeed_stage_*` strategies."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from abreast.comm import groups
from abreast.core.communicator import Communicator
from abreast.core.engine import Engine
from abreast.core.errors import ConfigurationError
from abreast.core.module import Module, builds_layers
from abreast.core.optimizers import Optimization
from abreast.core.settings import Settings
from abreast.strategies.base import Strategy
from abreast.strategies.deepspeed import config as configs
from abreast.strategies.deepspeed.optimizers import optimization_for
from abreast.strategies.deepspeed.partitions import shapes_shown
from abreast.strategies.deepspeed.runtime import connected
from abreast.strategies.requirements import missing_package


class DeepSpeedStrategy(Strategy):
    """ZeRO: optimizer state divided among the ranks at stage 1, gradients too at 2, and weights too at 3."""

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
        """
        Args:
            stage: 1, 2 or 3. By default the config's, or else 2.
            offload_optimizer: Keep the optimizer's state in the host's memory, and step there.
            offload_parameters: At stage 3, keep the partitioned weights there too.
            config: A DeepSpeed JSON file, or its content. "auto" values are filled in.
        """
        super().__init__(**kwargs)
        offloads = {"offload_optimizer": offload_optimizer, "offload_param": offload_parameters}
        self.config = configs.with_zero(configs.read_config(config), stage, offloads)
        self.name = f"deepspeed_stage_{self.config['zero_optimization']['stage']}" + (
            "_offload" if configs.offloads_to_host(self.config, "offload_optimizer") else ""
        )

    @classmethod
    def missing(cls) -> str | None:
        # The engine reaches into ZeRO's optimizers, which change from one minor version to the next.
        return missing_package("deepspeed", "0.20.3", "pip install 'deepspeed~=0.20.3'", below="0.21")

    def amend(self, settings: Settings) -> Settings:
        if settings.accelerator == "mps":
            raise ConfigurationError("DeepSpeed does not run on Apple GPUs here. Use accelerator='cpu'.")
        return configs.amended(self.config, settings)

    def has_optimizer_for(self, module: Module) -> bool:
        if not module.automatic_optimization:
            raise ConfigurationError(
                "DeepSpeed has one backward pass and one step for all parameters, so it cannot do manual "
                "optimization. Use strategy='fsdp' or 'ddp_sharded'."
            )
        return "optimizer" in self.config or super().has_optimizer_for(module)

    def optimization_for(self, module: Module, batch_size: int | None, update_size: int) -> Optimization:
        assert module.trainer is not None
        configs.check_batches(self.config, batch_size, update_size, module.trainer.world_size)
        with shapes_shown(module):
            return optimization_for(module, self.config, module.trainer.estimated_stepping_batches)

    def session(self, comm: Communicator, settings: Settings) -> AbstractContextManager[Any]:
        return connected(comm, settings.hang_timeout)

    def configure_model(self, module: Module, comm: Communicator, settings: Settings) -> None:
        if self.config["zero_optimization"]["stage"] != 3 or not builds_layers(module):
            super().configure_model(module, comm, settings)
            return
        from abreast.strategies.deepspeed.construction import partitioned_construction

        group = groups.own_group(comm.device.type, settings.hang_timeout, for_mesh=True)
        with partitioned_construction(configs.for_deepspeed(self.config, settings.precision, 1, None), group):
            super().configure_model(module, comm, settings)

    def build_engine(self, module: Module, comm: Communicator, settings: Settings) -> Engine:
        from abreast.strategies.deepspeed.engine import DeepSpeedEngine

        options = {"sync_batchnorm": bool(self.sync_batchnorm), "strict": self.is_strict(module)}
        return DeepSpeedEngine(module, comm, settings, self.config, **options)
