"""Handing gradients to ZeRO in one fixed order, whichever parameters each rank used.

ZeRO fills its buckets as gradients arrive, so ranks that took different branches would sum unrelated numbers or
wait for ever. Its hooks are replaced by these, which keep a gradient back until its turn and send zeros for one
that does not come.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._compat.deepspeed import (
    gradient_fragment,
    gradient_partition,
    master_fragment,
    master_partition,
    remove_gradient_hooks,
    wrap_bucket_reduction,
)
from abreast.errors import TrainingError
from abreast.parallel.gather_discovery import Gathers
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.requests import Kind, Request
from abreast.parallel.zero3 import Piece, piece_within, shape_of
from abreast.utils.patching import Patches
from abreast.utils.spans import span

# How torch's operators complain of a partitioned weight, which has no elements.
_EMPTY_WEIGHT = re.compile(r"\(0\)|\[0\]|x0\b|must be a matrix")


@span("purpose", "the gradient reduction")
class GradientFeeder:
    def __init__(
        self,
        engine: Any,
        parameters: list[Tensor],
        negotiator: CollectiveNegotiator,
        gathers: Gathers,
        patches: Patches,
    ) -> None:
        """`parameters` come in the model's order, whose reverse foretells backward's."""
        self._engine = engine
        self._zero = zero = engine.optimizer
        self._stage: int = engine.zero_optimization_stage()
        self._negotiator, self._gathers = negotiator, gathers
        self._order = parameters[::-1]
        self._done: set[Tensor] = set()
        self._sending = False
        self._pending: dict[Tensor, Tensor] = {}
        self._absent: set[Tensor] = set()
        self._expects_absences = True
        self.used: set[Tensor] = set()
        remove_gradient_hooks(zero)
        self._handles = [parameter.register_post_accumulate_grad_hook(self._take) for parameter in parameters]
        self._feed: dict[Tensor, Callable[[], None]]
        if self._stage == 3:
            self._feed = {p: partial(zero.reduce_ready_partitions_and_remove_grads, p) for p in parameters}
        else:
            groups = enumerate(zero.bit16_groups)
            self._feed = {p: partial(zero.process_gradients, p, index) for index, group in groups for p in group}
        wrap_bucket_reduction(patches.wrap, zero, self._stage, self._in_turn)
        patches.wrap(engine, "allreduce_gradients", self._send_the_rest)

    def backward(self, loss: Tensor | None, *, last: bool) -> None:
        """Every rank calls this for every round of an update, with or without a loss."""
        self._gathers.before_backward()
        if loss is None:
            loss = self._engine(lambda: torch.zeros((), device=self._engine.device, requires_grad=True).clone())
        assert loss is not None
        self._absent = self._not_reached_by(loss) if self._expects_absences and self._stage > 1 else set()
        # Stage 1 reduces once, after the last round.
        self._sending, self._done = last or self._stage > 1, set()
        self._engine.set_gradient_accumulation_boundary(last)
        try:
            self._engine.backward(loss, scale_wrt_gas=False)
        except RuntimeError as error:
            if self._stage < 3 or not _EMPTY_WEIGHT.search(str(error)):
                raise
            raise TrainingError(
                "The backward pass needs a weight that stage 3 has released. Use stage 2; or strategy='fsdp' for a "
                "gradient penalty, and the optimizer's weight_decay for a penalty on self.parameters()."
            ) from error
        finally:
            self._sending = False

    def master_of(self, parameter: Any) -> Piece:
        """This rank's piece of the float32 weights that ZeRO's step copies into the model."""
        if self._stage == 3:
            return piece_within(parameter, master_partition(self._zero, parameter))
        return Piece(*master_fragment(self._zero, parameter))

    def gradient_of(self, parameter: Any) -> Tensor:
        """The mean over the ranks, for a piece that is not empty."""
        if self._stage == 3:
            return piece_within(parameter, gradient_partition(self._zero, parameter)).values
        return gradient_fragment(parameter)

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._pending.clear()

    def _take(self, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if self._sending and parameter in self._done:
            raise TrainingError(
                "A parameter got a second gradient after ZeRO had reduced its first. Reentrant checkpointing of a "
                "shared layer does that: pass use_reentrant=False, or use Trainer(activation_checkpointing=True)."
            )
        self.used.add(parameter)
        self._pending[parameter] = self._pending[parameter].add_(gradient) if parameter in self._pending else gradient
        # At stage 1, earlier rounds have left gradients here to which this round may still add.
        while self._sending and self._stage > 1 and len(self._done) < len(self._order):
            if (due := self._order[len(self._done)]) not in self._pending and due not in self._absent:
                break
            self._send_next()

    def _send_next(self) -> None:
        parameter = self._order[len(self._done)]
        self._done.add(parameter)
        gradient = self._pending.pop(parameter, None)
        if gradient is None:
            self._expects_absences = True
            gradient = torch.zeros(shape_of(parameter), dtype=parameter.dtype, device=self._engine.device)
        # In two steps, since at stage 3 the parameter may be empty again.
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = gradient.contiguous()
        self._feed[parameter]()

    def _send_the_rest(self, finish: Callable[..., None], *args: Any) -> None:
        while self._sending and len(self._done) < len(self._order):
            self._send_next()
        finish(*args)

    def _in_turn(self, reduce: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # All ranks come to the same reductions, but some may first need others' help with a gather or a BatchNorm.
        self._gathers.before_blocking_reduction()
        if self._negotiator.servers:
            self._negotiator.negotiate(Request(Kind.GRADIENTS))
        reduce(*args, **kwargs)

    def _not_reached_by(self, loss: Tensor) -> set[Tensor]:
        """The parameters that the loss does not depend on.

        Without knowing them, one unused parameter would delay every later gradient, which would stay unsharded on each
        rank.
        """
        self._expects_absences = False
        absent, nodes, seen = set(self._order), [loss.grad_fn], set()
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node not in seen:
                if "Checkpoint" in type(node).__name__:
                    # Reentrant checkpointing hides its part of the graph.
                    return set()
                seen.add(node)
                absent.discard(getattr(node, "variable", None))
                nodes += (earlier for earlier, _ in node.next_functions)
        return absent
