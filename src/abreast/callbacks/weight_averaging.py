"""A running average of the weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.format.manifest import AVERAGES
from abreast.checkpoint.shards import LocalShards, Shard
from abreast.engine.base import EngineState
from abreast.errors import ConfigurationError, require_count
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class WeightAveraging(Callback):
    """Keeps a running average of the weights: exponential (EMA), or with equal weights (SWA).

    A fit validates with the averaged weights, and leaves them in the model when it ends. Each rank averages only its
    own shards.

    Args:
        decay: The decay of the exponential average. None gives all updates the same weight.
        every_n_steps: Update the average after every this many updates.
        start_step: The average starts from the weights after this many updates, and at least one.

    Examples:
        >>> averaging = abreast.callbacks.WeightAveraging(0.9, every_n_steps=2)
        >>> trainer = abreast.Trainer(max_steps=8, callbacks=[averaging], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)
        >>> averaging.count
        4
    """

    def __init__(self, decay: float | None = 0.999, *, every_n_steps: int = 1, start_step: int = 0) -> None:
        if decay is not None and not 0 <= decay < 1:
            raise ConfigurationError(f"decay must be at least 0 and below 1, or None, not {decay!r}.")
        require_count("every_n_steps", every_n_steps)
        require_count("start_step", start_step, 0)
        self.decay, self.every_n_steps, self.start_step = decay, every_n_steps, start_step
        self.count = 0
        self._averages: dict[str, LocalShards] = {}
        self._training_weights: list[Tensor] = []
        self._module: Module | None = None

    def setup(self, trainer: Trainer, module: Module, stage: str) -> None:
        self._module = module if stage == "fit" else None
        if stage == "fit":
            self.count, self._averages, self._training_weights = 0, {}, []

    def state_dict(self) -> dict[str, Any]:
        if self._module is not None and not self._averages:
            # A resumed run loads the saved averages into these tensors, so they must exist.
            self._averages = {name: _copy_for_averaging(sharded) for name, sharded in _weights_of(self._module).items()}
        return {"count": self.count, AVERAGES: self._averages}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count = state_dict.get("count", 0)

    @torch.no_grad()
    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        if trainer.global_step < self.start_step or trainer.global_step % self.every_n_steps:
            return
        self.count += 1
        fraction = 1 / self.count if self.decay is None or self.count == 1 else 1 - self.decay
        self.state_dict()
        for average, weight in self._pairs(module):
            average.lerp_(weight.to(average.dtype), fraction)

    def on_validation_start(self, trainer: Trainer, module: Module) -> None:
        if self._module is not None and self.count:
            self._training_weights = self._load_averages(module)

    @torch.no_grad()
    def on_validation_end(self, trainer: Trainer, module: Module) -> None:
        if self._module is not None and self.count:
            for (_, weight), own in zip(self._pairs(module), self._training_weights, strict=True):
                weight.copy_(own)
            self._training_weights = []
            _state_of(module).weights_loaded()

    on_validation_abort = on_validation_end

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        if self.count:
            self._load_averages(module)
        self._module = None

    @torch.no_grad()
    def _load_averages(self, module: Module) -> list[Tensor]:
        replaced = []
        for average, weight in self._pairs(module):
            replaced.append(weight.clone())
            weight.copy_(average)
        _state_of(module).weights_loaded()
        return replaced

    def _pairs(self, module: Module) -> list[tuple[Tensor, Tensor]]:
        return [
            (average.values, own.values)
            for name, sharded in _weights_of(module).items()
            for average, own in zip(self._averages[name].shards, sharded.shards, strict=True)
        ]


def _state_of(module: Module) -> EngineState:
    assert module.current_session is not None
    return module.current_session.engine.state


def _weights_of(module: Module) -> dict[str, LocalShards]:
    """The floating-point weights by name. Frozen weights count, since they may be unfrozen. Tied weights come once."""
    state = _state_of(module).weights()
    named = {
        sharded: name
        for name, sharded in reversed(state.items())
        if isinstance(sharded, LocalShards) and sharded.replicated
    }
    return {name: sharded for sharded, name in named.items() if sharded.dtype.is_floating_point}


def _copy_for_averaging(sharded: LocalShards) -> LocalShards:
    # In 16 bits, a thousandth of a difference would be rounded away.
    dtype = torch.promote_types(sharded.dtype, torch.float32)
    return LocalShards(
        sharded.shape,
        dtype,
        [Shard(shard.offsets, shard.values.to(dtype, copy=True)) for shard in sharded.shards],
        True,
    )
