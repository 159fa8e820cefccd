"""The record of how a module's weights lie on the ranks. It stays with the module from call to call."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast._compat.dtensor import is_distributed
from abreast.errors import ConfigurationError
from abreast.parallel.fsdp.wrapping import WrapPolicy
from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.zero3 import is_partitioned
from abreast.utils.patching import Patches

if TYPE_CHECKING:
    from abreast.parallel.fsdp.units import Units

ATTRIBUTE = "_abreast_layout"
# The Module as a part of which each layer was laid out.
owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ParallelPlan:
    wrap_policy: WrapPolicy | None = None
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    tensor_plan: Mapping[str, Any] | None = None
    split_points: Sequence[str] | None = None


@dataclass
class Layout:
    grid: ParallelMesh
    recipe: ParallelPlan
    dtype: torch.dtype | None
    units: "Units | None" = None
    # The layers that are split among the pipeline's stages, in order, and the stage of each.
    chain: dict[str, int] = field(default_factory=dict)
    # The parameters that only one stage holds. Other stages have placeholders on the meta device.
    stage_of: dict[Tensor, int] = field(default_factory=dict)
    # Replicated layers between a column-wise and a row-wise one, where each rank sees only its columns.
    partial_layers: list[nn.Module] = field(default_factory=list)
    parameters: set[Tensor] = field(default_factory=set)
    # What to undo when the model is unsharded.
    hooks: list[Any] = field(default_factory=list)
    patches: Patches = field(default_factory=Patches)

    def holds(self, module: nn.Module) -> bool:
        """False once layers have been added, removed or replaced."""
        self.rest()
        return self.parameters == set(module.parameters())

    def rest(self) -> None:
        if self.units is not None:
            self.units.rest()

    def __reduce__(self) -> Any:
        raise TypeError("A sharded model cannot be copied or pickled. Use full_state_dict() for its weights.")


def layout_of(module: nn.Module) -> Layout | None:
    layout: Layout | None = vars(module).get(ATTRIBUTE)
    return layout


def is_sharded(layer: nn.Module) -> bool:
    """Whether any of a layer's weights are already sharded over ranks. For use in `configure_model`.

    Args:
        layer: Any module. Its submodules count too.
    """
    return any(is_distributed(p) or is_partitioned(p) or hasattr(p, "_abreast_stage") for p in layer.parameters())


def refuse_borrowed_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if layer in owners and owners[layer]() is not module and is_sharded(layer):
            raise ConfigurationError(
                f"{name} is sharded as a part of another Module, and cannot be used in this one. Build it anew, and "
                "load its weights from that run's checkpoint or full_state_dict()."
            )
