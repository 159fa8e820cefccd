"""An update in which the user's `training_step` calls backward and steps the optimizers."""

import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.engine.base import Status, StepResult, TrainingSteps
from abreast.engine.exact.losses import finish_in_order
from abreast.engine.padding import filled
from abreast.engine.reduce.base import add_gradients, scale_gradients
from abreast.engine.updates import Updates
from abreast.errors import ConfigurationError, TrainingError, warn
from abreast.parallel.requests import ORDER_MAX, Decision, Kind, Request
from abreast.utils.optimizers import parameters_of, wrap_step
from abreast.utils.spans import span

if TYPE_CHECKING:
    from abreast.engine.torch_engine import TorchEngine

_BRANCH_ADVICE = "Ranks run different batches, so branch on self.global_step, not on batch_idx or the data."


@span("purpose", "the gradient reduction")
class ManualUpdates(Updates):
    """The ranks run one micro-batch each, side by side, and synchronise at every backward and every step.

    An idle rank runs a padding batch, copied from another rank, so that it also does whatever else the step does to the
    weights and schedulers. A rank that returns early takes the others' remaining steps with their gradients.
    """

    def __init__(self, engine: "TorchEngine", optimizers: list[Optimizer], update_size: int) -> None:
        super().__init__(engine, optimizers)
        data_size = engine.comm.topology.data_size
        if update_size > data_size:
            raise ConfigurationError(
                f"These settings put {update_size} micro-batches in a step on {data_size} data-parallel "
                "rank(s), but under manual optimization each training_step steps the optimizers itself, so a "
                "rank cannot accumulate. Write the loop with abreast.Session, where each optimizer has a "
                "forward_backward that accumulates (see 'Your own loop' in the manual), or use a larger loader batch."
            )
        # An exact run takes the same arithmetic steps in one process as in several.
        self._alone = engine.comm.topology.world_size == 1 and not engine.is_exact
        self._steps: TrainingSteps | None = None
        self._micro: MicroBatch | None = None
        self._losses: list[tuple[MicroBatch, Tensor]] = []
        self._statuses: set[Status] = set()
        self._latest_loss: Tensor | float | None = None
        self._normalizer = 1.0
        # In this round: whether this rank has a gradient that it has not stepped, and whether others then stepped.
        self._has_unstepped = self._left_a_step = False
        self._warned = False
        # The gradients as the latest reduction left them. Any other was made by this rank alone.
        self._shared: dict[Tensor, Tensor | None] = {}
        # Not through torch's step hooks, which an optimizer that wraps another may never call.
        for optimizer in optimizers:
            wrap_step(optimizer, engine.patches, partial(self._step, optimizer))
        if not self._alone:
            engine.negotiator.servers[Kind.GRADIENTS] = lambda _: self._add_gradients(None, {})
            engine.negotiator.servers[Kind.CLOSURE_LOSS] = self._serve_closure_loss
            engine.negotiator.servers[Kind.OPTIMIZER_STEP] = self._follow_step

    def run(self, update: GlobalBatch, steps: TrainingSteps) -> StepResult:
        engine = self.engine
        self.step, self._normalizer = update.step, self.loss_normalizer(update)
        (micro,) = filled(update, engine.comm)
        self._steps, self._micro, self._losses, self._statuses = steps, micro, [], set()
        self._latest_loss, self._has_unstepped, self._left_a_step = None, False, False
        self.is_in_manual_step = True
        with engine.negotiator.update("manual"):
            with engine.training_pass(micro):
                steps.run(micro)
            engine.finish_round()
        self._steps, self._micro, self.is_in_manual_step = None, None, False
        worst_first = (Status.NON_FINITE, Status.OVERFLOW, Status.STEPPED)
        status = next((status for status in worst_first if status in self._statuses), Status.EMPTY)
        left_a_step, *votes = engine.comm.reduce_values([self._left_a_step, *steps.votes()])
        engine.after_reduction()
        if left_a_step and not self._warned:
            self._warned = True
            warn(
                f"At step {self.step}, a rank called manual_backward and returned, while another went "
                "on to step the optimizer. All have taken that step, so this is not the run of one process. "
                f"{_BRANCH_ADVICE}"
            )
        return StepResult(status, votes, self._latest_loss, self._losses)

    def manual_backward(self, loss: Tensor, **options: Any) -> None:
        if self._micro is None:
            raise ConfigurationError("manual_backward can only be called in training_step.")
        if self._micro.weight > 0:
            self._losses.append((self._micro, loss.detach().float().mean()))
        self._has_unstepped = True
        self._add_gradients(loss, options)

    @property
    def _share(self) -> float:
        """This rank's weight. A rank that has returned early counts as having skipped its batch."""
        if self._micro is None or self.engine.negotiator.finishing:
            return 0.0
        return self._micro.weight / self._normalizer

    def _add_gradients(self, loss: Tensor | None, options: dict[str, Any]) -> None:
        """Add the gradient of all ranks' weighted mean loss to `.grad`. With no `loss`, serve the others."""
        engine, gradients = self.engine, self.engine.gradients
        share, loss_scale = self._share, engine.precision.loss_scale.value
        if loss is not None:
            engine.negotiator.negotiate(Request(Kind.GRADIENTS))
        # The reduction reuses the memory of the gradients that there are.
        earlier = {p: p.grad if self._alone else p.grad.clone() for p in gradients.parameters if p.grad is not None}
        self._shared = {}
        gradients.clear()
        own_loss = None
        if loss is not None and share:
            with engine.precision.backward_context():
                gradients.backward(loss * (share * loss_scale), final=engine.may_overlap, **options)
            own_loss = loss.detach().float().mean()
        if not engine.may_overlap:
            engine.negotiator.negotiate(Request(Kind.BACKWARD_DONE))
        total_loss, total = self._reduce(own_loss, share, loss_scale)
        if total:
            self._latest_loss = total_loss / total
        add_gradients(earlier)
        self._note_shared()

    def _reduce(self, loss: Tensor | None, share: float, loss_scale: float) -> tuple[Tensor | float, float]:
        gradients, comm = self.engine.gradients, self.engine.comm
        if self.engine.is_exact:
            gradients.end_round()
            total_loss, (total,) = finish_in_order(gradients, [(share, loss)], [], comm)
        else:
            total_loss, (total,) = gradients.finish(
                None if loss is None else loss * share, [share * comm.topology.reports]
            )
        if total:
            self.note_total(total * self._normalizer)
            scale_gradients(gradients.parameters, 1 / (total * loss_scale))
        return total_loss, total

    def _note_shared(self) -> None:
        if not self._alone:
            self.engine.gradients.touched = False
            self._shared = {parameter: parameter.grad for parameter in self.engine.gradients.parameters}

    def _step(self, optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._steps is None or self.engine.negotiator.finishing:
            return step(*args, **kwargs)
        if args and callable(args[0]):
            return step(self._global_closure(optimizer, args[0]), *args[1:], **kwargs)
        if kwargs.get("closure") is not None:
            return step(*args, **kwargs | {"closure": self._global_closure(optimizer, kwargs["closure"])})
        self._negotiate_step(optimizer)
        return step(*args, **kwargs)

    def _global_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run_closure() -> Any:
            loss = closure()
            if loss is not None and not self._alone:
                # A line search must see the same loss on every rank.
                self.engine.negotiator.negotiate(Request(Kind.CLOSURE_LOSS))
                value = float(loss.detach() if isinstance(loss, Tensor) else loss)
                total, share = self._sum_closure_losses(value * self._share if self._share else 0, self._share)
                loss = torch.tensor(total / (share or 1), dtype=torch.float64)
            self._negotiate_step(optimizer)
            return loss

        return run_closure

    def _serve_closure_loss(self, _: Decision) -> None:
        self._sum_closure_losses(0, 0)

    def _sum_closure_losses(self, weighted: float, share: float) -> list[float]:
        if self.engine.is_exact:
            return [self.sum_on_host([weighted]), self.sum_on_host([share])]
        return self.engine.comm.reduce_values([weighted, share])

    def _negotiate_step(self, optimizer: Optimizer) -> None:
        decision = None
        if not self._alone:
            gradients = self.engine.gradients
            own_work = gradients.touched or any(
                p.grad is not None and p.grad is not self._shared.get(p) for p in parameters_of(optimizer)
            )
            decision = self.engine.negotiator.negotiate(self._step_request(optimizer), flag=own_work)
        self._has_unstepped = False
        self._prepare_step(optimizer, decision)

    def _follow_step(self, decision: Decision) -> None:
        optimizer = self.optimizers[decision.request.subject]
        _require_same_step(decision.request, decision.rival)
        _require_same_step(decision.request, self._step_request(optimizer))
        self._left_a_step = self._has_unstepped
        self._prepare_step(optimizer, decision)
        optimizer.step()

    def _prepare_step(self, optimizer: Optimizer, decision: Decision | None) -> None:
        assert self._steps is not None
        if decision is not None:
            _require_same_step(decision.request, decision.rival)
            # After a plain `loss.backward()`, or for a rank that has missed the others' `zero_grad` and clipping.
            if decision.anyone_flagged or decision.anyone_finished:
                self._average_gradients()
        self.engine.gradients.prepare_step()
        self._steps.before_optimizer_step(optimizer)
        parameters = parameters_of(optimizer)
        status = self.check_and_clip(parameters, self._latest_loss, self.engine.settings.gradient_clip_val)
        self._statuses.add(status)
        if status is not Status.STEPPED:
            # The step itself cannot be called off, but it leaves a parameter with no gradient alone.
            for parameter in parameters:
                parameter.grad = None

    def _average_gradients(self) -> None:
        if not self.engine.gradients.replicated:
            raise TrainingError(
                "With sharded weights, gradients must come from self.manual_backward, and no rank may return "
                f"from training_step before the others' optimizer steps. {_BRANCH_ADVICE}"
            )
        if self._share:
            scale_gradients(self.engine.gradients.parameters, self._share)
        else:
            self.engine.gradients.clear()
        self._reduce(None, self._share, loss_scale=1.0)
        self._note_shared()

    def _step_request(self, optimizer: Optimizer) -> Request:
        rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float)]
        summary = zlib.crc32(struct.pack(f"{len(rates)}d", *rates)) & ORDER_MAX
        return Request(Kind.OPTIMIZER_STEP, summary, self.optimizers.index(optimizer))


def _require_same_step(one: Request, other: Request) -> None:
    if one.subject != other.subject:
        first, second = sorted((one.subject, other.subject))
        raise TrainingError(
            f"One rank steps optimizer {first} while another steps optimizer {second}. {_BRANCH_ADVICE}"
        )
    if one != other:
        raise TrainingError(
            f"The ranks have different learning rates for optimizer {one.subject}: some have stepped a "
            f"scheduler more often. {_BRANCH_ADVICE}"
        )
