"""`ddp_sharded`: DDP in which each rank keeps the optimizer state of only some parameters."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast._compat.optimizers import run_post_hook_first
from abreast.checkpoint.shards import OptimizerState
from abreast.distributed.communicator import Communicator
from abreast.engine.replicated import ReplicatedEngine
from abreast.engine.state import TorchState
from abreast.errors import ConfigurationError
from abreast.parallel.optimizers.full import warn_of_replicated_state
from abreast.parallel.optimizers.owners import Owners, assign_owners
from abreast.parallel.optimizers.traits import drop_state_tensors, traits_of
from abreast.parallel.replicas import copy_from_rank, merge_from_owners
from abreast.utils.optimizers import Optimization, parameters_of

# A broadcast from each owner moves half the bytes of a sum, but their number grows with the ranks.
_MOST_BROADCASTS = 8


def largest_share(sizes: list[int], ranks: int) -> int:
    """The total of the sizes that the fullest rank would own."""
    loads = [0] * min(ranks, max(1, len(sizes)))
    assign_owners(sizes, loads)
    return max(loads)


class _ShardedSteps:
    """Each rank steps the parameters that it owns, and then sends them to the others.

    This is `ZeroRedundancyOptimizer`'s scheme, as hooks on the user's own optimizers. That class would have to replace
    them, and the user's schedulers and references would go on pointing at the old optimizers.
    """

    def __init__(self, optimizers: list[Optimizer], comm: Communicator) -> None:
        self._comm = comm
        self.optimizers = optimizers
        self.owners = Owners(comm.topology)
        self._hidden: dict[Tensor, Tensor] = {}
        self._stepped: list[Tensor] = []
        self._handles: list[Any] = []
        for optimizer in optimizers:
            after = optimizer.register_step_post_hook(self._after)
            # First, so that the user's own hooks see all of the new weights.
            run_post_hook_first(optimizer, after)
            self._handles += optimizer.register_step_pre_hook(self._before), after

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._hide_others(optimizer)
            return None

        def run_closure() -> Any:
            loss = closure()
            self._hide_others(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": run_closure}

    def _hide_others(self, optimizer: Optimizer) -> None:
        self._stepped = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        self.owners.assign(self._stepped)
        for parameter in self._stepped:
            if self.owners.is_anothers(parameter) and parameter.grad is not None:
                self._hidden[parameter], parameter.grad = parameter.grad, None
                # Some optimizers make all their state when they are built.
                drop_state_tensors(optimizer, parameter)

    def _after(self, *_: Any) -> None:
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden.clear()
        by_owner: dict[int, list[Tensor]] = {}
        for parameter in self._stepped:
            by_owner.setdefault(self.owners[parameter], []).append(parameter)
        if len(by_owner) > _MOST_BROADCASTS:
            merge_from_owners(self._stepped, set(by_owner.get(self._comm.topology.rank, ())), self._comm)
            return
        for owner, parameters in by_owner.items():
            copy_from_rank(parameters, self._comm, owner)


class _OwnedState(TorchState):
    def __init__(self, engine: ReplicatedEngine, steps: _ShardedSteps) -> None:
        super().__init__(engine)
        self._steps, self._unsharded = steps, TorchState(engine)

    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        return self._steps.owners.assign(parameters)

    def holds_state_of(self, parameter: Tensor) -> bool:
        return not self._steps.owners.is_anothers(parameter)

    def state_of(self, optimizer: Optimizer) -> AbstractContextManager[OptimizerState]:
        return nullcontext(self if optimizer in self._steps.optimizers else self._unsharded)


class ShardedOptimizerEngine(ReplicatedEngine):
    _sharded: _ShardedSteps | None = None

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        sharded = [
            each for each in optimization.optimizers if self.comm.topology.world_size > 1 and self._can_shard(each)
        ]
        super().start_training(optimization, micro_batches_per_update)
        if sharded:
            self._sharded = _ShardedSteps(sharded, self.comm)
            self.state = _OwnedState(self, self._sharded)

    def _can_shard(self, optimizer: Optimizer) -> bool:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigurationError("LBFGS has one state for all parameters, so it cannot be sharded. Use 'ddp'.")
        traits = traits_of(optimizer, self.comm)
        if traits.coupling:
            warn_of_replicated_state(optimizer, traits, may_be_elementwise=False)
        return not traits.coupling

    def close(self) -> None:
        if self._sharded is not None:
            self._sharded.close()
        self._sharded = None
        super().close()
