"""The names that `strategy=` accepts."""

import inspect
from typing import Any

from abreast.core.errors import ConfigurationError, require_choice
from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPStrategy
from abreast.strategies.mesh.strategy import FSDPStrategy, HSDPStrategy, PipelineStrategy, TensorParallelStrategy
from abreast.strategies.single import SingleDeviceStrategy
from abreast.strategies.zero import DDPShardedStrategy

_registered: dict[str, tuple[type[Strategy], dict[str, Any]]] = {}
# Names that are kept for engines which this version does not have.
_RESERVED = (
    "ddp_spawn",
    "deepspeed_stage_1",
    "deepspeed_stage_2",
    "deepspeed_stage_3",
    "horovod",
    "xla",
)


def register(name: str, cls: type[Strategy], **preset: Any) -> None:
    """Make `strategy=name` mean `cls(**preset)`."""
    if not (isinstance(cls, type) and issubclass(cls, Strategy)):
        raise ConfigurationError(f"register needs a subclass of Strategy, not {cls!r}.")
    if _registered.get(name, (cls, preset)) != (cls, preset):
        raise ConfigurationError(f"The strategy name {name!r} is taken. Choose another.")
    try:
        inspect.signature(cls).bind(**preset)
    except TypeError as error:
        raise ConfigurationError(f"The preset for {name!r} does not fit {cls.__name__}: {error}.") from None
    _registered[name] = cls, preset


def resolve(name: object) -> Strategy:
    if isinstance(name, Strategy):
        return name
    if not isinstance(name, str):
        raise ConfigurationError(
            f"strategy must be a name such as 'ddp' or an object such as DDPStrategy(), not {name!r}."
        )
    if name in _RESERVED and name not in _registered:
        raise ConfigurationError(f"This version has no strategy {name!r}. Choose from: {', '.join(_registered)}.")
    require_choice("strategy", name, _registered)
    cls, preset = _registered[name]
    strategy = cls(**preset)
    strategy.name = name
    return strategy


register("auto", AutoStrategy)
register("single", SingleDeviceStrategy)
register("ddp", DDPStrategy)
register("ddp_find_unused_parameters_true", DDPStrategy, find_unused_parameters=True)
register("ddp_find_unused_parameters_false", DDPStrategy, find_unused_parameters=False)
register("dp", DataParallelStrategy)
register("ddp_sharded", DDPShardedStrategy)
register("fsdp", FSDPStrategy)
register("hsdp", HSDPStrategy)
register("tensor_parallel", TensorParallelStrategy)
register("pipeline", PipelineStrategy)
