"""BatchNorm over the micro-batches that the ranks run side by side, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abreast._compat.modules import BatchNorm
from abreast.distributed.communicator import Communicator
from abreast.parallel.negotiator import ORDER_MAX, CollectiveNegotiator, Decision, Kind, Request
from abreast.utils.patching import Patches
from abreast.utils.spans import span


@span("purpose", "synchronised BatchNorm")
class SyncedBatchNorm:
    """Layers keep their class, their state and their own `forward`; only its call of `batch_norm` changes."""

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        negotiator: CollectiveNegotiator,
        patches: Patches,
        *,
        everywhere: bool,
    ) -> None:
        """Without `everywhere`, only `nn.SyncBatchNorm` layers are synchronised."""
        self._comm = comm
        self._negotiator = negotiator
        kind = BatchNorm if everywhere else nn.SyncBatchNorm
        found = [layer for layer in module.modules() if isinstance(layer, kind)]
        self.layers: list[BatchNorm] = found if comm.topology.world_size > 1 else []
        # Only a training pass has the other ranks at hand.
        self.active = False
        self.is_padding = False
        # Set while activation checkpointing runs a layer again, which must not count its batch twice.
        self.repeating = False
        for number, layer in enumerate(self.layers):
            patches.wrap(layer, "forward", torch.compiler.disable(partial(self._forward, number)))
        if self.layers:
            negotiator.servers[Kind.NORM_FORWARD] = self._serve_forward
            negotiator.servers[Kind.NORM_BACKWARD] = self._serve_backward

    def _forward(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if type(self.layers[number]) is nn.SyncBatchNorm:
            # SyncBatchNorm's own forward refuses the CPU, and hangs when a rank is idle.
            forward = partial(BatchNorm.forward, self.layers[number])
        if not (self.active and self.layers[number].training):
            return forward(*args, **kwargs)
        with InPlaceOfBatchNorm(partial(self._batch_norm, number)):
            return forward(*args, **kwargs)

    def _batch_norm(
        self,
        number: int,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        self._negotiator.negotiate(Request(Kind.NORM_FORWARD, self.repeating, number))
        # Backward reaches the layers in the opposite order, on every rank.
        backward = Request(Kind.NORM_BACKWARD, ORDER_MAX - self._negotiator.clock, number)
        sums = _sum_over_ranks(_moments(values, self.is_padding), self._comm, self._negotiator, backward)
        mean, variance = _statistics(sums)
        self._track(self.layers[number], sums.detach(), counted=True)
        shape = (1, -1, *[1] * (input.ndim - 2))
        scale = torch.rsqrt(variance + eps).to(values.dtype)
        output = (values - mean.to(values.dtype).view(shape)) * (scale if weight is None else scale * weight).view(
            shape
        )
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)

    def _serve_forward(self, decision: Decision) -> None:
        layer = self.layers[decision.request.subject]
        sums = self._contribute_nothing(layer)
        if not decision.request.order:
            self._track(layer, sums, counted=False)

    def _serve_backward(self, decision: Decision) -> None:
        self._contribute_nothing(self.layers[decision.request.subject])

    def _contribute_nothing(self, layer: BatchNorm) -> Tensor:
        sums = torch.zeros(3, layer.num_features, dtype=torch.float64, device=self._comm.device)
        self._comm.all_reduce(sums)
        return sums

    @torch.no_grad()
    def _track(self, layer: BatchNorm, sums: Tensor, *, counted: bool) -> None:
        """Update the running statistics. `counted` says that the layer's `forward` has counted this batch."""
        mean_so_far, variance_so_far, batches = (
            layer.running_mean,
            layer.running_var,
            layer.num_batches_tracked,
        )
        if not layer.track_running_stats or mean_so_far is None or variance_so_far is None or batches is None:
            return
        count = sums[0, 0]
        # A pass with a padding batch on every rank saw no samples. This uses no branch, so the host does not wait.
        real = (count > 0).to(batches.dtype)
        batches.add_(real - int(counted))
        share = real / batches.clamp(min=1).double() if layer.momentum is None else real.double() * layer.momentum
        mean, variance = _statistics(sums)
        unbiased = variance * count / (count - 1).clamp(min=1)
        mean_so_far.copy_(mean_so_far + share * (mean - mean_so_far))
        variance_so_far.copy_(variance_so_far + share * (unbiased - variance_so_far))


def _moments(values: Tensor, is_padding: bool) -> Tensor:
    """Each channel's count, sum and sum of squares, in float64 so that the variance survives the subtraction."""
    dims = [0, *range(2, values.ndim)]
    count = values.numel() // values.shape[1]
    variance, mean = torch.var_mean(values, dims, correction=0) if count else (values.sum(dims),) * 2
    variance, mean = variance.double(), mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    return moments * (0 if is_padding else count)


def _statistics(sums: Tensor) -> tuple[Tensor, Tensor]:
    count = sums[0].detach().clamp(min=1)
    mean = sums[1] / count
    return mean, (sums[2] / count - mean * mean).clamp(min=0)


@span("purpose", "synchronised BatchNorm")
class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, comm: Communicator, negotiator: CollectiveNegotiator, backward: Request
    ) -> Tensor:
        ctx.rest = comm, negotiator, backward
        total = own.clone(memory_format=torch.contiguous_format)
        comm.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        comm, negotiator, request = ctx.rest
        negotiator.negotiate(request)
        # Differentiable in turn, for gradient penalties.
        again = request._replace(order=ORDER_MAX - negotiator.clock)
        return _sum_over_ranks(gradient, comm, negotiator, again), None, None, None


_sum_over_ranks: Callable[[Tensor, Communicator, CollectiveNegotiator, Request], Tensor] = _SumOverRanks.apply


class InPlaceOfBatchNorm(TorchFunctionMode):
    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is functional.batch_norm else func)(*args, **(kwargs or {}))
