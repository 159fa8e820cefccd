"""The arguments of Lightning's Trainer whose spelling or meaning differs from the core's."""

from collections.abc import Mapping
from typing import Any

from abreast.callbacks import Callback, Profiler
from abreast.errors import ConfigurationError, suggestion
from abreast.integrations.lightning.names import devices_named, strategy_named
from abreast.lightning.aliases import refuse_options
from abreast.strategies import Strategy

# Unsupported arguments, each with its default value, which is accepted, and with advice.
REFUSED: dict[str, tuple[Any, str]] = {
    "overfit_batches": (0, "Use limit_train_batches with a loader that does not shuffle, and validate on that loader."),
    "reload_dataloaders_every_n_epochs": (0, "Give the dataset or the sampler a set_epoch(epoch) method."),
    "model_registry": (None, "Export the weights with `abreast export`, and upload those."),
    "enable_autolog_hparams": (True, "Use save_hyperparameters(logger=False)."),
    "resume_from_checkpoint": (None, "Pass ckpt_path to fit."),
    "auto_lr_find": (False, "Use Tuner(trainer).lr_find."),
    "auto_scale_batch_size": (False, "Use abreast.find_batch_size."),
    "track_grad_norm": (-1, "Use abreast.callbacks.GradientNormMonitor."),
    "weights_save_path": (None, "Use default_root_dir."),
    "progress_bar_refresh_rate": (None, "Use enable_progress_bar."),
    "checkpoint_callback": (True, "Use enable_checkpointing."),
    "amp_backend": ("native", "Use precision."),
}


def refuse_the_rest(options: Mapping[str, Any], known: list[str]) -> None:
    for name, value in options.items():
        if name not in REFUSED:
            raise ConfigurationError(f"The Trainer has no argument {name!r}. {suggestion(name, known)}")
        if value != REFUSED[name][0]:
            refuse_options("Trainer", {name: value}, REFUSED[name][1])


def hardware(
    accelerator: Any, devices: Any, strategy: Any, plugins: Any, counts: Mapping[str, Any]
) -> tuple[str, Any, str | Strategy]:
    """`counts` holds the older arguments that name both a kind of device and how many."""
    chosen = [each for each in (plugins if isinstance(plugins, list | tuple) else [plugins]) if each is not None]
    for plugin in chosen:
        if not isinstance(plugin, str | Strategy):
            refuse_options("Trainer", {"plugins": plugin}, "Only a strategy can be a plug-in. Use precision for that.")
    if isinstance(accelerator, str) and accelerator.startswith(("dp", "ddp", "horovod")):
        # accelerator="ddp" went with plugins="ddp_sharded" or a DDPPlugin, which said more.
        chosen, accelerator = chosen or [accelerator], "cpu" if accelerator == "ddp_cpu" else "auto"
    chosen += [] if strategy in ("auto", None) else [strategy]
    if len(chosen) > 1:
        raise ConfigurationError(f"strategy and plugins name {len(chosen)} strategies. Keep one.")
    for name, kind in ("gpus", "gpu"), ("tpu_cores", "tpu"), ("num_processes", "cpu"):
        if counts[name] not in (None, 0):
            if devices not in ("auto", None, counts[name]) or accelerator not in ("auto", None, kind):
                raise ConfigurationError(
                    f"{name}={counts[name]!r} contradicts accelerator or devices. Keep the latter."
                )
            accelerator, devices = kind, counts[name]
    if counts["gpus"] == 0 and accelerator in ("auto", None):
        accelerator = "cpu"
    strategy = chosen[0] if chosen else "auto"
    return (
        accelerator or "auto",
        devices_named(devices),
        strategy_named(strategy) if isinstance(strategy, str) else strategy,
    )


def pace(val_check_interval: Any, check_val_every_n_epoch: int | None, accumulation: int) -> dict[str, Any]:
    """Lightning counts batches between validations, and the core updates."""
    interval = None if val_check_interval == 1.0 and isinstance(val_check_interval, float) else val_check_interval
    if type(interval) is int and interval % accumulation:
        raise ConfigurationError(
            f"val_check_interval={interval} would validate in the middle of an update. Use a multiple of "
            f"accumulate_grad_batches={accumulation}."
        )
    return {
        "val_check_interval": interval // accumulation if type(interval) is int else interval,
        "check_val_every_n_epoch": None if check_val_every_n_epoch == 1 else check_val_every_n_epoch,
    }


def profiler_named(given: Any) -> list[Callback]:
    if given is None:
        return []
    if given != "pytorch" and not isinstance(given, Profiler):
        refuse_options(
            "Trainer", {"profiler": given}, "Use 'pytorch'. `abreast report` shows where any run's time went."
        )
    return [Profiler() if given == "pytorch" else given]
