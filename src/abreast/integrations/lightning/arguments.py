"""The arguments of Lightning's Trainer that say where a run takes place, in Abreast's terms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abreast._compat.lightning import StrategyInternals
from abreast.errors import ConfigurationError
from abreast.integrations.lightning.names import devices_named, precision_named, strategy_named
from abreast.strategies import DDPSpawnStrategy, DDPStrategy, FSDPStrategy, Strategy

_OTHER_STRATEGY = "Name one of Abreast's in its place, as with --trainer.strategy fsdp."
# Of DistributedDataParallel's options, these change how it works, and not what it computes.
_DDP_TUNING = ("gradient_as_bucket_view", "static_graph", "broadcast_buffers")


def placement_of(pl: Any, given: Mapping[str, Any], overridden: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has the script's arguments. Those that are `overridden` are not looked at, and so never refused."""
    readers: dict[str, Callable[[Any], Any]] = {
        "accelerator": lambda value: _accelerator(pl, value),
        "devices": _devices,
        "strategy": lambda value: _strategy(pl, value),
        "precision": precision_named,
        # Lightning's defaults for these two cannot be told from a choice.
        "num_nodes": lambda value: None if value == 1 else value,
        "sync_batchnorm": lambda value: value or None,
    }
    found = {name: read(given[name]) for name, read in readers.items() if name in given and name not in overridden}
    for plugin in _listed(given.get("plugins")):
        if isinstance(plugin, pl.plugins.Precision):
            found["precision"] = plugin.precision
    return found


def plugins_kept(pl: Any, given: Any, overridden: Mapping[str, Any]) -> list[Any]:
    """Those that Lightning goes on using."""
    plugins, kept = pl.plugins, []
    precisions = plugins.Precision, plugins.MixedPrecision, plugins.HalfPrecision, plugins.DoublePrecision
    for plugin in _listed(given):
        if isinstance(plugin, plugins.Precision) and "precision" in overridden:
            continue
        if isinstance(plugin, plugins.ClusterEnvironment) and type(plugin).__module__.startswith("lightning"):
            # Abreast finds each of those clusters by itself.
            continue
        if not isinstance(plugin, plugins.CheckpointIO) and type(plugin) not in precisions:
            raise ConfigurationError(
                f"The plug-in {type(plugin).__name__} cannot run on Abreast's loop, which has its own precision, "
                "BatchNorm synchronisation and cluster detection. Remove it, and set precision or sync_batchnorm."
            )
        kept.append(plugin)
    return kept


def _listed(plugins: Any) -> list[Any]:
    return [] if plugins is None else list(plugins) if isinstance(plugins, Sequence) else [plugins]


def _devices(given: Any) -> Any:
    # Hydra's lists are not `list`s.
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else devices_named(given or "auto")


def _accelerator(pl: Any, given: Any) -> str:
    if isinstance(given, str | None):
        return given or "auto"
    kinds = pl.accelerators
    known = {kinds.CPUAccelerator: "cpu", kinds.CUDAAccelerator: "cuda", kinds.MPSAccelerator: "mps"}
    if type(given) not in known:
        raise ConfigurationError(
            f"Abreast cannot run on a {type(given).__name__}. Name an accelerator, as with --trainer.accelerator cpu."
        )
    return known[type(given)]


def _strategy(pl: Any, given: Any) -> str | Strategy:
    kinds = pl.strategies
    if isinstance(given, str | None):
        return strategy_named((given or "auto").lower())
    if isinstance(given, Strategy):
        return given
    if type(given) is kinds.SingleDeviceStrategy:
        return "single"
    if type(given) is kinds.DDPStrategy:
        return _ddp(StrategyInternals(given))
    if type(given) is kinds.FSDPStrategy and given.mixed_precision is None:
        # Which layers are wrapped changes the memory that a run takes, and not its result.
        return FSDPStrategy(cpu_offload=given.cpu_offload.offload_params)
    raise ConfigurationError(f"The script's {type(given).__name__} cannot run on Abreast's loop. {_OTHER_STRATEGY}")


def _ddp(given: StrategyInternals) -> Strategy:
    options = {name: value for name, value in given.options.items() if name not in _DDP_TUNING}
    for name in options.keys() - {"find_unused_parameters", "bucket_cap_mb"}:
        raise ConfigurationError(f"DDPStrategy({name}=...) cannot be honoured. {_OTHER_STRATEGY}")
    hook = given.comm_hook if given.comm_wrapper is None else given.comm_wrapper(given.comm_hook)
    kind = DDPStrategy if given.start_method == "popen" else DDPSpawnStrategy
    return kind(ddp_comm_hook=hook, ddp_comm_state=given.comm_state, **options)
