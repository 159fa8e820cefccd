"""Summing replicated gradients in buckets while backward runs, whichever parameters each rank used."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from abreast._compat.autograd import will_execute_node
from abreast.distributed.communicator import Communicator
from abreast.engine.reduce.base import Gradients
from abreast.engine.reduce.buckets import Bucket, Bucketing, plan_buckets, start_sending
from abreast.utils.spans import span

# Room for the loss, the flag for leftovers and the caller's numbers.
_NUMBERS = 10
# In the exchange about leftovers: above any count of sparse dimensions, so that dense wins.
_DENSE = 1000
# Gradients up to this size are copied into their bucket together, when it is sealed, since a call costs more than they.
_SMALL_BYTES = 128 << 10


@span("purpose", "the gradient reduction")
class BucketedGradients(Gradients):
    """Every rank sends every bucket in the same order, with zeros for what it did not use.

    Which parameters were used travels with the gradients, so no rank has to search its graph or wait for another's.
    Gradients that miss their bucket (because they are sparse, belong to a newly unfrozen parameter, or arrive twice)
    are leftovers, and get an exchange of their own.

    How early each gradient arrived travels too, and the next update sends the buckets in that order. What is in a
    bucket never changes with it, because a sum's rounding depends on where a value lies in its bucket.
    """

    def __init__(
        self, parameters: list[Tensor], comm: Communicator, how: Bucketing, sparse: Collection[Tensor] = ()
    ) -> None:
        super().__init__(parameters)
        self._comm = comm
        self._how = how
        self._buckets: list[Bucket] = []
        self._handles: list[Any] = []
        self._waits: list[Callable[[], None]] = []
        self._used = [0.0] * len(parameters)
        # Counts down as the final pass's gradients arrive. It is noted in `_used`.
        self._earliness = 0
        self._final = False
        self._had_unused = False
        self._always_awaited: set[int] = set()
        self._bucketed = {key for key, p in enumerate(parameters) if p.requires_grad and p not in sparse}
        self._build_buckets()

    def clear(self) -> None:
        super().clear()
        for bucket in self._buckets:
            bucket.leave_to_other_holders()

    def backward(self, loss: Tensor, *, final: bool, **options: Any) -> None:
        if not loss.requires_grad:
            return
        self._final = final and len(self._buckets) > 1
        if self._final:
            self._earliness = len(self.parameters)
            for bucket in self._buckets:
                bucket.awaited = set(bucket.parameters)
            if self._had_unused:
                loss = loss.clone()
                loss.register_hook(self._stop_awaiting_unused())
        try:
            loss.backward(**options)
        finally:
            self._final = False

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        self._had_unused = any(bucket.awaited for bucket in self._buckets) or self._had_unused
        unsent = self._buckets[len(self._waits) :]
        for bucket in unsent:
            bucket.seal(self._used)
        has_leftovers = any(parameter.grad is not None for parameter in self.parameters)
        message = [float(has_leftovers), *numbers, *[0.0] * (_NUMBERS - 2 - len(numbers)), *self._used]
        total_loss, message = self._send_rest(loss, message)
        for bucket in self._buckets:
            bucket.sealed = False
            bucket.awaited.clear()
        self._waits, self._used = [], [0.0] * len(self.parameters)
        leftovers = self._sum_leftovers() if message[0] else {}
        used = message[_NUMBERS - 1 :]
        for bucket in self._buckets:
            for key, view in bucket.views.items():
                if used[key]:
                    self.parameters[key].grad = view.add_(leftovers.pop(key)) if key in leftovers else view
        self._reorder(used)
        self._keep_leftovers(leftovers)
        return total_loss, message[1 : 1 + len(numbers)]

    def close(self) -> None:
        super().close()
        self._remove_hooks()
        self._buckets, self._waits = [], []

    def _build_buckets(self) -> None:
        self._remove_hooks()
        chosen = {key: self.parameters[key] for key in sorted(self._bucketed)}
        plan = plan_buckets(chosen, self._how.cap_mb * 2**20)
        self._buckets = []
        for keys in plan:
            first = chosen[keys[0]]
            # On the CPU a message costs more than its bytes, so the numbers ride in the last bucket.
            carries = keys is plan[-1] and first.is_cpu and first.dtype in (torch.float32, torch.float64)
            spare = _NUMBERS + len(self.parameters) if carries and self._how.hook is None else 0
            bucket = Bucket(len(self._buckets), {key: chosen[key] for key in keys}, spare)
            self._buckets.append(bucket)
            for key in keys:
                if chosen[key].requires_grad:
                    hook = partial(self._on_gradient, bucket, key, chosen[key].nbytes > _SMALL_BYTES)
                    self._handles.append(chosen[key].register_post_accumulate_grad_hook(hook))

    def _reorder(self, earliness: list[float]) -> None:
        """`earliness` is a sum over the ranks, so all choose alike. It is 0 for an unused parameter."""

        def place(bucket: Bucket) -> tuple[bool, float]:
            return bool(len(bucket.spare)), -min([earliness[key] for key in bucket.views if earliness[key]], default=0)

        if len(self._buckets) > 1:
            self._buckets.sort(key=place)

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_gradient(self, bucket: Bucket, key: int, is_large: bool, _: Tensor) -> None:
        self.touched = True
        if bucket.sealed:
            self._always_awaited.add(key)
            return
        if is_large:
            bucket.take(key)
        if self._final:
            self._used[key], self._earliness = max(1, self._earliness), self._earliness - 1
            bucket.awaited.discard(key)
            self._send_ready()

    def _send_ready(self) -> None:
        # The last bucket waits for `finish`, which has the numbers that go with it.
        while len(self._waits) < len(self._buckets) - 1 and not self._buckets[len(self._waits)].awaited:
            self._buckets[len(self._waits)].seal(self._used)
            self._send_next()

    def _send_next(self) -> None:
        self._waits.append(start_sending(self._buckets, len(self._waits), self._comm, self._how))

    def _stop_awaiting_unused(self) -> Callable[[Tensor], None]:
        """A hook for the start of backward. Without it, one unused parameter would hold back every bucket."""
        candidates = (key for key in self._bucketed - self._always_awaited if self.parameters[key].requires_grad)
        nodes = {key: get_gradient_edge(self.parameters[key]).node for key in candidates}

        def hook(_: Tensor) -> None:
            # Autograd has just worked out what it will run, so asking it costs no search.
            coming = {key for key, node in nodes.items() if will_execute_node(node)}
            for bucket in self._buckets:
                bucket.awaited &= coming | self._always_awaited

        return hook

    def _send_rest(self, loss: Tensor | float | None, message: list[float]) -> tuple[Tensor | float, list[float]]:
        spare = self._buckets[-1].spare if self._buckets else None
        if spare is not None and len(spare):
            spare.numpy()[:] = [0.0 if loss is None else float(loss), *message]
        while len(self._waits) < len(self._buckets):
            self._send_next()
        if spare is not None and len(spare):
            self._wait()
            total, *message = spare.tolist()
            return total, message
        total = torch.zeros(1, dtype=torch.float32, device=self._comm.device)
        if loss is not None:
            total.add_(loss.to(total.device) if isinstance(loss, Tensor) else loss)
        self._waits.append(self._comm.start_sum(total))
        message = self._comm.reduce_values(message)
        self._wait()
        return total[0], message

    def _wait(self) -> None:
        for wait in self._waits:
            wait()

    def _sum_leftovers(self) -> dict[int, Tensor]:
        gradients = [parameter.grad for parameter in self.parameters]
        own = [0 if g is None else g.sparse_dim() if g.is_sparse else _DENSE for g in gradients]
        sums = {}
        for key, kind in enumerate(self._comm.reduce_values(own, "max")):
            parameter, gradient = self.parameters[key], gradients[key]
            if kind == _DENSE:
                sums[key] = torch.zeros_like(parameter) if gradient is None else gradient.detach().to_dense()
                self._comm.all_reduce(sums[key])
            elif kind:
                sums[key] = _sum_sparse(parameter, gradient, int(kind), self._comm)
        return sums

    def _keep_leftovers(self, leftovers: dict[int, Tensor]) -> None:
        for key, gradient in leftovers.items():
            self.parameters[key].grad = gradient
        newly_dense = {key for key, gradient in leftovers.items() if not gradient.is_sparse} - self._bucketed
        if newly_dense:
            self._bucketed |= newly_dense
            self._build_buckets()


def _sum_sparse(parameter: Tensor, gradient: Tensor | None, sparse_dim: int, comm: Communicator) -> Tensor:
    """By gathering rows, which every back end can do. Only gloo has a sparse all-reduce."""
    if gradient is None:
        indices = torch.zeros(0, sparse_dim, dtype=torch.int64, device=parameter.device)
        values = parameter.new_zeros(0, *parameter.shape[sparse_dim:])
    else:
        gradient = gradient.detach().coalesce()
        indices, values = gradient.indices().t(), gradient.values()
    indices, values = comm.all_gather_rows(indices).t(), comm.all_gather_rows(values)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()
