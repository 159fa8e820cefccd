"""Every rank runs the script for itself, so a value that it draws or samples may differ between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError


def require_same_hyperparameters(module: nn.Module, optimizers: Sequence[Optimizer], comm: Communicator) -> None:
    """A collective. Only floats are compared: paths and ranks may differ, and sizes show in the weights' shapes."""
    owners: dict[str, Any] = {"hparams": getattr(module, "hparams", None)}
    owners |= {name: vars(each) for name, each in module.named_modules() if type(each).__module__.startswith("torch.")}
    for optimizer in optimizers:
        groups = enumerate(optimizer.param_groups)
        owners |= {f"{type(optimizer).__name__}.param_groups[{place}]": group for place, group in groups}
    own = {
        f"{owner}.{name}": repr(value)
        for owner, values in owners.items()
        for name, value in (values.items() if isinstance(values, Mapping) else ())
        if isinstance(value, float)
    }
    first, *others = comm.all_gather_object(own)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if theirs.get(name, first[name]) != first[name]):
            raise ConfigurationError(
                f"{name} is {first[name]} on rank 0 and {theirs[name]} on rank {rank}, since each rank runs the script "
                "for itself. Seed what chooses it, such as a search's sampler, or run the script once with "
                "--trainer.launcher spawn."
            )
