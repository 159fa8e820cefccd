"""Lightning's small helpers."""

import functools
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from abreast._compat.dtensor import is_distributed
from abreast.distributed import groups
from abreast.errors import ConfigurationError, inform, require_count, warn
from abreast.launch import local_job
from abreast.launch.detect import horovodrun_job, outside_job
from abreast.lightning.aliases import refusing

MisconfigurationException = ConfigurationError
# For annotations.
STEP_OUTPUT = EVAL_DATALOADERS = TRAIN_DATALOADERS = OptimizerLRScheduler = OptimizerLRSchedulerConfig = Any

__getattr__ = refusing(__name__, {"CombinedLoader": "Pass a list or a dict of loaders as it is."})


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed torch, NumPy and `random`. The seed also becomes the run's, and is returned.

    Args:
        seed: By default the variable PL_GLOBAL_SEED, or else 0.
        workers: Has no effect: loader workers are always seeded.
        verbose: Has no effect: the Trainer shows the seed when it starts.
    """
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
    require_count("The seed", seed, 0)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def is_rank_zero() -> bool:
    """Whether this process is rank 0. It works before there is a Trainer too."""
    job = local_job.current() or outside_job(None, groups.existing_job()) or horovodrun_job()
    return job is None or job.rank == 0


def rank_zero_only(function: Callable[..., Any], default: Any = None) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_rank_zero() else default

    return guarded


rank_zero_info = rank_zero_only(inform)
rank_zero_warn = rank_zero_only(warn)


def grad_norm(module: torch.nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Any]:
    """Return the norm of each parameter's gradient, and the total norm."""
    order, norms = float(norm_type), {}
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            norm: Any = parameter.grad.detach().norm(order)
            norms[f"grad_{order}_norm{group_separator}{name}"] = norm.full_tensor() if is_distributed(norm) else norm
    return norms | {f"grad_{order}_norm_total": torch.stack(list(norms.values())).norm(order)} if norms else {}
