"""The user's optimizers and schedulers, as `configure_optimizers` returns them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from abreast._compat.optimizers import mark_as_schedulers_wrapper
from abreast.errors import ConfigurationError, require_choice, require_count, suggestion, warn
from abreast.utils.attributes import Attributes
from abreast.utils.patching import Patches


@dataclass(frozen=True)
class Schedule:
    """A learning-rate scheduler and when to step it."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    # False where `interval` is the default, which may not be what its user meant.
    names_interval: bool = True

    @property
    def on_plateau(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau) or (self.monitor is not None and self.takes_count)

    @functools.cached_property
    def takes_count(self) -> bool:
        """Whether `step` must be told how far the run is, as timm's must."""
        first = next(iter(inspect.signature(self.scheduler.step).parameters.values()), None)
        return first is not None and first.name == "epoch" and first.default is first.empty

    def step(self, metric: float | None, *, steps: int, epochs: int) -> None:
        """`steps` and `epochs` count those that are complete."""
        watched = () if metric is None else (metric,)
        if not self.takes_count:
            self.scheduler.step(*watched)
        elif getattr(self.scheduler, "t_in_epochs", True):
            self.scheduler.step(steps if self.interval == "step" else epochs, *watched)
        else:
            self.scheduler.step_update(steps, *watched)


@dataclass
class Optimization:
    optimizers: list[Optimizer] = field(default_factory=list)
    schedules: list[Schedule] = field(default_factory=list)


def is_optimizer(value: object) -> bool:
    """By what it has, since wrappers such as schedule-free's are no subclass of torch's."""
    needs = "param_groups", "step", "state_dict", "load_state_dict"
    return isinstance(value, Optimizer) or (not isinstance(value, type) and all(hasattr(value, n) for n in needs))


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that it wraps, at any depth."""
    values = (field.value for field in Attributes(optimizer).fields().values())
    return list({id(value): value for value in values if is_optimizer(value) and value is not optimizer}.values())


def split_state_dict(optimizer: Optimizer) -> tuple[dict[str, Any], dict[Tensor, int]] | None:
    """The optimizer's `state_dict` and each parameter's key in it, or None unless it has torch's usual layout."""
    packed = optimizer.state_dict()
    if not (isinstance(packed, dict) and isinstance(packed.get("state"), dict)):
        return None
    groups = packed.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return None
    keys = [key for group in groups for key in group.get("params", ())]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(keys) != len(parameters) or not all(type(key) is int for key in keys):
        return None
    if not all(isinstance(packed["state"].get(key, {}), dict) for key in keys):
        return None
    return packed, dict(zip(parameters, keys, strict=True))


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Each parameter once, in the optimizers' order."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def count_parameters(optimizers: Iterable[Optimizer]) -> int:
    """Cheap enough for every step, to notice an added parameter group."""
    return sum([len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups])


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` runs the model itself, as that of LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def wrap_step(optimizer: Optimizer, patches: Patches, around: Callable[..., Any]) -> None:
    patches.wrap(optimizer, "step", around)
    mark_as_schedulers_wrapper(optimizer.step)


def read_optimization(returned: Any, *, manual: bool) -> Optimization:
    optimization = Optimization()
    schedulers: list[tuple[Any, str | None]] = []
    _read(returned, optimization.optimizers, schedulers)
    if not optimization.optimizers:
        raise ConfigurationError("configure_optimizers returned no optimizer. Return at least one.")
    for entry, monitor in schedulers:
        schedule = _read_schedule(entry, monitor, manual=manual)
        driven = getattr(schedule.scheduler, "optimizer", None)
        if driven not in (
            None,
            *optimization.optimizers,
            *chain.from_iterable(map(inner_optimizers, optimization.optimizers)),
        ):
            raise ConfigurationError(
                f"The {type(schedule.scheduler).__name__} from configure_optimizers drives an optimizer that "
                "was not returned with it. Build it on the optimizer that you return."
            )
        optimization.schedules.append(schedule)
    return optimization


def _read(item: Any, optimizers: list[Optimizer], schedulers: list[tuple[Any, str | None]]) -> None:
    if is_optimizer(item):
        optimizers.append(item)
    elif isinstance(item, list | tuple):
        for part in item:
            _read(part, optimizers, schedulers)
    elif isinstance(item, Mapping) and "scheduler" not in item:
        _require_keys(item, ("optimizer", "lr_scheduler", "monitor"))
        _read(item.get("optimizer"), optimizers, schedulers)
        if item.get("lr_scheduler") is not None:
            schedulers.append((item["lr_scheduler"], item.get("monitor")))
    elif isinstance(item, Mapping) or (hasattr(item, "step") and hasattr(item, "optimizer")):
        schedulers.append((item, None))
    else:
        raise ConfigurationError(
            f"configure_optimizers returned {type(item).__name__} where an optimizer belongs. Return an "
            "optimizer, {'optimizer': o, 'lr_scheduler': {'scheduler': s, 'interval': 'step'}}, or a "
            "list of those."
        )


def _read_schedule(entry: Any, monitor: str | None, *, manual: bool) -> Schedule:
    options = dict(entry) if isinstance(entry, Mapping) else {"scheduler": entry}
    _require_keys(options, ("scheduler", "interval", "frequency", "monitor"))
    if not hasattr(options.get("scheduler"), "step"):
        raise ConfigurationError("'lr_scheduler' must be a scheduler, or a dict with one under 'scheduler'.")
    if manual and "interval" not in options:
        # Under manual optimization a bare scheduler is its user's to step.
        if len(options) > 1 or monitor is not None:
            raise ConfigurationError(
                "Under manual optimization the Trainer steps only schedulers that name an 'interval'. "
                "Add one, or return the bare scheduler and step it yourself."
            )
        return Schedule(options["scheduler"], interval="manual")
    schedule = Schedule(**{"monitor": monitor, **options}, names_interval="interval" in options)
    require_choice("scheduler interval", schedule.interval, ("step", "epoch"))
    require_count("A scheduler's frequency", schedule.frequency)
    name = type(schedule.scheduler).__name__
    if schedule.on_plateau and schedule.monitor is None:
        raise ConfigurationError(
            f"{name} needs a metric to watch: return {{'optimizer': o, 'lr_scheduler': {{'scheduler': s, "
            "'monitor': 'val_loss'}}."
        )
    if schedule.monitor is not None and not schedule.on_plateau:
        warn(f"{name} does not watch a metric, so monitor={schedule.monitor!r} has no effect. Remove it.")
    return schedule


def _require_keys(entry: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in entry:
        if key not in known:
            raise ConfigurationError(
                f"Unknown key {key!r} in what configure_optimizers returned. {suggestion(str(key), known)}"
            )
