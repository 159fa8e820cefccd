"""The strategy's ranks and collectives, as Lightning's callbacks and the script's hooks use them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast.errors import ConfigurationError
from abreast.integrations.lightning.call import Call
from abreast.integrations.ranks import Purpose, Ranks
from abreast.session.run_config import RunConfig

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "avg": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


class Collectives:
    """Before the ranks are connected, and after a failure, each process acts alone."""

    config: RunConfig
    call: Call | None = None
    ranks: Ranks | None = None
    # Whether the ranks were started for this call, and whether `on_fit_start` is running.
    is_spawned = is_starting_fit = False

    @property
    def global_rank(self) -> int:
        return self.config.job.rank

    @property
    def local_rank(self) -> int:
        return self.config.job.local_rank

    @property
    def node_rank(self) -> int:
        return self.config.job.rank // self.config.job.devices_per_node

    @property
    def world_size(self) -> int:
        return self.config.job.world_size

    @property
    def num_nodes(self) -> int:
        return self.config.job.num_nodes

    @num_nodes.setter
    def num_nodes(self, value: int) -> None:
        """Lightning's own count is always 1."""

    @property
    def num_processes(self) -> int:
        return self.config.job.ranks_here

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def is_distributed(self) -> bool:
        """Optuna asks in `on_fit_start`. Ranks that each run the script have a study each, as one process has."""
        return self.world_size > 1 and (self.is_spawned or not self.is_starting_fit)

    @property
    def root_device(self) -> torch.device:
        return self.devices[self.local_rank] if self.call is None else self.call.session.comm.device

    @property
    def devices(self) -> list[torch.device]:
        """Those of this node."""
        kind, chosen = self.config.settings.accelerator, self.config.strategy.devices
        indices = chosen if isinstance(chosen, tuple) else range(self.config.job.ranks_here)
        return [torch.device("cpu") if kind == "cpu" else torch.device(kind, index) for index in indices]

    @property
    def is_in_step(self) -> bool:
        """Whether this code runs only on the ranks that have a batch."""
        return self.call is not None and self.call.session.has_model and self.call.session.engine.in_step

    def barrier(self, name: str | None = None) -> None:
        if self._meets():
            assert self.ranks is not None
            self.ranks.meet(Purpose.BARRIER)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.ranks.broadcast(obj, src) if self.ranks is not None and self._meets() else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.ranks is None or not self._meets():
            return decision
        decisions = self.ranks.meet(Purpose.GATHER, bool(decision)).values()
        return False not in decisions if all else True in decisions

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in _REDUCTIONS:
            raise ConfigurationError(f"strategy.reduce takes one of {list(_REDUCTIONS)}, not {reduce_op!r}.")
        everyones = self.all_gather(tensor, group)
        is_mean = _REDUCTIONS[name] is torch.mean
        return _REDUCTIONS[name](everyones.float() if is_mean and not tensor.is_floating_point() else everyones, 0)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """With a new first dimension over the ranks. Rows of unequal number are joined, as if they were one rank's."""
        if self.ranks is None or self.world_size == 1:
            return tensor
        if group is not None and group is not torch.distributed.group.WORLD:
            raise ConfigurationError("all_gather and reduce are over all ranks here. Leave out group.")
        if self.is_in_step:
            with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
                return self._gather_in_step(tensor)
        parts = self.ranks.gather(tensor.detach().clone())
        if self._are_one_value(parts):
            return parts[0][None]  # type: ignore[no-any-return]
        return torch.stack(parts) if len({part.shape for part in parts}) == 1 else torch.cat(parts)[None]

    def _gather_in_step(self, tensor: Tensor) -> Tensor:
        assert self.call is not None
        gather, rows = self.call.session.engine.all_gather, torch.atleast_1d(tensor)
        joined, counts = gather(rows), gather(torch.tensor([len(rows)], device=self.root_device))
        return joined.view(len(counts), *tensor.shape) if len(counts.unique()) == 1 else joined[None]

    def _are_one_value(self, parts: list[Tensor]) -> bool:
        """A hook that gathers what it has made of a whole list must not get each row several times."""
        call = self.call
        if call is None or not call.metrics.has_whole_lists or (call.metrics.has_counters and parts[0].numel() == 1):
            return False
        return all(part.shape == parts[0].shape and part.allclose(parts[0], 0, 0, equal_nan=True) for part in parts)

    def _meets(self) -> bool:
        """A batch runs as it would in one process, since other ranks may have none."""
        return self.ranks is not None and self.world_size > 1 and not self.is_in_step
