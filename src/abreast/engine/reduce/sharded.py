"""Gradients on the mesh, where each rank holds only a part."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._compat.dtensor import is_distributed, local
from abreast.distributed.communicator import Communicator
from abreast.engine.reduce.base import Gradients, scale_gradients, squared_norm, squared_norm_on
from abreast.parallel.layout import Layout
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.replicas import chunks_of
from abreast.utils.spans import span


@span("purpose", "the gradient reduction")
class MeshGradients(Gradients):
    """FSDP sums its own units' gradients. This sums the others, along whichever axes hold copies of them."""

    replicated = False

    def __init__(
        self, parameters: list[Tensor], layout: Layout, negotiator: CollectiveNegotiator | None = None
    ) -> None:
        """`negotiator` is given if it joins all ranks."""
        super().__init__(parameters)
        self._negotiator, self.ends_negotiation = negotiator, negotiator is not None
        self._layout = layout
        self._mesh = layout.grid
        self._units = layout.units
        self._in_units = layout.units.parameters() if layout.units else set()
        self._partial = {parameter for layer in layout.partial_layers for parameter in layer.parameters()}
        self._experts = {parameter for layer in layout.expert_layers for parameter in layer.parameters()}
        self._used: set[Tensor] = set()

    @property
    def touched(self) -> bool:
        return self._units is not None and self._units.has_unsent_gradients()

    @touched.setter
    def touched(self, value: bool) -> None:
        pass

    def clear(self) -> None:
        super().clear()
        if self._units is not None:
            self._units.used.clear()

    def backward(self, loss: Tensor, *, final: bool, **options: Any) -> None:
        if self._units is None:
            super().backward(loss, final=final, **options)
        elif loss.requires_grad:
            # An earlier backward pass of the same step has put the root's weights away.
            self._units.gather_root()
            loss.backward(**options)
            self._units.end_backward()

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        world, units = self._mesh.world, self._units
        on_host = world.device.type == "cpu"
        # Then the shards' gradients are final already.
        has_norm = on_host and self.ends_negotiation and self._in_units.issuperset(self.parameters)

        def own() -> list[float]:
            self._layout.rest()
            used = [p in units.used if units and p in self._in_units else p.grad is not None for p in self.parameters]
            squares = self._own_squared_norm(self.parameters) if has_norm else 0.0
            return [float(loss) if on_host and loss is not None else 0.0, squares, *numbers, *used]

        message = world.reduce_values(own()) if self._negotiator is None else self._negotiator.end_update(own)
        total: Tensor | float = message[0]
        if not on_host:
            total = torch.zeros((), dtype=torch.float32, device=world.device).add_(0.0 if loss is None else loss)
            world.all_reduce(total)
        self.summed_norm = math.sqrt(message[1]) / self._mesh.shape.context if has_norm else None
        flags = message[2 + len(numbers) :]
        self._used = {parameter for parameter, flag in zip(self.parameters, flags, strict=True) if flag}
        here = [parameter for parameter in self.parameters if parameter in self._used and not parameter.is_meta]
        for parameter in self.parameters:
            if parameter not in self._used:
                parameter.grad = None
        for parameter in here:
            parameter.grad = _laid_out_like(parameter)
        self._sum_copies(here)
        return total, message[2 : 2 + len(numbers)]

    def unused(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        # Another owner's parameters never have a gradient here.
        return [p for p in super().unused(parameters) if not (p.is_meta and p in self._used)]

    def prepare_step(self) -> None:
        self._layout.rest()
        for parameter in self.parameters:
            # The user may have assigned it the result of an operation, which DTensor lays out as it likes.
            if (gradient := parameter.grad) is not None and (laid_out := _laid_out_like(parameter)) is not gradient:
                parameter.grad = laid_out

    def norm(self, parameters: Sequence[Tensor]) -> float:
        return math.sqrt(self._mesh.world.reduce_values([self._own_squared_norm(parameters)])[0])

    def norm_on_device(self, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
        total = squared_norm_on(device, [])
        for copies, parts in self._by_copies(parameters).items():
            total += squared_norm_on(device, parts) / copies
        self._mesh.world.all_reduce(total)
        return total.sqrt()

    def _own_squared_norm(self, parameters: Sequence[Tensor]) -> float:
        return sum(squared_norm(parts) / copies for copies, parts in self._by_copies(parameters).items())

    def _sum_copies(self, parameters: list[Tensor]) -> None:
        outside_units = [p for p in parameters if p not in self._in_units]
        _sum([p for p in outside_units if p not in self._experts], self._mesh.data)
        _sum([p for p in outside_units if p in self._experts], self._layout.co_owners)
        _sum([p for p in parameters if p not in self._layout.owner_of], self._mesh.stages)
        _sum([p for p in parameters if p in self._partial], self._mesh.tensor)
        if (ranks := self._mesh.shape.context) > 1:
            _sum(outside_units, self._mesh.context)
            scale_gradients(parameters, 1 / ranks)

    def _by_copies(self, parameters: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        by_copies: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.grad is not None and (part := local(parameter.grad)).numel():
                by_copies.setdefault(self._copies(parameter), []).append(part)
        return by_copies

    def _copies(self, parameter: Any) -> int:
        """How many ranks hold each of its values."""
        shape, layout = self._mesh.shape, self._layout
        holders = math.prod(shape) // (layout.owners.topology.world_size if parameter in layout.owner_of else 1)
        if not is_distributed(parameter):
            return holders
        axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return holders // math.prod(int(size) for size, placement in axes if not placement.is_replicate())


def _laid_out_like(parameter: Any) -> Any:
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient


@torch.no_grad()
def _sum(parameters: list[Tensor], comm: Communicator) -> None:
    if comm.topology.world_size == 1:
        return
    for chunk in chunks_of([local(parameter.grad) for parameter in parameters if parameter.grad is not None]):
        flat = torch.cat([part.reshape(-1) for part in chunk])
        comm.all_reduce(flat)
        for part, total in zip(chunk, flat.split([part.numel() for part in chunk]), strict=True):
            part.copy_(total.view(part.shape))
