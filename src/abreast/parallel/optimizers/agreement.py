"""Checking that all ranks have built the same optimizers, since each rank runs the script itself."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.parallel.optimizers.references import reachable
from abreast.utils.attributes import Attributes
from abreast.utils.optimizers import Optimization, inner_optimizers, is_optimizer, parameters_of


def require_same_optimization(optimization: Optimization, names: Mapping[Tensor, str], comm: Communicator) -> None:
    """A collective. Parameters that come in another order on some rank, as from a set, are put in the model's."""
    if comm.topology.world_size == 1:
        return
    if _first_difference(dict(describe(optimization, names)), comm) is None:
        return
    places = {parameter: place for place, parameter in enumerate(names)}
    for optimizer in optimization.optimizers:
        _sort_parameters(optimizer, places)
    if (difference := _first_difference(dict(describe(optimization, names)), comm)) is not None:
        raise ConfigurationError(
            f"The ranks have built different optimizers: {difference}. Each rank runs the whole script, so seed "
            "whatever chooses these settings, or share rank 0's with trainer.broadcast(value)."
        )


def _first_difference(own: dict[str, Any], comm: Communicator) -> str | None:
    first = comm.broadcast_object(own)
    unlike = next((key for key in first | own if first.get(key) != own.get(key)), None)
    if not comm.reduce_values([unlike is not None])[0]:
        return None
    here = unlike and f"{unlike} is {first.get(unlike)} on rank 0 and {own.get(unlike)} on rank {comm.topology.rank}"
    return next(filter(None, comm.all_gather_object(here)))


def describe(optimization: Optimization, names: Mapping[Tensor, str]) -> Iterator[tuple[str, Any]]:
    """Each setting's name and value."""
    for number, optimizer in enumerate(optimization.optimizers):
        yield f"optimizer {number}", (name := type(optimizer).__name__)
        for place, group in enumerate(optimizer.param_groups):
            where = f"group {place} of optimizer {number} ({name})"
            for key, value in group.items():
                if key not in ("params", "param_names"):
                    yield from _settings(f"{key} in {where}", value)
            for index, parameter in enumerate(group["params"]):
                yield f"parameter {index} in {where}", names.get(parameter, "one outside the Module")
        ids = {id(parameter) for parameter in parameters_of(optimizer)}
        for each in optimizer, *inner_optimizers(optimizer):
            for key, value in vars(each).items():
                if isinstance(value, int | float) and "rank" not in key and value not in ids:
                    yield f"{type(each).__name__}.{key} of optimizer {number}", repr(value)
    for number, schedule in enumerate(optimization.schedules):
        name = f"scheduler {number} ({type(schedule.scheduler).__name__})"
        yield name, (schedule.interval, schedule.frequency, schedule.monitor)
        for path, field in Attributes(schedule.scheduler, skips=is_optimizer).fields().items():
            yield from _settings(f"{path} of {name}", field.value)


def _settings(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, str]]:
    """The numbers in a setting, or for a function its arguments and closure.

    Strings are skipped: one may name a device.
    """
    inner: Mapping[Any, Any] = {}
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if isinstance(value, int | float | None):
        yield name, repr(value)
    elif isinstance(value, list | tuple | dict):
        inner = value if isinstance(value, dict) else dict(enumerate(value))
    elif isinstance(value, functools.partial):
        inner = dict(enumerate(value.args)) | value.keywords
    elif inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        inner = {**variables.globals, **variables.nonlocals, **dict(enumerate(value.__defaults__ or ()))}
    for key, item in inner.items() if depth else ():
        yield from _settings(f"{name}, {key}", item, depth - 1)


def _sort_parameters(optimizer: Optimizer, places: Mapping[Tensor, int]) -> None:
    """Put each group in the model's order, unless the optimizer has another list that may follow the group's order."""
    own = {id(group.get(key)) for group in optimizer.param_groups for key in ("params", "param_names")}
    others = [n for n in reachable(optimizer) if isinstance(n, list) and n is not optimizer.param_groups]
    lengths = {len(each) for each in others if id(each) not in own}
    for group in optimizer.param_groups:
        parameters = group["params"]
        if len(parameters) not in lengths:
            order = sorted(range(len(parameters)), key=lambda index: places.get(parameters[index], len(places)))
            for items in filter(None, [parameters, group.get("param_names")]):
                items[:] = [items[index] for index in order]
