"""The names that `strategy=` accepts."""

import inspect
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from abreast.core.errors import ConfigurationError, require_choice
from abreast.launch.detect import horovodrun_job
from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPSpawnStrategy, DDPStrategy
from abreast.strategies.deepspeed.strategy import DeepSpeedStrategy
from abreast.strategies.horovod import HorovodStrategy
from abreast.strategies.mesh.strategy import FSDPStrategy, HSDPStrategy, PipelineStrategy, TensorParallelStrategy
from abreast.strategies.single import SingleDeviceStrategy
from abreast.strategies.xla.strategy import XLAStrategy
from abreast.strategies.zero import DDPShardedStrategy

ENTRY_POINTS = "abreast.strategies"


class Entry(NamedTuple):
    cls: type[Strategy]
    preset: Mapping[str, Any]


_registered: dict[str, Entry] = {}
# What these names mean on XLA's devices, which one process drives.
_ON_XLA = {"auto": "xla", "ddp": "xla", "ddp_spawn": "xla", "dp": "xla", "fsdp": "xla_fsdp"}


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
    _registered[name] = Entry(cls, preset)


def names() -> list[str]:
    """Those of installed plug-ins too, which are not imported for this."""
    return list(dict.fromkeys([*_registered, *(point.name for point in entry_points(group=ENTRY_POINTS))]))


def look_up(name: str) -> Entry:
    if name not in _registered:
        require_choice("strategy", name, names())
        _load(name, list(entry_points(group=ENTRY_POINTS, name=name)))
    return _registered[name]


def resolve(name: object, accelerator: str = "auto") -> Strategy:
    if isinstance(name, Strategy):
        strategy = name
    elif isinstance(name, str):
        strategy = _named(name, accelerator)
    else:
        raise ConfigurationError(
            f"strategy must be a name such as 'ddp' or an object such as DDPStrategy(), not {name!r}."
        )
    if (problem := strategy.missing()) is not None:
        raise ConfigurationError(f"The strategy {strategy.name!r} cannot run here: {problem}")
    return strategy


def _named(name: str, accelerator: str) -> Strategy:
    if accelerator in ("tpu", "xla"):
        if name == "single":
            return XLAStrategy(devices=1)
        name = _ON_XLA.get(name, name)
    elif name == "auto" and horovodrun_job() is not None:
        name = "horovod"
    cls, preset = look_up(name)
    strategy = cls(**preset)
    strategy.name = name
    return strategy


def _load(name: str, points: list[EntryPoint]) -> None:
    """An entry point names a Strategy class, or a module that registers the name when it is imported."""
    if len({point.value for point in points}) > 1:
        raise ConfigurationError(
            f"Several packages add the strategy {name!r}: {', '.join(point.value for point in points)}. Uninstall one."
        )
    try:
        loaded = points[0].load()
    except Exception as error:
        raise ConfigurationError(
            f"The plug-in for the strategy {name!r} ({points[0].value}) failed to load: {error!r}. Repair or remove it."
        ) from error
    if name not in _registered:
        register(name, loaded)


register("auto", AutoStrategy)
register("single", SingleDeviceStrategy)
register("ddp", DDPStrategy)
register("ddp_spawn", DDPSpawnStrategy)
register("ddp_find_unused_parameters_true", DDPStrategy, find_unused_parameters=True)
register("ddp_find_unused_parameters_false", DDPStrategy, find_unused_parameters=False)
register("dp", DataParallelStrategy)
register("ddp_sharded", DDPShardedStrategy)
register("fsdp", FSDPStrategy)
register("hsdp", HSDPStrategy)
register("tensor_parallel", TensorParallelStrategy)
register("pipeline", PipelineStrategy)
for _stage in 1, 2, 3:
    register(f"deepspeed_stage_{_stage}", DeepSpeedStrategy, stage=_stage)
    register(
        f"deepspeed_stage_{_stage}_offload",
        DeepSpeedStrategy,
        stage=_stage,
        offload_optimizer=True,
        **({"offload_parameters": True} if _stage == 3 else {}),
    )
register("horovod", HorovodStrategy)
register("xla", XLAStrategy)
register("xla_fsdp", XLAStrategy, shard=True)
