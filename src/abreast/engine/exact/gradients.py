"""Gradients that are summed in the order of the micro-batches, on any number of ranks."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast.distributed.communicator import Communicator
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
        self._comm, self._cap_mb, self._overlaps = comm, cap_mb, overlaps
        self._buckets: list[_OrderedBucket] = []
        self._handles: list[Any] = []
        # How many buckets this round has sent, and which parameters have a gradient in one, in the round and the sum.
        self._sent = 0
        self._in_round, self._in_sum = [0.0] * len(parameters), [0.0] * len(parameters)
        self._has_rounds = self._in_backward = False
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
        late = {key for bucket in self._buckets for key in bucket.late}
        loose = {key: p.grad for key, p in enumerate(self.parameters) if p.grad is not None and key not in late}
        any_loose, *any_late = self._comm.reduce_values([bool(loose), *(bool(each.late) for each in self._buckets)])
        for bucket, is_late in zip(self._buckets, any_late, strict=True):
            if is_late:
                self._send_again(bucket)
            bucket.sealed = False
        for gradients in self._comm.all_gather_object(loose) if any_loose else ():
            for key, gradient in gradients.items():
                self._add_unbucketed(key, gradient.detach())
        super().clear()
        self._in_sum = list(map(max, self._in_sum, self._in_round))
        self._sent, self._has_rounds = 0, True

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        assert loss is None, "An ordered sum of losses needs each micro-batch's own."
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
        rank, ranks = self._comm.topology.rank, self._comm.topology.world_size
        # All ranks have all values, so each measures a part.
        parts = [values.reshape(-1) for values in values_of(parameters)]
        own = [part[len(part) * rank // ranks : len(part) * (rank + 1) // ranks] for part in parts]
        return exact_norm(own, self._comm, device)

    def close(self) -> None:
        super().close()
        self._remove_hooks()
        self._buckets, self._unbucketed_sums = [], {}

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
        for bucket in self._buckets[self._sent :]:
            bucket.sum.add()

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

    def _send_again(self, bucket: _OrderedBucket) -> None:
        bucket.sum.discard()
        while bucket.late:
            bucket.take(key := bucket.late.pop())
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
