"""Gradients that are summed in the order of the micro-batches, on any number of ranks."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.distributed.local import LocalCommunicator
from abreast.distributed.ordered_sum import OrderedSum, identity_of
from abreast.engine.exact.norm import exact_norm
from abreast.engine.reduce.base import Gradients, values_of
from abreast.engine.reduce.buckets import Bucket, Bucketing, plan_buckets
from abreast.utils.spans import span


class _OrderedBucket(Bucket):
    # Some kernels choose their order of summation by a tensor's address.
    alignment = 128

    def __init__(self, index: int, parameters: dict[int, Tensor], comm: Communicator) -> None:
        size = sum(self.room_for(parameter) for parameter in parameters.values())
        super().__init__(index, parameters, spare=-size % comm.topology.world_size)
        self.no_gradient = identity_of(self.buffer.dtype)
        self.sum = OrderedSum(comm)
        # The parameters that got more gradient after the bucket had been sent, as a reentrant checkpoint may cause.
        self.late: set[int] = set()


class _Round(NamedTuple):
    """A round that has been sent, and is yet to be added."""

    # The gradients that are not in the buckets as they were sent.
    left: dict[int, Tensor]
    # Summed over the ranks once `wait` has returned: whether any gradient has no bucket, and which buckets were late.
    flags: Tensor
    wait: Callable[[], None]


@span("purpose", "the gradient reduction")
class OrderedGradients(Gradients):
    """Each pass starts from no gradient, and each round's gradients are added to the sum in rank order.

    Buckets are sent while backward runs. They are added when the next backward pass starts, so the last one travels
    during the next forward pass. A gradient with no bucket is added in full on every rank. That is the case if it is
    sparse, if its parameter has just been unfrozen, or if there is only one rank.
    """

    is_ordered = True

    def __init__(
        self,
        parameters: list[Tensor],
        comm: Communicator,
        *,
        cap_mb: float = Bucketing.cap_mb,
        sparse: Collection[Tensor] = (),
        overlaps: bool = True,
    ) -> None:
        super().__init__(parameters)
        self._comm, self._cap_mb = comm, cap_mb
        # Alone, there is nothing to wait for, and a round that waits would take memory.
        self._overlaps = overlaps and comm.topology.world_size > 1
        self._buckets: list[_OrderedBucket] = []
        self._handles: list[Any] = []
        # How many buckets this round has sent, and which parameters have a gradient in one, in the round and the sum.
        self._sent = 0
        self._in_round, self._in_sum = [0.0] * len(parameters), [0.0] * len(parameters)
        self._has_rounds = self._in_backward = False
        self._previous: _Round | None = None
        # By a parameter's key, and whether the gradient is sparse.
        self._unbucketed_sums: dict[tuple[int, bool], Tensor] = {}
        self._bucketed: set[int] = set()
        self._add_to_buckets({key for key, p in enumerate(parameters) if p.requires_grad and p not in sparse})

    def clear(self) -> None:
        super().clear()
        for bucket in self._buckets:
            bucket.leave_to_other_holders()

    def backward(self, loss: Tensor, *, final: bool, **options: Any) -> None:
        self._add_previous_round()
        for bucket in self._buckets:
            bucket.awaited = {key for key, parameter in bucket.parameters.items() if parameter.requires_grad}
        self._in_backward = self._overlaps
        try:
            super().backward(loss, final=final, **options)
        finally:
            self._in_backward = False

    def end_round(self) -> None:
        self._add_previous_round()
        while self._sent < len(self._buckets):
            self._send_next()
        left = {key: p.grad.detach() for key, p in enumerate(self.parameters) if p.grad is not None}
        super().clear()
        has_loose = len(left) > sum(len(bucket.late) for bucket in self._buckets)
        flags = torch.tensor([has_loose, *(bool(b.late) for b in self._buckets)], dtype=torch.float64, device="cpu")
        self._previous = _Round(left, flags, self._comm.start_sum(flags))
        self._sent, self._has_rounds = 0, True
        if not self._overlaps:
            self._add_previous_round()

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        assert loss is None, "An ordered sum of losses needs each micro-batch's own."
        self._add_previous_round()
        parts = [bucket.sum.take_part() for bucket in self._buckets] if self._has_rounds else []
        waits = [self._comm.start_all_gather(b.buffer, part) for b, part in zip(self._buckets, parts, strict=False)]
        message = self._comm.reduce_values([*numbers, *self._in_sum])
        for wait in waits:
            wait()
        used, self._in_sum, self._has_rounds = message[len(numbers) :], [0.0] * len(self.parameters), False
        for bucket in self._buckets:
            for key, view in bucket.views.items():
                self.parameters[key].grad = view if used[key] else None
        sums, self._unbucketed_sums = self._unbucketed_sums, {}
        for (key, _), total in sorted(sums.items()):
            dense = self.parameters[key].grad
            self.parameters[key].grad = total if dense is None else dense.add_(total)
        self._add_to_buckets({key for key, is_sparse in sums if not is_sparse})
        return 0.0, message[: len(numbers)]

    def norm(self, parameters: Sequence[Tensor]) -> float:
        return float(self.norm_on_device(parameters, self._comm.device))

    def norm_on_device(self, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
        values = values_of(parameters)
        # A bucket takes fewer operators than its views do, and has zeros between them.
        present = set(map(id, values))
        full = [bucket for bucket in self._buckets if present.issuperset(map(id, bucket.views.values()))]
        covered = {id(view) for bucket in full for view in bucket.views.values()}
        parts = [bucket.buffer for bucket in full] + [each for each in values if id(each) not in covered]
        return exact_norm(parts, LocalCommunicator(device), device)

    def close(self) -> None:
        super().close()
        self._remove_hooks()
        self._buckets, self._unbucketed_sums, self._previous = [], {}, None

    def _add_to_buckets(self, keys: set[int]) -> None:
        if self._comm.topology.world_size == 1 or keys <= self._bucketed:
            return
        self._remove_hooks()
        self._bucketed |= keys
        plan = plan_buckets({key: self.parameters[key] for key in sorted(self._bucketed)}, self._cap_mb * 2**20)
        self._buckets = [
            _OrderedBucket(index, {key: self.parameters[key] for key in keys}, self._comm)
            for index, keys in enumerate(plan)
        ]
        for bucket in self._buckets:
            for key, parameter in bucket.parameters.items():
                if parameter.requires_grad:
                    hook = partial(self._on_gradient, bucket, key)
                    self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _add_previous_round(self) -> None:
        """All ranks do this before they send anything of the next round, so its collectives come in one order."""
        if self._previous is None:
            return
        (left, flags, wait), self._previous = self._previous, None
        wait()
        any_loose, *any_late = flags.tolist()
        for bucket, is_late in zip(self._buckets, any_late, strict=True):
            if is_late:
                self._send_again(bucket, left)
            bucket.sum.add()
            bucket.sealed = False
        for gradients in self._comm.all_gather_object(left) if any_loose else ():
            for key, gradient in gradients.items():
                self._add_unbucketed(key, gradient)
        self._in_sum = list(map(max, self._in_sum, self._in_round))

    def _on_gradient(self, bucket: _OrderedBucket, key: int, parameter: Tensor) -> None:
        self.touched = True
        if not self._in_backward or parameter.grad is None or parameter.grad.is_sparse:
            return
        if not bucket.sealed:
            bucket.take(key)
            bucket.awaited.discard(key)
            while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
                self._send_next()
        elif key not in bucket.late:
            # The pass's gradient must be complete before it is added to the sum.
            bucket.late.add(key)
            parameter.grad = parameter.grad + bucket.views[key]

    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        bucket.seal(self._in_round)
        bucket.sum.send(bucket.buffer)
        self._sent += 1

    def _send_again(self, bucket: _OrderedBucket, gradients: dict[int, Tensor]) -> None:
        bucket.sum.discard()
        while bucket.late:
            key = bucket.late.pop()
            bucket.views[key].copy_(gradients.pop(key))
            self._in_round[key] = 1.0
        bucket.sum.send(bucket.buffer)

    def _add_unbucketed(self, key: int, gradient: Tensor) -> None:
        total = self._unbucketed_sums.get((key, gradient.is_sparse))
        if gradient.is_sparse:
            # With at most two values for an index, the order in which `coalesce` adds them is of no account.
            total = gradient.coalesce() if total is None else (total + gradient.coalesce()).coalesce()
        else:
            total = gradient if total is None else total.add_(gradient)
        self._unbucketed_sums[key, gradient.is_sparse] = total
