"""Finding a learning rate, and the largest micro-batch. Both leave the weights as they were."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.callbacks import Callback, WeightAveraging
from abreast.checkpoint.shards import LocalShards
from abreast.errors import ConfigurationError, TrainingError, require_count
from abreast.session.explanations import is_out_of_memory
from abreast.strategies.memory import in_words, memory_per_device
from abreast.tools.variant import variant_of, without_notices
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.peak_memory import peak_memory, reset_peak_memory

_SMOOTHING = 0.9
_DIVERGED = 4.0
# The rest is for fragmentation, and for batches that are larger than the first ones.
_MEMORY_SHARE = 0.85
_NO_VALIDATION: dict[str, Any] = {"limit_val_batches": 0, "val_check_interval": None, "check_val_every_n_epoch": None}


class _Trial(Callback):
    """Restores this rank's shards of the weights when the trial ends."""

    def on_fit_start(self, trainer: Trainer, module: Module) -> None:
        self._before = [values.to("cpu", copy=True) for values in self._values(module)]
        self._trainable = [parameter.requires_grad for parameter in module.parameters()]

    @torch.no_grad()
    def on_fit_end(self, trainer: Trainer, module: Module) -> None:
        self._restore_weights(module)
        trainer.require_session().engine.state.weights_loaded()

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        if hasattr(self, "_before") and module.current_session is not None:
            self._restore_weights(module)

    @torch.no_grad()
    def _restore_weights(self, module: Module) -> None:
        for values, before in zip(self._values(module), vars(self).pop("_before"), strict=True):
            values.copy_(before)
        for parameter, trainable in zip(module.parameters(), self._trainable, strict=True):
            parameter.requires_grad_(trainable)

    @staticmethod
    def _values(module: Module) -> list[Tensor]:
        assert module.current_session is not None
        state = module.current_session.engine.state.weights()
        return [shard.values for weight in state.values() if isinstance(weight, LocalShards) for shard in weight.shards]


def _run(trainer: Trainer, trial: _Trial, model: Module, data: Any, **settings: Any) -> None:
    twin = variant_of(trainer, [trial], max_epochs=None, **_NO_VALIDATION, **settings)
    twin.callbacks = [callback for callback in twin.callbacks if not isinstance(callback, WeightAveraging)]
    before = model.trainer
    try:
        with without_notices():
            twin.fit(model, data)
    finally:
        model.trainer = before


@dataclass
class LearningRates:
    rates: list[float]
    # Smoothed.
    losses: list[float]

    @property
    def suggestion(self) -> float:
        """Where the loss falls most steeply, in the two decades before it is lowest."""
        lowest, reach = self.losses.index(min(self.losses)), max(1, len(self.losses) // 20)
        # Skip the first losses, which depend more on their batches than on the rates.
        settled = range(len(self.losses) // 10 + reach, lowest - reach + 1)
        places = [place for place in settled if self.rates[place] >= self.rates[lowest] / 100]
        if not places:
            raise TrainingError("The loss did not fall at any learning rate that was tried. Widen the range.")
        return self.rates[min(places, key=lambda place: self.losses[place + reach] - self.losses[place - reach])]


class _Sweep(_Trial):
    def __init__(self, rates: list[float]) -> None:
        self.rates, self.losses = rates, list[float]()
        self._mean = 0.0

    def on_before_optimizer_step(self, trainer: Trainer, module: Module, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.rates[trainer.global_step]

    def on_update_end(self, trainer: Trainer, module: Module) -> None:
        loss = trainer.run_state.loss
        if loss is not None and math.isfinite(loss):
            self._mean = _SMOOTHING * self._mean + (1 - _SMOOTHING) * float(loss)
        self.losses.append(self._mean / (1 - _SMOOTHING**trainer.global_step))
        best = min(self.losses)
        rise = max(abs(best), abs(self.losses[0] - best)) * (_DIVERGED - 1)
        if (loss is not None and not math.isfinite(loss)) or (len(self.losses) > 10 and self.losses[-1] > best + rise):
            trainer.run_state.should_stop = True


def find_learning_rate(
    trainer: Trainer, model: Module, data: Any = None, *, low: float = 1e-7, high: float = 1.0, steps: int = 100
) -> LearningRates:
    """Train with a learning rate that rises exponentially until the loss diverges. Call it on all ranks.

    The weights are restored afterwards.

    Args:
        trainer: Gives the settings and the strategy.
        model: The Module, with automatic optimization.
        data: The training loader, or a DataModule.
        low: The first learning rate.
        high: The last learning rate.
        steps: The number of updates from `low` to `high`, at least 10.

    Returns:
        The `rates` that were tried, their smoothed `losses`, and a `suggestion` where the loss falls most steeply.

    Examples:
        >>> found = abreast.find_learning_rate(abreast.Trainer(seed=0), Regression(), loader, low=1e-4, steps=40)
        >>> 1e-3 < found.suggestion < 1
        True
    """
    require_count("steps", steps, 10)
    if not 0 < low < high:
        raise ConfigurationError(f"The rates must satisfy 0 < low < high, and are {low!r} and {high!r}.")
    if not getattr(model, "automatic_optimization", True):
        raise ConfigurationError("Under manual optimization there is no one loss to find a learning rate by.")
    sweep = _Sweep([low * (high / low) ** (step / (steps - 1)) for step in range(steps)])
    _run(trainer, sweep, model, data, max_steps=steps)
    return LearningRates(sweep.rates[: len(sweep.losses)], sweep.losses)


class _Measure(_Trial):
    peak = room = 0.0

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        reset_peak_memory(module.device)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        # Leave out the trial's backup of the weights.
        peak = peak_memory(module.device) - sum(v.nbytes for v in self._before if module.device.type == "cpu")
        room = memory_per_device(module.device, trainer.run_config.job.ranks_here)
        self.peak, least = trainer.require_session().comm.reduce_values([peak, -room], "max")
        self.room = -least * _MEMORY_SHARE


def find_batch_size(
    trainer: Trainer, model: Module, loader_for: Callable[[int], Iterable[Any]], *, memory_gb: float | None = None
) -> int:
    """Return the largest batch size that fits in memory, divides `global_batch_size`, and leaves no rank idle.

    Sizes are tried in rising order, and the search ends before the one that the measured peaks say would not fit. So no
    rank runs out of memory, which would end the job. Call it on all ranks.

    Args:
        trainer: Has the `global_batch_size` to keep.
        model: The Module.
        loader_for: Gives the training loader for a batch size.
        memory_gb: What each rank may use. By default, 85 % of its device's memory.
    """
    total, ranks = trainer.run_config.settings.global_batch_size, trainer.data_world_size
    if total is None:
        raise ConfigurationError("find_batch_size keeps the global batch, so give the Trainer a global_batch_size.")
    measured: list[tuple[int, float]] = []
    room = math.inf
    for size in (size for size in range(1, max(1, total // ranks) + 1) if total % size == 0):
        if len(measured) > 1 and _expected(size, *measured[-2:]) > room:
            break
        one_round = {"global_batch_size": None, "accumulate_grad_batches": None, "micro_batches_per_step": ranks}
        try:
            # The optimizer has its state only in the second step.
            _run(trainer, trial := _Measure(), model, loader_for(size), max_steps=2, **one_round)
        except TrainingError as error:
            if not (measured and trainer.world_size == 1 and error.__cause__ and is_out_of_memory(error.__cause__)):
                raise
            break
        room = trial.room if memory_gb is None else memory_gb * 1e9
        if trial.peak > room:
            if not measured:
                raise TrainingError(
                    f"A batch of 1 takes {in_words(trial.peak)}, and there are {in_words(room)}. See `abreast plan`."
                )
            break
        measured.append((size, trial.peak))
    return measured[-1][0]


def _expected(size: int, earlier: tuple[int, float], last: tuple[int, float]) -> float:
    return last[1] + max(0, last[1] - earlier[1]) / (last[0] - earlier[0]) * (size - last[0])
