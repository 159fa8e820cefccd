"""How a run is laid out on devices."""

from typing import Any

from abreast.config import Job, Settings, Topology
from abreast.distributed.communicator import Communicator
from abreast.engine.base import Engine
from abreast.parallel.layout import is_sharded
from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPShardedStrategy, DDPSpawnStrategy, DDPStrategy
from abreast.strategies.mesh_strategy import MeshStrategy
from abreast.strategies.model_parallel import (
    ContextParallelStrategy,
    ExpertParallelStrategy,
    FSDPStrategy,
    HSDPStrategy,
    PipelineStrategy,
    TensorParallelStrategy,
)
from abreast.strategies.registry import import_backend, register
from abreast.strategies.single import SingleDeviceStrategy

__all__ = [
    "AutoStrategy",
    "Communicator",
    "ContextParallelStrategy",
    "DDPShardedStrategy",
    "DDPSpawnStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "DeepSpeedStrategy",
    "Engine",
    "ExpertParallelStrategy",
    "FSDPStrategy",
    "HSDPStrategy",
    "HorovodStrategy",
    "Job",
    "MeshStrategy",
    "PipelineStrategy",
    "Settings",
    "SingleDeviceStrategy",
    "Strategy",
    "TensorParallelStrategy",
    "Topology",
    "XLAStrategy",
    "is_sharded",
    "register",
]

_IN_BACKENDS = {"DeepSpeedStrategy": "deepspeed", "HorovodStrategy": "horovod", "XLAStrategy": "xla"}


def __getattr__(name: str) -> Any:
    if name not in _IN_BACKENDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_backend(_IN_BACKENDS[name]), name)
