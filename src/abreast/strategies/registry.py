"""The names that `strategy=` accepts."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any, NamedTuple

from abreast.errors import ConfigurationError, require_choice
from abreast.launch.detect import horovodrun_job
from abreast.strategies.auto import AutoStrategy
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DataParallelStrategy, DDPShardedStrategy, DDPSpawnStrategy, DDPStrategy
from abreast.strategies.model_parallel import (
    ContextParallelStrategy,
    ExpertParallelStrategy,
    FSDPStrategy,
    HSDPStrategy,
    PipelineStrategy,
    TensorParallelStrategy,
)
from abreast.strategies.single import SingleDeviceStrategy

ENTRY_POINTS = "abreast.strategies"


class Entry(NamedTuple):
    cls: type[Strategy]
    preset: Mapping[str, Any]


_registered: dict[str, Entry] = {}
# The package in `abreast.backends` that registers each of these names when it is imported.
_BACKENDS = {
    **{f"deepspeed_stage_{stage}{offload}": "deepspeed" for stage in (1, 2, 3) for offload in ("", "_offload")},
    "horovod": "horovod",
    "xla": "xla",
    "xla_fsdp": "xla",
}
# What these names mean on XLA's devices, which one process drives.
_ON_XLA = {"auto": "xla", "ddp": "xla", "ddp_spawn": "xla", "dp": "xla", "fsdp": "xla_fsdp"}


def register(name: str, cls: type[Strategy], **preset: Any) -> None:
    """Give a strategy a name, so that `strategy=name` means `cls(**preset)`.

    Args:
        name: The name for `Trainer(strategy=...)` and the command line.
        cls: A subclass of `Strategy`.
        **preset: The arguments to construct it with.

    Raises:
        ConfigurationError: If the name already means something else, or `cls` does not take those arguments.
    """
    if not (isinstance(cls, type) and issubclass(cls, Strategy)):
        raise ConfigurationError(f"register needs a subclass of Strategy, not {cls!r}.")
    if name in _BACKENDS:
        import_backend(_BACKENDS[name])
    if _registered.get(name, (cls, preset)) != (cls, preset):
        raise ConfigurationError(f"The strategy name {name!r} is taken. Choose another.")
    try:
        inspect.signature(cls).bind(**preset)
    except TypeError as error:
        raise ConfigurationError(f"The preset for {name!r} does not fit {cls.__name__}: {error}.") from None
    _registered[name] = Entry(cls, preset)


def import_backend(package: str) -> ModuleType:
    return import_module(f"abreast.backends.{package}.strategy")


def names() -> list[str]:
    """Those of installed plug-ins too, which are not imported for this."""
    return list(dict.fromkeys([*_registered, *_BACKENDS, *(point.name for point in entry_points(group=ENTRY_POINTS))]))


def look_up(name: str) -> Entry:
    if name in _BACKENDS:
        import_backend(_BACKENDS[name])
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
            return look_up("xla").cls(devices=1)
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
register("context", ContextParallelStrategy)
register("expert", ExpertParallelStrategy)
