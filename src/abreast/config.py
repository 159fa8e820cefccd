"""A run's settings, and a process's place in its job."""

from dataclasses import dataclass
from typing import Literal

from abreast.errors import ConfigurationError, require_choice, require_count, require_positive

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed")
# The setting that limits each kind of loader.
LIMITS = {
    "training": "limit_train_batches",
    "validation": "limit_val_batches",
    "test": "limit_test_batches",
    "prediction": "limit_predict_batches",
}

_MINIMUMS = {
    "max_epochs": 0,
    "max_steps": 0,
    "global_batch_size": 1,
    "micro_batches_per_step": 1,
    "accumulate_grad_batches": 1,
    "num_sanity_val_steps": 0,
    "check_val_every_n_epoch": 1,
    "log_every_n_steps": 1,
    "max_non_finite_steps": 1,
    "seed": 0,
}


@dataclass(frozen=True)
class Settings:
    """What a run means and how it is paced. Where it runs is the strategy's business."""

    # A device type such as "cpu" or "cuda", never "auto".
    accelerator: str = "cpu"
    precision: str = "32-true"
    max_epochs: int | None = None
    max_steps: int | None = None
    global_batch_size: int | None = None
    micro_batches_per_step: int | None = None
    accumulate_grad_batches: int | None = None
    gradient_clip_val: float | None = None
    # In updates, or as a share of an epoch.
    val_check_interval: int | float | None = None
    # Whether a number of updates counts from the start of each epoch.
    val_interval_within_epoch: bool = False
    check_val_every_n_epoch: int | None = None
    log_every_n_steps: int = 50
    max_non_finite_steps: int = 10
    hang_timeout: float = 1800.0
    seed: int | None = None
    activation_checkpointing: bool = False
    # True, or the name of a back end for `torch.compile`.
    compile: bool | str = False
    # In the loader's batches, or as a share of them.
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    limit_predict_batches: int | float | None = None
    num_sanity_val_steps: int = 0

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, PRECISIONS)
        for name, minimum in _MINIMUMS.items():
            require_count(name, getattr(self, name), minimum)
        for name in "val_check_interval", *LIMITS.values():
            value = getattr(self, name)
            if not (isinstance(value, float) and 0 < value <= 1):
                require_count(f"{name}, unless it is a share such as 0.25,", value, int(name != "limit_val_batches"))
        if self.gradient_clip_val is not None:
            require_positive("gradient_clip_val", self.gradient_clip_val, " Use None for no clipping.")
        require_positive("hang_timeout", self.hang_timeout)
        if not isinstance(self.compile, bool | str):
            raise ConfigurationError(f"compile must be True, False or a back end's name, not {self.compile!r}.")
        if self.val_check_interval is not None and self.check_val_every_n_epoch is not None:
            raise ConfigurationError(
                "val_check_interval (steps) and check_val_every_n_epoch both say when to validate. Keep one."
            )

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        """How many steps a fit will take unless it is stopped, where that can be known."""
        by_epochs = None if steps_per_epoch is None or self.max_epochs is None else steps_per_epoch * self.max_epochs
        return min((limit for limit in (self.max_steps, by_epochs) if limit is not None), default=None)

    def micro_batches_per_update(self, batch_size: int | None, data_size: int) -> int:
        """K: how many of the loader's batches make one update."""
        asked: dict[str, int] = {}
        if self.global_batch_size is not None:
            asked["global_batch_size"] = _divide_global_batch(self.global_batch_size, batch_size)
        if self.micro_batches_per_step is not None:
            asked["micro_batches_per_step"] = self.micro_batches_per_step
        if self.accumulate_grad_batches is not None:
            asked["accumulate_grad_batches"] = self.accumulate_grad_batches * data_size
        if len(set(asked.values())) > 1:
            claims = " and ".join(f"{name}={getattr(self, name)} means {k}" for name, k in asked.items())
            raise ConfigurationError(f"The micro-batches in a step are set twice: {claims}. Keep one.")
        return next(iter(asked.values()), data_size)


def _divide_global_batch(global_batch_size: int, batch_size: int | None) -> int:
    if batch_size is None:
        raise ConfigurationError(
            f"global_batch_size={global_batch_size} needs a loader with a fixed batch size, and this one has "
            "none. Say how many of its batches make a step with micro_batches_per_step instead."
        )
    count, rest = divmod(global_batch_size, batch_size)
    if rest:
        nearest = " or ".join(str(k * batch_size) for k in (count, count + 1) if k)
        raise ConfigurationError(
            f"global_batch_size={global_batch_size} is not a multiple of the loader's batch size "
            f"{batch_size}. Try global_batch_size={nearest}, or a batch size that divides it."
        )
    return count


@dataclass(frozen=True)
class Job:
    """The processes that run together, as a launcher sees them."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    num_nodes: int = 1
    # Who starts these processes: nobody for a lone one, Abreast, or another launcher.
    launcher: Literal["none", "own", "outside"] = "none"
    # The ranks on this node, where the launcher has told. Nodes may differ in it.
    local_size: int | None = None

    @property
    def devices_per_node(self) -> int:
        """The same on every rank."""
        return max(1, self.world_size // self.num_nodes)

    @property
    def ranks_here(self) -> int:
        return self.local_size or self.devices_per_node


@dataclass(frozen=True)
class Topology:
    """How a strategy shares the work among a job's ranks."""

    rank: int = 0
    world_size: int = 1
    # Ranks with the same `data_rank` are given the same micro-batches.
    data_rank: int = 0
    data_size: int = 1
    # Each micro-batch is cut into `slice_count` slices, and this rank runs one of them.
    slice_rank: int = 0
    slice_count: int = 1
    # False where another rank holds this rank's metrics and predictions too.
    reports: bool = True
