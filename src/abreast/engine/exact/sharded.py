"""Gradients on a mesh, summed in the order of the micro-batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from abreast._compat.dtensor import is_distributed, local
from abreast.engine.exact.gradients import OrderedGradients
from abreast.engine.exact.norm import exact_norm
from abreast.engine.reduce.sharded import MeshGradients
from abreast.parallel.layout import Layout
from abreast.utils.spans import span


@span("purpose", "the gradient reduction")
class OrderedMeshGradients(MeshGradients):
    """FSDP's units keep ordered sums of their own. The other parameters are summed as under DDP."""

    is_ordered = True

    def __init__(self, parameters: list[Tensor], layout: Layout) -> None:
        super().__init__(parameters, layout)
        self._of_units = layout.units.ordered if layout.units else None
        others = [parameter for parameter in parameters if parameter not in self._in_units]
        self._others = OrderedGradients(others, self._mesh.data, overlaps=False) if others else None
        self._sums = [sums for sums in (self._of_units, self._others) if sums is not None]

    @property
    def touched(self) -> bool:
        return super().touched or (self._of_units is not None and self._of_units.has_terms)

    @touched.setter
    def touched(self, value: bool) -> None:
        pass

    def clear(self) -> None:
        super().clear()
        for sums in self._sums:
            sums.clear()

    def end_round(self) -> None:
        for sums in self._sums:
            sums.end_round()

    def finish(self, loss: Tensor | float | None, numbers: list[float]) -> tuple[Tensor | float, list[float]]:
        self._layout.rest()
        if self._of_units is not None:
            self._of_units.finish()
        if self._others is not None:
            self._others.finish(None, [])
        return super().finish(loss, numbers)

    def norm(self, parameters: Sequence[Tensor]) -> float:
        return float(self.norm_on_device(parameters, self._mesh.world.device))

    def norm_on_device(self, parameters: Sequence[Tensor], device: torch.device) -> Tensor:
        rank = self._mesh.data.topology.rank
        # Of the ranks that hold the same values, the first counts them.
        counted = [p for p in parameters if rank < (self._mesh.shape.shard if is_distributed(p) else 1)]
        return exact_norm([local(p.grad) for p in counted if p.grad is not None], self._mesh.world, device)

    def close(self) -> None:
        super().close()
        if self._others is not None:
            self._others.close()

    def _sum_copies(self, parameters: list[Tensor]) -> None:
        """They have been summed round by round."""
