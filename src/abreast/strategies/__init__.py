"""How a run is laid out on devices."""

from abreast.core.communicator import Communicator
from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPSpawnStrategy, DDPStrategy
from abreast.strategies.deepspeed.strategy import DeepSpeedStrategy
from abreast.strategies.horovod import HorovodStrategy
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
from abreast.strategies.xla.strategy import XLAStrategy
from abreast.strategies.zero import DDPShardedStrategy

__all__ = [
    "AutoStrategy",
    "Communicator",
    "DDPShardedStrategy",
    "DDPSpawnStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "HSDPStrategy",
    "HorovodStrategy",
    "MeshStrategy",
    "PipelineStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "TensorParallelStrategy",
    "XLAStrategy",
    "is_sharded",
    "register",
]
