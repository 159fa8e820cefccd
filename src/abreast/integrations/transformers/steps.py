"""A training micro-batch: the Trainer's own `training_step`, with its call of backward left to the engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast._compat.huggingface_trainer import Trainer, TrainerInternals
from abreast.data.batch import GlobalBatch
from abreast.errors import ConfigurationError
from abreast.integrations.lists import GrowingLists
from abreast.integrations.messages import exchange
from abreast.integrations.run import Run
from abreast.integrations.transformers.side_metrics import SideMetrics
from abreast.session import Step
from abreast.utils.patching import Patches


class Tally(NamedTuple):
    """What one micro-batch adds to the Trainer's counts."""

    place: int
    loss: Tensor
    operations: float
    tokens: int
    side_metrics: Any
    # The arguments of the step's own calls of `log`.
    logs: list[tuple[Any, ...]]


class TrainingStep(Step):
    """The update's gradient is the sum of what the steps pass to backward, as under the library's own loop."""

    name = "training_step"

    def __init__(self, trainer: Trainer, run: Run, side_metrics: SideMetrics) -> None:
        super().__init__(self._run, lambda batch: 1)
        self._trainer, self._session, self._side_metrics = trainer, run.session, side_metrics
        self._internals, self._no_gradients = TrainerInternals(trainer), _GradientsNotYetThere(trainer)
        self._size, self._last, self._item_count = 1, 0, None
        self._tallies: list[Tally] = []
        self.lists = GrowingLists(lambda: [trainer], "log", run.session.comm)
        # Only a subclass's steps append to lists of their own.
        self.collects = not run.is_alone and not type(trainer).__module__.startswith(("transformers.", "trl."))

    def start_update(self, batch: GlobalBatch, size: int, last: int) -> None:
        """A collective. `size` counts the micro-batches of all ranks, and `last` is the index of the last of them."""
        trainer, own, comm = self._trainer, batch.micro_batches, self._session.comm
        samples, count = trainer.get_batch_samples(iter([micro.batch for micro in own]), len(own), trainer.args.device)
        for micro, sample in zip(own, samples, strict=True):
            micro.batch = sample
        if comm.topology.data_size > 1 or comm.topology.slice_count > 1:
            is_counted = comm.topology.reports and count is not None
            total, ranks = comm.reduce_values([float(count) if is_counted else 0, is_counted])
            count = torch.tensor(total, device=trainer.args.device) if ranks else None
        # Ranks that each run a slice of a micro-batch count as micro-batches, since the engine averages them.
        self._size, self._last, self._item_count = size * comm.topology.slice_count, last, count
        trainer.current_gradient_accumulation_steps = self._size

    def end_update(self) -> list[Tally]:
        """A collective. Those of all ranks, in order."""
        own, self._tallies, comm = self._tallies, [], self._session.comm
        shares = exchange(comm, own if comm.topology.reports else [])
        return sorted((tally for share in shares for tally in share), key=lambda tally: tally.place)

    def transfer(self, batch: Any, index: int, to_device: Callable[[Any], Any]) -> Any:
        return to_device(batch) if isinstance(batch, Mapping) else batch

    def _run(self, batch: Any, index: int) -> Tensor:
        trainer, losses, state = self._trainer, list[Tensor](), self._trainer.state
        logs: list[tuple[Any, ...]] = []
        if self.collects:
            self.lists.start_batch()
        with ExitStack() as stack:

            def keep(loss: Tensor, **options: Any) -> None:
                if not losses:
                    stack.enter_context(self._no_gradients)
                losses.append(loss)

            patches = stack.enter_context(closing(Patches()))
            patches.set(trainer.accelerator, "backward", keep)
            patches.set(trainer, "log", lambda *args, **options: logs.append((args, options)))
            # Accelerate has put autocast around the model's forward, and nothing else, as the script expects.
            stack.enter_context(torch.autocast(self._session.comm.device.type, enabled=False))
            side_metrics = stack.enter_context(self._side_metrics.of_batch(index))
            self._internals.set_sync_gradients(index == self._last)
            returned = trainer.training_step(trainer.model, batch, self._item_count)
        if self.collects:
            self.lists.end_batch((state.global_step, index), counts=not self._session.metric_logger.is_suspended)
        if not losses:
            raise ConfigurationError(
                f"{type(trainer).__name__}.training_step has not called self.accelerator.backward(loss), so its "
                "gradient would not be summed over the ranks. Call that in place of loss.backward()."
            )
        if not self._session.metric_logger.is_suspended:
            before = state.num_input_tokens_seen
            self._internals.count_tokens(batch)
            tokens, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
            operations = float(trainer.floating_point_ops(batch))
            self._tallies.append(Tally(index, returned.detach(), operations, tokens, side_metrics, logs))
        # The engine takes the mean over the micro-batches.
        total = sum(losses[1:], losses[0])
        return total if self._size == 1 else total * self._size


class _GradientsNotYetThere(TorchFunctionMode):
    """For the rest of a `training_step` after its call of backward."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._name = type(trainer).__name__

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__self__", None) is Tensor.grad:
            raise ConfigurationError(
                f"{self._name}.training_step reads gradients after backward, but Abreast runs backward once the step "
                "has returned. Use torch.autograd.grad in the step, or a callback's on_pre_optimizer_step."
            )
        return function(*args, **kwargs or {})
