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
    "exact_threads": 1,
}


@dataclass(frozen=True)
class Settings:
    """A run's checked settings, as a strategy receives them. Most are the Trainer's arguments of the same name.

    Args:
        accelerator: A device type such as "cpu" or "cuda", never "auto".
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true" or "16-mixed".
        max_epochs: Stop after this many epochs.
        max_steps: Stop after this many updates.
        global_batch_size: The samples in one update.
        micro_batches_per_step: The loader's batches in one update, over all ranks.
        accumulate_grad_batches: The loader's batches in one update on each rank.
        gradient_clip_val: The largest 2-norm of an update's full gradient.
        val_check_interval: Validate every this many updates, or this fraction of an epoch.
        val_interval_within_epoch: Count those updates from the start of each epoch, not of the run.
        check_val_every_n_epoch: Validate after every this many epochs.
        log_every_n_steps: How many updates each report of training metrics covers.
        max_non_finite_steps: How many updates in a row may be dropped before the run fails.
        hang_timeout: How many seconds the job may make no progress before it is ended.
        seed: The seed that was asked for, or None.
        activation_checkpointing: Recompute each repeated block in backward.
        compile: True, or the name of a back end, to compile each repeated block with `torch.compile`.
        exact: Compute the same bits on any layout.
        exact_threads: The CPU threads of each rank in an exact run, if they were asked for.
        limit_train_batches: Use only this many of the training loader's batches, or this fraction of them.
        limit_val_batches: The same limit for validation.
        limit_test_batches: The same limit for test.
        limit_predict_batches: The same limit for predict.
        num_sanity_val_steps: How many batches to validate before training.

    Examples:
        >>> settings = abreast.strategies.Settings(global_batch_size=64, max_epochs=3)
        >>> settings.micro_batches_per_update(batch_size=8, data_size=2)
        8
        >>> settings.total_steps(steps_per_epoch=10)
        30
    """

    accelerator: str = "cpu"
    precision: str = "32-true"
    max_epochs: int | None = None
    max_steps: int | None = None
    global_batch_size: int | None = None
    micro_batches_per_step: int | None = None
    accumulate_grad_batches: int | None = None
    gradient_clip_val: float | None = None
    val_check_interval: int | float | None = None
    val_interval_within_epoch: bool = False
    check_val_every_n_epoch: int | None = None
    log_every_n_steps: int = 50
    max_non_finite_steps: int = 10
    hang_timeout: float = 1800.0
    seed: int | None = None
    activation_checkpointing: bool = False
    compile: bool | str = False
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    limit_predict_batches: int | float | None = None
    num_sanity_val_steps: int = 0
    exact: bool = False
    exact_threads: int | None = None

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
        if self.exact_threads is not None and not self.exact:
            raise ConfigurationError("exact_threads is for exact=True. Without it, set OMP_NUM_THREADS.")
        if self.val_check_interval is not None and self.check_val_every_n_epoch is not None:
            raise ConfigurationError(
                "val_check_interval (steps) and check_val_every_n_epoch both say when to validate. Keep one."
            )

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        """How many steps a fit will take unless it is stopped, where that can be known."""
        by_epochs = None if steps_per_epoch is None or self.max_epochs is None else steps_per_epoch * self.max_epochs
        return min((limit for limit in (self.max_steps, by_epochs) if limit is not None), default=None)

    def micro_batches_per_update(self, batch_size: int | None, data_size: int) -> int:
        """Return K, the number of the loader's batches in one update. `data_size` is the number of data ranks."""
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
    """The processes that run together, and this process's place among them.

    Args:
        rank: This process's rank in the job.
        world_size: The number of ranks.
        local_rank: This process's rank on its node.
        num_nodes: The number of machines.
        launcher: Who starts the ranks: "none" for one process, "own" for Abreast, or "outside" for another launcher.
        local_size: The number of ranks on this node, if the launcher gives it. It may differ between nodes.

    Examples:
        >>> job = abreast.strategies.Job(rank=5, world_size=8, local_rank=1, num_nodes=2, launcher="outside")
        >>> job.devices_per_node
        4
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    num_nodes: int = 1
    launcher: Literal["none", "own", "outside"] = "none"
    local_size: int | None = None

    @property
    def devices_per_node(self) -> int:
        """The mean number of ranks on a node. It is the same on every rank."""
        return max(1, self.world_size // self.num_nodes)

    @property
    def ranks_here(self) -> int:
        """The number of ranks on this node."""
        return self.local_size or self.devices_per_node


@dataclass(frozen=True)
class Topology:
    """How a strategy splits the data among a job's ranks.

    Args:
        rank: This process's rank in the job.
        world_size: The number of ranks.
        data_rank: Ranks with the same `data_rank` get the same micro-batches.
        data_size: The number of data ranks.
        slice_rank: Which slice of each micro-batch this rank runs.
        slice_count: How many slices each micro-batch is split into, as under `dp`.
        reports: False if another rank has this rank's metrics and predictions too, so that they count only once.

    Examples:
        >>> from abreast.strategies import Job, TensorParallelStrategy
        >>> topology = TensorParallelStrategy(size=2).topology(Job(rank=3, world_size=4))
        >>> topology.data_rank, topology.data_size
        (1, 2)
    """

    rank: int = 0
    world_size: int = 1
    data_rank: int = 0
    data_size: int = 1
    slice_rank: int = 0
    slice_count: int = 1
    reports: bool = True
