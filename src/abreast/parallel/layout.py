"""The record of how a module's weights lie on the ranks. It stays with the module from call to call."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast._compat.dtensor import is_distributed
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.parallel.experts import Experts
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
    stages_per_rank: int = 1
    sequence_axis: int | None = None
    # With patterns, even none, the experts are spread along the "shard" axis.
    experts: tuple[str, ...] | None = None
    # False leaves the weights unsharded, even if there are ranks that share experts or a sequence.
    fsdp: bool = True


@dataclass
class Layout:
    grid: ParallelMesh
    recipe: ParallelPlan
    dtype: torch.dtype | None
    units: "Units | None" = None
    # The layers that are split among the pipeline's stages, in order, and the rank of each along that axis.
    chain: dict[str, int] = field(default_factory=dict)
    experts: Experts = field(default_factory=Experts)
    expert_layers: list[nn.Module] = field(default_factory=list)
    # The parameters that only one of `owners` holds, and which. The others have placeholders on the meta device.
    owner_of: dict[Tensor, int] = field(default_factory=dict)
    # Replicated layers between a column-wise and a row-wise one, where each rank sees only its columns.
    partial_layers: list[nn.Module] = field(default_factory=list)
    parameters: set[Tensor] = field(default_factory=set)
    # What to undo when the model is unsharded.
    hooks: list[Any] = field(default_factory=list)
    patches: Patches = field(default_factory=Patches)

    @property
    def owners(self) -> Communicator:
        """The stages of a pipeline, or the ranks that have one copy of the experts between them."""
        return self.grid.shards if self.experts.names else self.grid.stages

    @property
    def co_owners(self) -> Communicator:
        """The ranks that own what this one owns."""
        return self.grid.replicas if self.experts.names else self.grid.data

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
    return any(is_distributed(p) or is_partitioned(p) or hasattr(p, "_abreast_owner") for p in layer.parameters())


def refuse_borrowed_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if layer in owners and owners[layer]() is not module and is_sharded(layer):
            raise ConfigurationError(
                f"{name} is sharded as a part of another Module, and cannot be used in this one. Build it anew, and "
                "load its weights from that run's checkpoint or full_state_dict()."
            )
