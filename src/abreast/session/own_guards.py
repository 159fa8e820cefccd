"""Habits of one-process loops that would give another result on several ranks, and say nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from abreast._compat.dtensor import is_distributed
from abreast.engine.updates import stray_backward
from abreast.errors import ConfigurationError, listed, warn
from abreast.parallel.pipeline.absent import AbsentWeight
from abreast.utils.nested import leaves
from abreast.utils.optimizers import count_parameters, parameters_of
from abreast.utils.patching import Patches


class UnoptimizedParameters:
    """Parameters that are in no optimizer of the Session. Their gradients are neither weighted nor summed."""

    def __init__(self) -> None:
        self._names: dict[Tensor, str] = {}
        self._optimized_count = -1
        self._hook: RemovableHandle | None = None

    def drop_gradients(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        count = count_parameters(optimizers)
        if count != self._optimized_count:
            optimized, self._optimized_count = set(parameters_of(*optimizers)), count
            self._names = {p: name for name, p in module.named_parameters() if p not in optimized}
        trainable = [parameter for parameter in self._names if parameter.requires_grad]
        for parameter in trainable:
            parameter.grad = None
        if trainable and self._hook is None:
            self._hook = register_optimizer_step_pre_hook(self._refuse_step)
            warn(
                "These parameters are in no optimizer that setup_optimizer was given, so they get no gradient: "
                f"{listed(map(self._names.get, trainable))}. Set their optimizer up, or freeze them."
            )

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._names = {}

    def _refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(parameter in self._names for parameter in parameters_of(optimizer)):
            raise ConfigurationError(
                f"This {type(optimizer).__name__} steps parameters of the Session's model. Pass it to setup_optimizer, "
                "and step it with run.optimizer_step(optimizer)."
            )


def refuse_direct_step(*_: Any, **__: Any) -> NoReturn:
    raise ConfigurationError(
        "optimizer.step() is called directly, so the Session cannot count, check or share the step. Call "
        "run.optimizer_step(optimizer) in its place."
    )


@contextmanager
def backward_refused() -> Iterator[None]:
    """Around a step function. A backward pass that reaches no parameter, or names its `inputs`, is allowed."""
    with closing(Patches()) as patches:
        patches.wrap(torch.autograd, "backward", _checked_backward)
        yield


def _checked_backward(backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("inputs") is None and _reaches_a_parameter(tensors):
        raise stray_backward()
    backward(tensors, *args, **kwargs)


def _reaches_a_parameter(tensors: Any) -> bool:
    pending, seen = [getattr(leaf, "grad_fn", None) for leaf in leaves(tensors)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return False


def refuse_saving_shards(patches: Patches) -> None:
    """Until `patches` is closed, make `torch.save` raise if it is given a part of a sharded model."""

    def checked(save: Callable[..., None], /, obj: Any, *args: Any, **kwargs: Any) -> None:
        if any(is_distributed(leaf) or isinstance(leaf, AbsentWeight) for leaf in leaves(obj)):
            raise ConfigurationError(
                "torch.save is given tensors of a sharded model, so the file would have only this rank's part. Call "
                "run.full_state_dict() on all ranks and save what rank 0 gets, or use run.save(path)."
            )
        save(obj, *args, **kwargs)

    patches.wrap(torch, "save", checked)


def warn_of_updates_in_loop(name: str, metric: Any, patches: Patches, is_in_loop: Callable[[], bool]) -> None:
    """The ranks' states are added up, which is right only if each rank has given the metric its own samples."""

    def checked(update: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if is_in_loop():
            warn(
                f"The tracked metric {name!r} is updated in the loop, which all ranks run, so the same values count "
                "once for each rank. Update it in the step function, or use run.log."
            )
        update(*args, **kwargs)

    patches.wrap(metric, "update", checked)
