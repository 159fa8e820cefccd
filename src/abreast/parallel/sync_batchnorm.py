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
from abreast.parallel.negotiator import CollectiveNegotiator, SumServer
from abreast.parallel.requests import ORDER_MAX, Kind, Request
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
            server = SumServer(self._no_moments, self._take_total)
            negotiator.servers[Kind.NORM_FORWARD] = negotiator.servers[Kind.NORM_BACKWARD] = server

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
        request = Request(Kind.NORM_FORWARD, self.repeating, number)
        sums = _sum_over_ranks(_moments(values, self.is_padding), self._negotiator, request)
        mean, variance = _statistics(sums)
        self._track(self.layers[number], sums.detach(), counted=True)
        shape = (1, -1, *[1] * (input.ndim - 2))
        scale = torch.rsqrt(variance + eps).to(values.dtype)
        output = (values - mean.to(values.dtype).view(shape)) * (scale if weight is None else scale * weight).view(
            shape
        )
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)

    def _no_moments(self, request: Request) -> Tensor:
        features = self.layers[request.subject].num_features
        return torch.zeros(3, features, dtype=torch.float64, device=self._comm.device)

    def _take_total(self, request: Request, sums: Tensor) -> None:
        if request.kind is Kind.NORM_FORWARD and not request.order:
            self._track(self.layers[request.subject], sums, counted=False)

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
    def forward(ctx: Any, own: Tensor, negotiator: CollectiveNegotiator, request: Request) -> Tensor:
        total = negotiator.sum(request, own)
        # Backward reaches the layers in the opposite order, on every rank.
        ctx.rest = negotiator, Request(Kind.NORM_BACKWARD, ORDER_MAX - negotiator.clock, request.subject)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # Differentiable in turn, for gradient penalties.
        return _sum_over_ranks(gradient, *ctx.rest), None, None


_sum_over_ranks: Callable[..., Tensor] = _SumOverRanks.apply


class InPlaceOfBatchNorm(TorchFunctionMode):
    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is functional.batch_norm else func)(*args, **(kwargs or {}))
