"""An update whose backward passes and optimizer step the engine takes itself."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.distributed.ordered_sum import exact_sum, in_slots
from abreast.engine.base import Status, StepResult, TrainingSteps
from abreast.engine.exact.losses import finish_in_order
from abreast.engine.reduce.base import Factor, add_gradients, scale_gradients
from abreast.errors import ConfigurationError, TrainingError, listed, warn
from abreast.utils.optimizers import needs_closure, parameters_of
from abreast.utils.spans import span

if TYPE_CHECKING:
    from abreast.engine.torch_engine import TorchEngine


@span("purpose", "the gradient reduction")
class Updates:
    """What automatic and manual optimization share: weighting, and the checks before an optimizer step."""

    is_in_manual_step = False

    def __init__(self, engine: "TorchEngine", optimizers: list[Optimizer]) -> None:
        self.engine = engine
        self.optimizers = optimizers
        # Of the latest update, for messages.
        self.step = 0

    def run(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        raise NotImplementedError

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        raise NotImplementedError

    def loss_normalizer(self, update: GlobalBatch) -> float:
        """What weights are divided by before backward, so that gradients keep their usual size.

        The true total is known only after the reduction, and is corrected for then. Until then the ranks use
        a power of two near the previous total: it needs no message, and being exact it leaves no trace.
        """
        engine, own = self.engine, sum([micro.weight for micro in update.micro_batches])
        if engine.comm.topology.world_size == 1 and not engine.is_exact:
            return own or 1.0
        if engine.loss_normalizer is None:
            engine.loss_normalizer = 1.0
            self.note_total(self.sum_on_host([micro.weight if micro else 0.0 for micro in update.slots]))
        return engine.loss_normalizer

    def sum_on_host(self, own: list[float]) -> float:
        """The sum over all ranks of one number for each round."""
        comm = self.engine.comm
        if self.engine.is_exact:
            return exact_sum(comm.reduce_values(in_slots(own, comm)))
        return comm.reduce_values([sum(own) * comm.topology.reports])[0]

    def note_total(self, weight: float) -> None:
        if weight > 0:
            self.engine.loss_normalizer = 2.0 ** round(math.log2(weight))

    def check_and_clip(
        self, parameters: Sequence[Tensor], loss: Tensor | float | None, limit: float | None, factor: float = 1.0
    ) -> Status:
        """The gradients are still to be multiplied by `factor`, which is done in the same pass as clipping."""
        engine = self.engine
        self._before_the_norm(parameters)
        known, engine.gradients.summed_norm = engine.gradients.summed_norm, None
        norm = engine.gradient_norm = (engine.gradients.norm(parameters) if known is None else known) * factor
        if not math.isfinite(norm):
            # No scale is small enough for a loss that is itself NaN.
            loss_is_finite = loss is None or math.isfinite(loss)
            return Status.OVERFLOW if loss_is_finite and engine.precision.loss_scale.back_off() else Status.NON_FINITE
        engine.precision.loss_scale.note_good_step()
        scale_gradients(parameters, factor if limit is None else factor * min(1.0, limit / (norm + 1e-6)))
        return Status.STEPPED

    def _before_the_norm(self, parameters: Sequence[Tensor]) -> None:
        self.engine.gradients.prepare_step()
        if self.engine.strict:
            self._require_used(parameters)

    def _require_used(self, parameters: Sequence[Tensor]) -> None:
        unused = self.engine.gradients.unused(parameters)
        if unused:
            names = {id(parameter): name for name, parameter in self.engine.module.named_parameters()}
            named = (names.get(id(p), f"a parameter of shape {tuple(p.shape)} outside the Module") for p in unused)
            raise TrainingError(
                f"find_unused_parameters is False, but no rank used these parameters at step "
                f"{self.step}: {listed(named, 20)}. Freeze or remove them, or leave "
                "find_unused_parameters unset, which allows unused parameters at no cost."
            )


@span("purpose", "the gradient reduction")
class AutomaticUpdates(Updates):
    """Steps every optimizer on the gradient of the update's weighted mean loss."""

    def __init__(self, engine: "TorchEngine", optimizers: list[Optimizer]) -> None:
        super().__init__(engine, optimizers)
        self._checked_for_gradients = False
        for optimizer in optimizers:
            if needs_closure(optimizer):
                raise ConfigurationError(
                    f"{type(optimizer).__name__} runs the model itself, through a closure. Set "
                    "automatic_optimization = False and call optimizer.step(closure) in training_step."
                )

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        raise ConfigurationError(
            "manual_backward is for manual optimization. Set automatic_optimization = False on the Module, "
            "or return the loss from training_step."
        )

    def run(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        result, factor = self._sum_gradients(update, steps)
        if result.status is not Status.EMPTY:
            factor = self._show_gradients(self.optimizers, steps, factor)
            limit = self.engine.settings.gradient_clip_val
            self._step(self.optimizers, self.engine.gradients.parameters, result, factor, limit)
        return result

    def forward_backward(self, update: GlobalBatch, steps: TrainingSteps, *, accumulate: bool) -> StepResult:
        parameters = self.engine.gradients.parameters
        # Copied, since the reduction reuses the memory of the gradients that there are.
        earlier = {parameter: parameter.grad.clone() for parameter in parameters if parameter.grad is not None}
        if earlier and not accumulate:
            raise stray_backward()
        result, factor = self._sum_gradients(update, steps)
        scale_gradients(parameters, factor)
        add_gradients(earlier)
        self.engine.gradients.summed_norm = None
        return result

    def optimizer_step(
        self, optimizers: Sequence[Optimizer], steps: TrainingSteps, loss: Tensor | float, limit: float | None
    ) -> StepResult:
        are_all = len(optimizers) == len(self.optimizers)
        parameters = self.engine.gradients.parameters if are_all else parameters_of(*optimizers)
        result = StepResult(Status.STEPPED, [], loss)
        self._step(optimizers, parameters, result, self._show_gradients(optimizers, steps, 1.0), limit)
        for parameter in parameters:
            parameter.grad = None
        return result

    def _sum_gradients(self, update: GlobalBatch, steps: TrainingSteps) -> tuple[StepResult, Factor]:
        """Run the passes and the reduction. The gradients are still to be multiplied by the factor."""
        engine, gradients = self.engine, self.engine.gradients
        normalizer, loss_scale = self.loss_normalizer(update), engine.precision.loss_scale.factor
        self.step = update.step
        gradients.clear()
        with engine.negotiator.update(("train", len(update.slots))):
            losses = self._run_passes(update, steps, loss_scale / normalizer)
            if not gradients.ends_negotiation:
                engine.negotiator.end_update()
            if engine.is_exact:
                by_micro = {id(micro): (micro.weight / normalizer, loss) for micro, loss in losses}
                terms = [by_micro.get(id(micro), (0.0, None)) for micro in update.slots]
                total_loss, (share, *votes) = finish_in_order(gradients, terms, steps.votes(), engine.comm)
            else:
                own_loss, own_share = _sum_losses(losses if engine.comm.topology.reports else [], normalizer)
                total_loss, (share, *votes) = gradients.finish(own_loss, [own_share, *steps.votes()])
        engine.after_reduction()
        if share == 0:
            return StepResult(Status.EMPTY, votes), 1.0
        self.note_total(share * normalizer)
        mean_loss = engine.loss = total_loss if share == 1 else total_loss / share
        return StepResult(Status.STEPPED, votes, mean_loss, losses, weight=share * normalizer), 1 / (share * loss_scale)

    def _step(
        self,
        optimizers: Sequence[Optimizer],
        parameters: Sequence[Tensor],
        result: StepResult,
        factor: Factor,
        limit: float | None,
    ) -> None:
        """Clip and step, unless the gradient is not finite. Notes in `result` which it was."""
        if self.engine.judges_on_device:
            self._step_unless_non_finite(optimizers, parameters, result, factor, limit)
            return
        assert not isinstance(factor, Tensor)
        result.status = self.check_and_clip(parameters, result.loss, limit, factor)
        if result.status is Status.STEPPED:
            for optimizer in optimizers:
                self.engine.fusion.step(optimizer)

    def _run_passes(self, update: GlobalBatch, steps: TrainingSteps, factor: Factor) -> list[tuple[MicroBatch, Tensor]]:
        engine = self.engine
        last = next(reversed(update.micro_batches), None)
        losses = []
        for micro in update.slots:
            if micro is not None:
                with engine.training_pass(micro):
                    loss = steps.run(micro)
                    # A batch of weight 0, for example with no tokens to predict, has a loss of 0/0.
                    if loss is not None and micro.weight > 0:
                        losses.append((micro, loss.detach().reshape(()) if loss.ndim else loss.detach()))
                        engine.gathers.before_backward()
                        with engine.precision.default_dtype():
                            self._backward(loss, micro.weight * factor, final=micro is last and engine.may_overlap)
            engine.finish_round()
            if engine.is_exact:
                engine.gradients.end_round()
                steps.end_round()
        return losses

    def _backward(self, loss: Tensor, scale: Factor, *, final: bool) -> None:
        if isinstance(scale, Tensor):
            self.engine.gradients.backward(loss * scale, final=final)
        elif math.isclose(scale, 1, rel_tol=1e-15):
            self.engine.gradients.backward(loss, final=final)
        elif loss.is_cpu and type(loss) is Tensor and loss.dtype.itemsize >= 4:
            # As backward's first gradient it costs no node in the graph.
            self.engine.gradients.backward(loss, final=final, gradient=torch.full_like(loss, scale))
        else:
            self.engine.gradients.backward(loss * scale, final=final)

    def _show_gradients(self, optimizers: Sequence[Optimizer], steps: TrainingSteps, factor: Factor) -> Factor:
        """To the hooks. Returns what is left of `factor`, which need not be applied while nobody looks."""
        parameters = self.engine.gradients.parameters
        if not self._checked_for_gradients:
            self._checked_for_gradients = True
            if (
                len(self.engine.gradients.unused(parameters)) == sum(p.requires_grad for p in parameters)
                and not self.engine.strict
            ):
                warn(
                    "The first loss gave no parameter of the optimizer a gradient. Check that it is not "
                    "detached, and that the optimizer is given the parameters that the step uses."
                )
        if steps.reads_gradients:
            scale_gradients(parameters, factor)
        self.engine.shows_gradients = True
        for optimizer in optimizers:
            # The call also seeds optimizers that add noise. Adam, AdamW and SGD add none.
            if steps.reads_gradients or type(optimizer) not in (Adam, AdamW, SGD):
                steps.before_optimizer_step(optimizer)
                self.engine.gradients.summed_norm = None
        self.engine.shows_gradients = False
        return 1.0 if steps.reads_gradients else factor

    def _step_unless_non_finite(
        self,
        optimizers: Sequence[Optimizer],
        parameters: Sequence[Tensor],
        result: StepResult,
        factor: Factor,
        limit: float | None,
    ) -> None:
        """`_step` with no wait for the device, so `result` gets tensors."""
        engine, loss_scale = self.engine, self.engine.precision.loss_scale
        self._before_the_norm(parameters)
        norm = engine.gradient_norm = (engine.gradients.norm_on_device(parameters, engine.device) * factor).float()
        scale_gradients(parameters, factor if limit is None else factor * (limit / (norm + 1e-6)).clamp(max=1.0))
        result.dropped = skipped = ~norm.isfinite()
        for optimizer in optimizers:
            # As torch's GradScaler tells a fused optimizer to leave the weights and its state alone.
            vars(optimizer)["found_inf"] = skipped.float()
            try:
                optimizer.step()
            finally:
                del vars(optimizer)["found_inf"]
        if not loss_scale.is_fixed:
            assert result.loss is not None
            result.overflowed = loss_scale.judge_on_device(~skipped, (torch.zeros_like(norm) + result.loss).isfinite())
            result.dropped = skipped & ~result.overflowed


def _sum_losses(losses: list[tuple[MicroBatch, Tensor]], normalizer: float) -> tuple[Tensor | float | None, float]:
    """The sum of the weighted losses, and that of their weights."""
    total_share = 0.0
    total: Tensor | float | None = None
    for micro, loss in losses:
        share = micro.weight / normalizer
        weighted = loss.item() * share if loss.is_cpu else loss if share == 1 else loss.float() * share
        total_share, total = total_share + share, weighted if total is None else total + weighted
    return total, total_share


def stray_backward() -> TrainingError:
    return TrainingError(
        "The model gets gradients from a backward() of your own, which would not be weighted or summed over the ranks "
        "as they should. Return that loss from the function that forward_backward is given, and leave backward to it."
    )
