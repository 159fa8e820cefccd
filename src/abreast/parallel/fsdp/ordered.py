"""FSDP's gradient reduction for `exact=True`, which adds up what one process does, in the same order.

Stock FSDP changes that order twice. Its reduce-scatter adds the ranks' gradients as the back end likes. And it puts a
node on each unit's inputs, which adds up the unit's gradients for an input before any others. Here an ordered sum takes
the place of the first, and tensor hooks, which leave the graph as it is, take the place of the second.
"""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abreast._compat import fsdp
from abreast._compat.autograd import call_after_backward, is_in_backward, is_in_function_forward
from abreast._compat.tensors import is_view
from abreast.distributed.ordered_sum import OrderedSum, identity_of
from abreast.errors import TrainingError
from abreast.parallel.mesh import ParallelMesh
from abreast.utils.nested import leaves, map_leaves
from abreast.utils.patching import Patches
from abreast.utils.spans import span


class _Calls:
    """A unit's calls in one round. It is reduced once, when backward has gone through all of them."""

    def __init__(self) -> None:
        self.count = 0
        self.finished: set[object] = set()

    @property
    def are_finished(self) -> bool:
        return 0 < self.count <= len(self.finished)


@span("purpose", "the gradient reduction")
class OrderedReduction:
    def __init__(self, groups: list[Any], mesh: ParallelMesh, patches: Patches) -> None:
        self._groups, self._mesh = groups, mesh
        self._replicas = mesh.replicas
        # By the parameters that are sent together: a unit's trainable ones.
        self._sums: dict[tuple[Any, ...], OrderedSum] = {}
        # The sum that was sent last, and whether it has all ranks' terms of this round.
        self._in_flight: tuple[OrderedSum, bool] | None = None
        self._complete: set[OrderedSum] = set()
        self._calls = {group: _Calls() for group in groups}
        for group in groups:
            fsdp.replace_post_backward_hook(patches.set, group, partial(self._watch_inputs, group))
            patches.wrap(group, "pre_backward", partial(self._pre_backward, group))
            patches.wrap(group, "finalize_backward", partial(self._finalize_backward, group))

    @property
    def has_terms(self) -> bool:
        return bool(self._sums)

    def clear(self) -> None:
        self.end_round()
        self._sums.clear()

    def reduce_last(self, group: Any) -> None:
        """The unit's weights are used outside its forward, so its gradient is complete only when backward ends."""
        self._calls[group].count += torch.is_grad_enabled()

    @torch.no_grad()
    def send(self, group: Any, *, own: bool, is_complete: bool) -> None:
        """Join the exchange of a unit's gradients. A collective.

        Args:
            group: The unit's parameter group.
            own: Whether this rank's gradient is ready. If not, it sends the identity and keeps what it has so far.
            is_complete: Whether no rank will send another gradient for the unit in this round.
        """
        params = tuple(param for param in group.fsdp_params if param.sharded_param.requires_grad)
        total = self._sums.get(params) or self._sums.setdefault(params, OrderedSum(self._mesh.data))
        if total in self._complete:
            raise TrainingError(
                f"exact=True cannot order the gradients of {fsdp.module_name(group) or 'the model'}, which gets them "
                "from several backward passes in one step. Return one loss, and leave backward to Abreast."
            )
        term = self._flatten(params, [fsdp.unsharded_gradient(param) if own else None for param in params])
        for param in group.fsdp_params if own else ():
            param.unsharded_accumulated_grad = param.unsharded_param.grad = None
        self._wait()
        total.send(term)
        self._in_flight = total, is_complete
        if is_complete:
            self._complete.add(total)

    def end_round(self) -> None:
        self._in_flight = None
        for total in self._sums.values():
            total.add()
        self._complete.clear()
        self._calls = {group: _Calls() for group in self._groups}

    @torch.no_grad()
    def finish(self) -> None:
        """Give each sharded parameter its part of the sum. A collective."""
        sums, self._sums = self._sums, {}
        for params, total in sums.items():
            shard = part = total.take_part()
            if self._mesh.shape.replicate > 1:
                shard = part.new_empty(len(part) * self._mesh.shape.replicate)
                self._replicas.start_all_gather(shard, part)()
            for param, start in zip(params, self._offsets(params), strict=False):
                weight, size = param.sharded_param, param.sharded_size
                values = shard[start : start + math.prod(size)].view(size).to(weight.device)
                gradient = param.to_sharded_dtensor(values)
                weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def _wait(self) -> None:
        """One exchange is in flight at a time, which bounds the memory."""
        if self._in_flight is not None:
            total, is_complete = self._in_flight
            total.add() if is_complete else total.wait()

    def _offsets(self, params: tuple[Any, ...]) -> list[int]:
        return [0, *itertools.accumulate(fsdp.padded_shard(param).numel() for param in params)]

    def _flatten(self, params: tuple[Any, ...], gradients: list[Tensor | None]) -> Tensor:
        """One row for each shard. Replicas split a row among themselves, so that every rank adds an equal part."""
        shape, offsets, dtype = self._mesh.shape, self._offsets(params), params[0].sharded_param.dtype
        width = offsets[-1] + -offsets[-1] % shape.replicate
        rows = torch.empty(shape.shard, width, dtype=dtype, device=self._mesh.world.device)
        for gradient, (start, stop) in zip(gradients, itertools.pairwise(offsets), strict=True):
            columns = rows[:, start:stop]
            if gradient is None:
                columns.fill_(identity_of(dtype))
            else:
                missing = columns.numel() - gradient.numel()
                padded = functional.pad(gradient.reshape(-1), (0, missing)) if missing else gradient
                columns.copy_(padded.reshape(columns.shape))
        return rows.view(shape.shard, shape.replicate, -1).transpose(0, 1).reshape(-1)

    def _watch_inputs(self, group: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Autograd runs later nodes first, so it has left a unit by the time that it reaches any of its inputs."""
        calls, is_recomputed = self._calls[group], is_in_backward()
        if not is_recomputed and (torch.is_grad_enabled() or is_in_function_forward()):
            calls.count += 1
        finish = partial(self._finish_call, group, calls, object())
        for value in leaves((args, kwargs)) if torch.is_grad_enabled() else ():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                value.register_hook(finish)
            elif is_recomputed and type(value) is Tensor and value.requires_grad:
                # A reentrant checkpoint gives the unit leaves, whose gradients may arrive before its weights' do.
                value.register_hook(lambda _: call_after_backward(finish))
        return args, kwargs

    def _finish_call(self, group: Any, calls: _Calls, call: object, *_: Any) -> None:
        if calls is self._calls[group] and call not in calls.finished:
            calls.finished.add(call)
            if calls.are_finished:
                group.post_backward()

    def _pre_backward(self, group: Any, pre_backward: Any, *args: Any) -> None:
        # An input that the unit has passed on as an output would have it gathered again for nothing.
        if not self._calls[group].are_finished:
            pre_backward(*args)

    def _finalize_backward(self, group: Any, finalize_backward: Any) -> None:
        self._calls[group].finished.clear()
        finalize_backward()


def copy_views_with_strides(inputs: Any, output: Any) -> Any:
    """Copy the views in a unit's output, such that later kernels and sums are those of the model without FSDP."""
    copies = {id(value): value for value in leaves(inputs)}

    def copy(value: Any) -> Any:
        # An expanded tensor cannot be changed in place, so it need not be copied.
        if not (isinstance(value, Tensor) and value.requires_grad and is_view(value)) or 0 in value.stride():
            return value
        if id(value) not in copies:
            copies[id(value)] = value.new_empty_strided(value.shape, value.stride()).copy_(value)
        return copies[id(value)]

    return map_leaves(copy, output)
