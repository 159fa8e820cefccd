"""An update under ZeRO.

DeepSpeed reduces the gradients, keeps the float32 weights, and all-gathers them after the step. The step itself is
taken by the user's optimizer on this rank's piece of each parameter, not on ZeRO's flat buffer. So state stays with its
parameter, and a parameter that no rank used is left alone.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.backends.deepspeed.gradient_feeder import GradientFeeder
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.engine.base import StepResult, TrainingSteps
from abreast.engine.reduce.base import Factor, Gradients, add_gradients, squared_norm, values_of
from abreast.engine.updates import AutomaticUpdates
from abreast.parallel.negotiator import CollectiveNegotiator, Writes
from abreast.parallel.optimizers.references import replace_tensors
from abreast.utils.spans import span

if TYPE_CHECKING:
    from abreast.backends.deepspeed.engine import DeepSpeedEngine


class AlreadyStepped(Optimizer):
    """What DeepSpeed is given as the optimizer."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        pass


def give_pieces(optimizer: Optimizer, pieces: dict[Tensor, Tensor], *, elementwise: bool) -> None:
    """An optimizer that is not elementwise will get full parameters for each step, and keeps its state full."""
    for group in optimizer.param_groups if elementwise else ():
        for parameter in filter(pieces.__contains__, group["params"]):
            state, piece = optimizer.state.pop(parameter, None), pieces[parameter]
            # Adagrad makes its state when it is built.
            if state and "sum" in state and piece.numel():
                optimizer.state[piece] = state | {"sum": torch.full_like(piece, group["initial_accumulator_value"])}
    replace_tensors(optimizer, {id(parameter): piece for parameter, piece in pieces.items()})


@span("purpose", "the gradient reduction")
class PieceGradients(Gradients):
    replicated = has_norm_on_device = False
    ends_negotiation = True

    def __init__(
        self, pieces: dict[Tensor, Tensor], feeder: GradientFeeder, negotiator: CollectiveNegotiator, writes: Writes
    ) -> None:
        super().__init__(list(pieces.values()))
        self._pieces = pieces
        self._feeder = feeder
        self._negotiator, self._comm = negotiator, negotiator.peers
        self._writes = writes
        self._unused: list[Tensor] = []

    def clear(self) -> None:
        super().clear()
        self._feeder.used.clear()

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        if self._comm.device.type == "cuda" and any(piece.is_cpu for piece in self.parameters):
            # ZeRO copies offloaded gradients to the host without blocking, and waits for them only in its own step.
            torch.cuda.synchronize(self._comm.device)
        for parameter, piece in self._pieces.items():
            if len(piece):
                piece.grad = self._feeder.gradient_of(parameter)[: len(piece)].to(piece)

        def own() -> list[float]:
            # A parameter that no rank has used has zeros, which add nothing to the norm.
            squares = squared_norm(values_of(self.parameters))
            used = [parameter in self._feeder.used for parameter in self._pieces]
            return [0.0 if loss is None else float(loss), squares, self._writes.are_pending(), *numbers, *used]

        total, squares, written, *message = self._negotiator.end_update(own)
        if written:
            self._writes.share()
        self.summed_norm, self._unused = math.sqrt(squares), []
        for (parameter, piece), used in zip(self._pieces.items(), message[len(numbers) :], strict=True):
            if not used:
                piece.grad = None
                self._unused += [parameter] if parameter.requires_grad else []
        return total, message[: len(numbers)]

    def unused(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return self._unused

    def norm(self, parameters: Sequence[Tensor]) -> float:
        return math.sqrt(self._comm.reduce_values([squared_norm(values_of(parameters))])[0])


@span("purpose", "the gradient reduction")
class ZeroUpdates(AutomaticUpdates):
    engine: "DeepSpeedEngine"

    # Whether ZeRO's buffers hold the gradients of a backward pass.
    has_gradients = False

    def run(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        result = super().run(update, steps)
        # After a dropped update too, since this is what empties ZeRO's buffers.
        self._step_zero()
        return result

    def optimizer_step(
        self, optimizers: Sequence[Optimizer], steps: TrainingSteps, loss: Tensor | float, limit: float | None
    ) -> StepResult:
        engine = self.engine
        result = super().optimizer_step(optimizers, steps, loss, limit)
        of_others = {piece: piece.grad.clone() for piece in engine.gradients.parameters if piece.grad is not None}
        if not self.has_gradients:
            # A second optimizer steps on one backward pass, and ZeRO spreads weights only after a pass of its own.
            engine.feeder.backward(None, last=True)
            engine.finish_round()
        self._step_zero()
        add_gradients(of_others)
        return result

    def _sum_gradients(self, update: GlobalBatch, steps: TrainingSteps) -> tuple[StepResult, Factor]:
        if self.has_gradients:
            self._step_zero()
        summed = super()._sum_gradients(update, steps)
        self.has_gradients = True
        return summed

    def _step_zero(self) -> None:
        """Copy the float32 pieces into the model on all ranks, and empty the gradient buffers."""
        self.engine.gradients.clear()
        self.engine.state.rebind_pieces()
        # At stage 3 it gathers the small weights that stay whole.
        with self.engine.negotiator.agreed():
            self.engine.wrapped.step()
        self.has_gradients = False

    def _run_passes(self, update: GlobalBatch, steps: TrainingSteps, factor: Factor) -> list[tuple[MicroBatch, Tensor]]:
        engine = self.engine
        losses = []
        for number, micro in enumerate(update.slots, start=1):
            last = number == len(update.slots)
            if micro is None:
                engine.feeder.backward(None, last=last)
            else:
                with engine.training_pass(micro):
                    loss, scaled = steps.run(micro), None
                    if loss is not None and micro.weight > 0:
                        losses.append((micro, loss.detach().reshape(())))
                        # ZeRO averages over the ranks, and the weights are shares of the mean already.
                        scale = micro.weight * factor * engine.comm.topology.world_size
                        scaled = (loss.float() * scale).reshape(()) if loss.requires_grad else None
                    with engine.precision.default_dtype():
                        engine.feeder.backward(scaled, last=last)
            engine.finish_round()
        return losses
