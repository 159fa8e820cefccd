"""The line that says what a fit is about to do."""

from abreast.config import Settings, Topology
from abreast.strategies import Strategy


def describe_plan(
    strategy: Strategy,
    topology: Topology,
    settings: Settings,
    batch_size: int | None,
    update_size: int,
    steps_per_epoch: int | None,
) -> str:
    cpu = settings.accelerator == "cpu"
    devices = _counted(
        topology.world_size * strategy.devices_per_rank,
        "CPU process" if cpu else f"{settings.accelerator.upper()} device",
    )
    parts = [
        f"{strategy.name} on {devices}" + (f" ({strategy.reason})" if strategy.reason else ""),
        settings.precision + (", exact" if settings.exact else ""),
        _describe_batch(topology, batch_size, update_size),
        _describe_length(settings, steps_per_epoch),
        f"seed {settings.seed}",
    ]
    return "abreast: " + " | ".join(parts)


def _describe_batch(topology: Topology, batch_size: int | None, update_size: int) -> str:
    ranks = _counted(topology.data_size, "rank")
    each, rest = divmod(update_size, topology.data_size)
    sliced = f", each batch cut in {topology.slice_count}" if topology.slice_count > 1 else ""
    if batch_size is None:
        return f"{_counted(update_size, 'micro-batch')} a step over {ranks}{sliced}"
    shares = f"{_counted(update_size, 'micro-batch')} over {ranks}" if rest else f"{ranks} × {each}"
    return f"global batch {batch_size * update_size} = {batch_size} × {shares}{sliced}"


def _describe_length(settings: Settings, steps_per_epoch: int | None) -> str:
    total = settings.total_steps(steps_per_epoch)
    if steps_per_epoch is not None:
        return f"{'no step limit' if total is None else _counted(total, 'step')} ({steps_per_epoch} an epoch)"
    limits = [_counted(n, unit) for n, unit in ((total, "step"), (settings.max_epochs, "epoch")) if n is not None]
    return " or ".join(limits) or "no step limit"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")
