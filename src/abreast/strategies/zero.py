"""`ddp_sharded`: DDP in which each rank keeps the optimizer state of only some parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.core.communicator import Communicator
from abreast.core.errors import ConfigurationError
from abreast.core.optimizers import Optimization, parameters_of
from abreast.strategies.ddp import DDPStrategy
from abreast.strategies.replicas import copy_from_rank, merge_from_owners
from abreast.strategies.replicated import ReplicatedEngine
from abreast.strategies.state import TorchState

# A broadcast from each owner moves half the bytes of a sum, but their number grows with the ranks.
_MOST_BROADCASTS = 8


def assign_owners(sizes: list[int], loads: list[int]) -> list[int]:
    """Give each size, largest first, to the rank with the least so far. Adds to `loads`."""
    owners = [0] * len(sizes)
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        owners[place] = min(range(len(loads)), key=loads.__getitem__)
        loads[owners[place]] += sizes[place]
    return owners


class _ShardedSteps:
    """Each rank steps the parameters that it owns, and then sends them to the others.

    This is `ZeroRedundancyOptimizer`'s scheme, as hooks on the user's own optimizers. That class would have to
    replace them, and the user's schedulers and references would go on pointing at the old ones.
    """

    def __init__(self, optimizers: list[Optimizer], comm: Communicator) -> None:
        self._comm = comm
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * comm.topology.world_size
        self._hidden: dict[Tensor, Tensor] = {}
        self._stepped: list[Tensor] = []
        self._handles: list[Any] = []
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ConfigurationError("LBFGS has one state for all parameters, so it cannot be sharded. Use 'ddp'.")
        for optimizer in optimizers:
            self._handles += (
                optimizer.register_step_pre_hook(self._before),
                optimizer.register_step_post_hook(self._after),
            )

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def share_out(self, parameters: list[Tensor]) -> list[Tensor]:
        """Give each an owner unless it has one, and return this rank's."""
        new = [parameter for parameter in parameters if parameter not in self._owners]
        self._owners.update(zip(new, assign_owners([p.numel() for p in new], self._loads), strict=True))
        return [parameter for parameter in parameters if self._owners[parameter] == self._comm.topology.rank]

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = kwargs.get("closure")
        if closure is None:
            self._hide_others(optimizer)
            return None

        def run_closure() -> Any:
            loss = closure()
            self._hide_others(optimizer)
            return loss

        return args, {**kwargs, "closure": run_closure}

    def _hide_others(self, optimizer: Optimizer) -> None:
        self._stepped = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        # Owners are chosen when a parameter first has a gradient, so frozen ones weigh on no rank.
        self.share_out(self._stepped)
        for parameter in self._stepped:
            if self._owners[parameter] != self._comm.topology.rank and parameter.grad is not None:
                self._hidden[parameter], parameter.grad = parameter.grad, None
                # Some optimizers make all their state when they are built.
                optimizer.state.pop(parameter, None)

    def _after(self, *_: Any) -> None:
        for parameter, gradient in self._hidden.items():
            parameter.grad = gradient
        self._hidden.clear()
        by_owner: dict[int, list[Tensor]] = {}
        for parameter in self._stepped:
            by_owner.setdefault(self._owners[parameter], []).append(parameter)
        if len(by_owner) > _MOST_BROADCASTS:
            merge_from_owners(self._stepped, set(by_owner.get(self._comm.topology.rank, ())), self._comm)
            return
        for owner, parameters in by_owner.items():
            copy_from_rank(parameters, self._comm, owner)


class _OwnedState(TorchState):
    def __init__(self, engine: ReplicatedEngine, steps: _ShardedSteps) -> None:
        super().__init__(engine)
        self._steps = steps

    def claim(self, parameters: list[Tensor]) -> list[Tensor]:
        return self._steps.share_out(parameters)


class ShardedOptimizerEngine(ReplicatedEngine):
    _sharded: _ShardedSteps | None = None

    def start_training(self, optimization: Optimization, micro_batches_per_update: int) -> None:
        super().start_training(optimization, micro_batches_per_update)
        if self.comm.topology.world_size > 1:
            self._sharded = _ShardedSteps(optimization.optimizers, self.comm)
            self.state = _OwnedState(self, self._sharded)

    def close(self) -> None:
        if self._sharded is not None:
            self._sharded.close()
        self._sharded = None
        super().close()


class DDPShardedStrategy(DDPStrategy):
    """DDP with the optimizer state divided among the ranks."""

    name = "ddp_sharded"
    engine_class = ShardedOptimizerEngine
