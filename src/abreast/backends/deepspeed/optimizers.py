"""The "optimizer" and "scheduler" sections of a config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from abreast.backends.deepspeed.config import AUTO, require_same
from abreast.engine.spec import spec_of
from abreast.errors import ConfigurationError, require_choice
from abreast.utils.optimizers import Optimization, Schedule, read_optimization

# The rules that a config may name.
_RULES = ("SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
# These keys choose among DeepSpeed's implementations of one rule.
_IMPLEMENTATION_KEYS = ("torch_adam", "adam_w_mode")


def optimization_for(module: nn.Module, config: Mapping[str, Any]) -> Optimization:
    spec, section = spec_of(module), config.get("optimizer", {})
    if spec.configure_optimizers is not None:
        optimization = read_optimization(spec.configure_optimizers(), manual=False)
        for optimizer in optimization.optimizers if section else ():
            _require_described(optimizer, section)
    else:
        optimization = Optimization([_build(module, config["optimizer"])])
    if "scheduler" in config:
        _add_scheduler(optimization, config["scheduler"], spec.total_steps)
    return optimization


def _rule(section: Mapping[str, Any]) -> str:
    names = {name.lower(): name for name in _RULES}
    kind = str(section.get("type")).lower()
    require_choice("optimizer type in the DeepSpeed config", names.get(kind, section.get("type")), names.values())
    # DeepSpeed's "Adam" decays as AdamW does, unless it is told not to.
    return "AdamW" if kind == "adam" and section.get("params", {}).get("adam_w_mode", True) else names[kind]


def _options(section: Mapping[str, Any]) -> dict[str, Any]:
    given = section.get("params", {}).items()
    return {key: value for key, value in given if value != AUTO and key not in _IMPLEMENTATION_KEYS}


def _build(module: nn.Module, section: Mapping[str, Any]) -> Optimizer:
    if section.get("params", {}).get("lr") == AUTO:
        raise ConfigurationError(
            'The DeepSpeed config has optimizer.params.lr="auto", and the Module has no configure_optimizers to '
            "take it from. Write a number there, or define that method."
        )
    rule = _rule(section)
    options = {"weight_decay": 0.0} | _options(section) if rule == "AdamW" else _options(section)
    try:
        optimizer: Optimizer = getattr(torch.optim, rule)(
            [p for p in module.parameters() if p.requires_grad], **options
        )
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"The DeepSpeed config's optimizer.params do not fit {rule}: {error}.") from None
    return optimizer


def _require_described(optimizer: Optimizer, section: Mapping[str, Any]) -> None:
    name = type(optimizer).__name__
    rule = "AdamW" if name in ("FusedAdam", "DeepSpeedCPUAdam") else name
    # With no decay, Adam and AdamW are one rule.
    undecayed = rule == "Adam" and not optimizer.defaults.get("weight_decay")
    if section.get("type") != AUTO and _rule(section) not in (rule, "AdamW" if undecayed else rule):
        require_same("optimizer.type", section.get("type"), f"the {name} from configure_optimizers", None)
    for key, value in _options(section).items():
        actual = optimizer.defaults.get(key)
        require_same(f"optimizer.params.{key}", value, f"{name}({key}={actual}) in configure_optimizers", actual)


def _add_scheduler(optimization: Optimization, section: Mapping[str, Any], total_steps: int | None) -> None:
    from deepspeed.runtime import lr_schedules

    kind, options = section.get("type"), _options(section)
    if optimization.schedules:
        if options:
            own = type(optimization.schedules[0].scheduler).__name__
            require_same("scheduler.type", kind, f"the {own} from configure_optimizers", None)
        return
    require_choice("scheduler type in the DeepSpeed config", kind, lr_schedules.VALID_LR_SCHEDULES)
    if section.get("params", {}).get("total_num_steps") == AUTO and total_steps is None:
        raise ConfigurationError(
            'scheduler.params.total_num_steps is "auto", but the data has no length. Set max_steps.'
        )
    for optimizer in optimization.optimizers:
        known = {
            "warmup_min_lr": 0,
            "warmup_max_lr": [group["lr"] for group in optimizer.param_groups],
            "warmup_num_steps": 2,
            "total_num_steps": total_steps,
        }
        filled = {key: value for key, value in known.items() if section.get("params", {}).get(key) == AUTO}
        try:
            scheduler = getattr(lr_schedules, str(kind))(optimizer, **filled, **options)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"The DeepSpeed config's scheduler.params do not fit {kind}: {error}.") from None
        optimization.schedules.append(Schedule(scheduler, interval="step"))
