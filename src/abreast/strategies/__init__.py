"""How a run is laid out on devices."""

from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPStrategy
from abreast.strategies.mesh.layout import is_sharded
from abreast.strategies.mesh.strategy import (
    FSDPStrategy,
    HSDPStrategy,
    MeshStrategy,
    PipelineStrategy,
    TensorParallelStrategy,
)
from abreast.strategies.registry import register
from abreast.strategies.single import SingleDeviceStrategy
from abreast.strategies.zero import DDPShardedStrategy

__all__ = [
    "AutoStrategy",
    "DDPShardedStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "FSDPStrategy",
    "HSDPStrategy",
    "MeshStrategy",
    "PipelineStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "TensorParallelStrategy",
    "is_sharded",
    "register",
]
