"""`TrainingArguments` under a replaced trainer: the options that win over them, and where the run takes place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from abreast.errors import ConfigurationError
from abreast.integrations.replacement import Replacement
from abreast.session.run_config import RunConfig

# The field that each of the Trainer's options sets.
_FIELDS = {
    "max_steps": "max_steps",
    "max_epochs": "num_train_epochs",
    "accumulate_grad_batches": "gradient_accumulation_steps",
    "gradient_clip_val": "max_grad_norm",
    "log_every_n_steps": "logging_steps",
    "val_check_interval": "eval_steps",
    "default_root_dir": "output_dir",
}
# What each of these sets when it is False.
_SWITCHES = {
    "enable_progress_bar": {"disable_tqdm": True},
    "enable_checkpointing": {"save_strategy": "no", "load_best_model_at_end": False},
    "logger": {"report_to": []},
}
_OTHER_STRATEGY = "Name one of Abreast's strategies in its place, as with --trainer.strategy {}."
# The attribute that keeps what `fsdp` asked for, since the library must not act on it.
_STRATEGY = "abreast_strategy"
# The attribute that keeps the K from which the library has derived other sizes.
UPDATE_SIZE = "abreast_update_size"


@dataclass
class Placement:
    """What is known of one `TrainingArguments` object."""

    replacement: Replacement
    config: RunConfig
    # Whether the library is to see one process, as it does while it trains.
    is_one_process: bool = False


_placements = WeakIdKeyDictionary()


def placement_of(args: Any) -> Placement | None:
    """None for arguments that were not made under `replace_trainer`."""
    if args not in _placements and (replacement := Replacement.current) is not None and hasattr(args, _STRATEGY):
        # A copy of ones that were.
        place(args, replacement)
    return _placements.get(args)  # type: ignore[no-any-return]


def place(args: Any, replacement: Replacement, config: RunConfig | None = None) -> Placement:
    precision = "16-mixed" if args.fp16 else "bf16-mixed" if args.bf16 else "32-true"
    of_script = {"precision": precision, "strategy": getattr(args, _STRATEGY), "seed": args.seed}
    config = config or replacement.run_config(of_script | {"accelerator": "cpu" if args.use_cpu else "auto"})
    placement = _placements[args] = Placement(replacement, config)
    return placement


def adopt(args: Any, replacement: Replacement) -> Placement:
    """Before the library checks them."""
    options = replacement.for_the_library("transformers", {*_FIELDS, *_SWITCHES})
    for name, value in options.items():
        changes = {_FIELDS[name]: value} if name in _FIELDS else {} if value else _SWITCHES[name]
        vars(args).update(changes)
    if "val_check_interval" in options:
        if not isinstance(options["val_check_interval"], int):
            raise ConfigurationError("For transformers, val_check_interval must be a number of updates.")
        args.eval_strategy = "steps"
    if "max_epochs" in options and "max_steps" not in options:
        args.max_steps = -1
    args.logging_strategy = "steps" if "log_every_n_steps" in options else args.logging_strategy
    args.seed = replacement.options.get("seed", args.seed)
    _take_over_distribution(args, has_strategy="strategy" in replacement.options)
    config = (placement := place(args, replacement)).config
    args.fp16, args.bf16 = (config.settings.precision == name for name in ("16-mixed", "bf16-mixed"))
    args.use_cpu = config.settings.accelerator == "cpu"
    return placement


@contextmanager
def as_one_process(args: Any, placement: Placement) -> Iterator[None]:
    """While the library checks them and derives sizes, as TRL does for a generation."""
    settings, config, own = placement.config.settings, placement.config, args.gradient_accumulation_steps
    ranks = config.strategy.topology(config.job).data_size
    is_fixed = settings.global_batch_size or settings.micro_batches_per_step
    size = settings.micro_batches_per_update(args.per_device_train_batch_size, ranks) if is_fixed else own * ranks
    if getattr(args, "steps_per_generation", None):
        # Keep how many updates one generation serves.
        args.steps_per_generation = max(1, args.steps_per_generation * size // own)
    args.gradient_accumulation_steps = vars(args)[UPDATE_SIZE] = size
    placement.is_one_process = True
    try:
        yield
    finally:
        # That of one rank, since scripts multiply it by `world_size`.
        args.gradient_accumulation_steps, placement.is_one_process = max(1, size // ranks), False


def refuse_unsupported(args: Any) -> None:
    optimizer = str(getattr(args.optim, "value", args.optim))
    refusals = {
        "auto_find_batch_size would change the global batch in the middle of a run. Set the batch size yourself": (
            args.auto_find_batch_size
        ),
        f"optim={optimizer!r} steps during backward, before the ranks' gradients are summed. Choose another": (
            optimizer.endswith(("lomo", "layerwise"))
        ),
        "train_sampling_strategy='batch_rebalance' makes other batches on each layout. Use 'group_by_length'": (
            args.train_sampling_strategy == "batch_rebalance"
        ),
        "split_batches cuts each batch by the number of devices. Leave it out, and set global_batch_size": (
            args.accelerator_config.split_batches
        ),
    }
    for refusal in (refusal for refusal, applies in refusals.items() if applies):
        raise ConfigurationError(f"{refusal}.")


def _take_over_distribution(args: Any, *, has_strategy: bool) -> None:
    for name, strategy in ("deepspeed", "deepspeed_stage_2"), ("parallelism_config", "tensor_parallel"):
        if getattr(args, name) and not has_strategy:
            raise ConfigurationError(f"The script's {name} cannot be honoured. {_OTHER_STRATEGY.format(strategy)}")
        setattr(args, name, None)
    asked = f"{args.fsdp} {args.fsdp_config}".lower()
    strategy = "auto" if not args.fsdp else "hsdp" if "hybrid" in asked else "fsdp"
    vars(args).setdefault(_STRATEGY, strategy)
    args.fsdp = args.fsdp_config = args.ddp_backend = None
