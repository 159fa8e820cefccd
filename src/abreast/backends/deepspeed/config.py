"""A user's DeepSpeed JSON, reconciled with the Trainer."""

import contextlib
import copy
import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from abreast.config import Settings
from abreast.errors import ConfigurationError, inform, suggestion
from abreast.utils.text import read_text

AUTO = "auto"
# Abreast reads these, and tells DeepSpeed what follows from them.
_OURS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("optimizer", "scheduler", "fp16", "bf16", "zero_optimization"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
)
_PASSED_ON = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("communication_data_type", "prescale_gradients", "gradient_predivide_factor", "data_types"),
    *("activation_checkpointing", "tensorboard", "wandb", "comet", "csv_monitor"),
)
# Each of these takes the optimizer step, or its state, out of the hands of the Module's optimizer.
_OTHER_STEPS = ("zenflow", "reflow", "super_offload", "ratio", "mics_shard_size")


def read_config(given: str | os.PathLike[str] | Mapping[str, Any] | None) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        config = copy.deepcopy(dict(given or {}))
    else:
        try:
            config = json.loads(read_text(given, "the DeepSpeed config"), object_pairs_hook=_distinct)
        except json.JSONDecodeError:
            config = _read_loosely(given)
    if not isinstance(config, dict) or (given and not config):
        raise ConfigurationError(f"{given} must hold a JSON object with keys such as 'zero_optimization'.")
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    config |= {key: _as_meant(config[key]) for key in _OURS if key in config}
    for key, value in config.items():
        switched_off = value is False or (isinstance(value, dict) and value.get("enabled") is False)
        if key not in _OURS + _PASSED_ON and not switched_off:
            raise ConfigurationError(
                f"Abreast cannot honour {key!r} in a DeepSpeed config. {suggestion(key, _OURS + _PASSED_ON)}"
            )
    for key in "optimizer", "scheduler", "fp16", "bf16", "zero_optimization":
        if not isinstance(config.get(key, {}), dict):
            raise ConfigurationError(f"{key!r} in the DeepSpeed config must be an object, not {config[key]!r}.")
    return config


def _as_meant(value: Any) -> Any:
    """Numbers and flags that were typed in quotes, "Auto", and 2.0 for 2."""
    if isinstance(value, dict):
        return {key: _as_meant(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_meant(item) for item in value]
    if isinstance(value, str):
        word = value.strip().lower()
        if word == AUTO:
            return AUTO
        with contextlib.suppress(ValueError):
            value = json.loads(word)
    return int(value) if isinstance(value, float) and value.is_integer() and value >= 1 else value


def _read_loosely(path: str | os.PathLike[str]) -> Any:
    """As DeepSpeed itself reads a file, with comments and trailing commas."""
    import hjson

    try:
        return json.loads(json.dumps(hjson.loads(read_text(path, "the DeepSpeed config"), object_pairs_hook=_distinct)))
    except hjson.HjsonDecodeError as error:
        raise ConfigurationError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigurationError(f"The DeepSpeed config sets {key!r} twice. Keep one.")
    return dict(pairs)


def stated(section: Mapping[str, Any], key: str) -> Any:
    """The value, or None where it is left out or "auto"."""
    return None if section.get(key) == AUTO else section.get(key)


def require_same(key: str, value: Any, what: str, actual: Any) -> None:
    if value not in (None, AUTO) and not _same(value, actual):
        raise ConfigurationError(
            f"The DeepSpeed config has {key}={json.dumps(value)}, which contradicts {what}. "
            'Change one, or write "auto" there.'
        )


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    both_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return math.isclose(one, other, rel_tol=1e-9) if both_numbers else bool(one == other)


def with_zero(config: dict[str, Any], stage: int | None, offloads: Mapping[str, bool | None]) -> dict[str, Any]:
    """Join the strategy's own arguments in."""
    zero = config.setdefault("zero_optimization", {})
    if stage is not None:
        require_same("zero_optimization.stage", zero.get("stage"), f"the strategy's stage={stage}", stage)
    zero["stage"] = next(value for value in (stage, stated(zero, "stage"), 2) if value is not None)
    if zero["stage"] not in (0, 1, 2, 3):
        raise ConfigurationError(f"DeepSpeed's stage must be 1, 2 or 3, not {zero['stage']!r}.")
    if zero.pop("cpu_offload", False):
        zero.setdefault("offload_optimizer", {"device": "cpu"})
    for key, wanted in offloads.items():
        section = zero.get(key) or {}
        if wanted is not None:
            device = "cpu" if wanted else "none"
            require_same(f"{key}.device", section.get("device"), f"the strategy, which asks for {device!r}", device)
            zero[key] = section = {**section, "device": device}
        if section.get("device") == "nvme":
            raise ConfigurationError(f"Abreast offloads to the CPU only, and {key}.device is 'nvme'. Use 'cpu'.")
    if zero["stage"] != 3 and offloads_to_host(config, "offload_param"):
        raise ConfigurationError(f"Parameters can be offloaded only at stage 3, and this is stage {zero['stage']}.")
    for key, value in {**zero, **(zero.get("offload_optimizer") or {})}.items():
        if key in _OTHER_STEPS and value not in (None, False, -1, AUTO) and (key, value) != ("ratio", 1):
            raise ConfigurationError(f"{key!r} would replace the Module's optimizer step. Take it out of the config.")
    return config


def offloads_to_host(config: Mapping[str, Any], key: str) -> bool:
    return (config["zero_optimization"].get(key) or {}).get("device") == "cpu"


def half_type(config: Mapping[str, Any], precision: str) -> str | None:
    """ "bf16" or "fp16" if DeepSpeed is to keep weights in that type, beside float32 copies for the optimizer."""
    if precision == "64-true":
        raise ConfigurationError("DeepSpeed has no float64. Use precision='32-true', or strategy='fsdp'.")
    what = f"Trainer(precision={precision!r})"
    bf16, fp16 = (stated(config.get(key, {}), "enabled") for key in ("bf16", "fp16"))
    require_same("bf16.enabled", bf16, what, precision.startswith("bf16"))
    require_same("fp16.enabled", fp16, what, precision == "16-mixed")
    return "bf16" if bf16 or precision == "bf16-true" else "fp16" if fp16 else None


def amended(config: Mapping[str, Any], settings: Settings) -> Settings:
    """The config's clipping and batch size hold where the Trainer names none."""
    half_type(config, settings.precision)
    changes: dict[str, Any] = {}
    clipping = stated(config, "gradient_clipping")
    if settings.gradient_clip_val is not None:
        limit = settings.gradient_clip_val
        require_same("gradient_clipping", clipping, f"Trainer(gradient_clip_val={limit})", limit)
    elif clipping:
        changes["gradient_clip_val"] = clipping
    if (settings.global_batch_size, settings.micro_batches_per_step, settings.accumulate_grad_batches) == (None,) * 3:
        if (accumulation := stated(config, "gradient_accumulation_steps")) is not None:
            changes["accumulate_grad_batches"] = accumulation
        else:
            changes["global_batch_size"] = stated(config, "train_batch_size")
    return dataclasses.replace(settings, **changes)


def check_batches(config: Mapping[str, Any], batch_size: int | None, update_size: int, ranks: int) -> None:
    run = f"this run's {update_size} micro-batch(es) in a step on {ranks} rank(s)"
    require_same("gradient_accumulation_steps", config.get("gradient_accumulation_steps"), run, update_size / ranks)
    if batch_size is not None:
        micro, total = "train_micro_batch_size_per_gpu", "train_batch_size"
        require_same(micro, config.get(micro), f"the loader's batch_size={batch_size}", batch_size)
        size = batch_size * update_size
        require_same(total, config.get(total), f"the Trainer's global_batch_size={size}", size)


def for_deepspeed(config: Mapping[str, Any], precision: str, rounds: int, hidden_size: int | None) -> dict[str, Any]:
    """What `deepspeed.initialize` gets. Weighting, clipping and loss scaling have happened before its step."""
    half = half_type(config, precision)
    zero = dict(config["zero_optimization"])
    if zero["stage"] == 0:
        inform("DeepSpeed's stage 0 runs as stage 1, which gives the same result in less memory.")
        zero["stage"] = 1
    if hidden_size is not None:
        # The sizes that transformers' Trainer gives to "auto", for which such files were written.
        sizes = {
            "reduce_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
            "stage3_param_persistence_threshold": 10 * hidden_size,
        }
        zero |= {key: size for key, size in sizes.items() if zero.get(key) == AUTO}
    result: dict[str, Any] = _without_auto(
        {key: config[key] for key in _PASSED_ON if key in config}
        | {
            "zero_optimization": {"memory_efficient_linear": False} | zero,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": rounds if zero["stage"] > 1 else 1,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {**config.get("bf16", {}), "enabled": half == "bf16"},
            "fp16": {"enabled": half == "fp16", "loss_scale": 1.0},
        }
    )
    _require_known(result["zero_optimization"])
    if (half, zero["stage"], result.get("data_types", {}).get("grad_accum_dtype")) == ("bf16", 1, "fp32"):
        raise ConfigurationError("With bf16 and grad_accum_dtype='fp32', stage 1 is not ZeRO's optimizer. Use stage 2.")
    return result


def _require_known(zero: Mapping[str, Any]) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        DeepSpeedZeroConfig(**zero)
    except (ValueError, AssertionError) as error:
        detail = " ".join(line.split(" [type=")[0].strip() for line in str(error).splitlines()[1:3]) or error
        raise ConfigurationError(f"DeepSpeed refuses the config's zero_optimization: {detail}.") from None


def _without_auto(value: Any) -> Any:
    """What is still "auto" takes DeepSpeed's own default."""
    if isinstance(value, dict):
        return {key: _without_auto(item) for key, item in value.items() if item != AUTO}
    return value
