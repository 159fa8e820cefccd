"""How much memory each strategy needs on a device, worked out from shapes alone."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast.engine.precision import Precision
from abreast.engine.zero1 import largest_share
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import repeated_blocks
from abreast.parallel.context.blocks import blocks_to_cut
from abreast.parallel.experts import find_experts
from abreast.parallel.fsdp.wrapping import CAN_GATHER_IN_16_BITS, choose_units, is_cast_by_autocast
from abreast.parallel.pipeline.partition import divide
from abreast.parallel.pipeline.schedules import activation_share, stages_per_rank
from abreast.parallel.tensor import PARTIAL, resolve_plan

# The share of a device that weights, gradients and optimizer state may take where activations are unknown.
STATE_SHARE = 0.75
ADAM_STATES = 2.0


@dataclass(frozen=True)
class Estimate:
    """Bytes on the device that needs the most."""

    weights: float
    gradients: float
    optimizer: float
    # Peak temporary memory in a step: gathered units, autocast's copies, and gradients that are being reduced.
    transient: float
    # Of a micro-batch's activations, which are not counted here.
    activation_share: float = 1.0

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.transient


class Footprint:
    """Estimates a model's memory under each strategy. It calls no method of the model, which may be on `meta`."""

    def __init__(
        self,
        module: nn.Module,
        device_type: str,
        precision: Precision,
        *,
        checkpointing: bool,
        states: float = ADAM_STATES,
        exact: bool = False,
    ) -> None:
        dtype = precision.dtype
        self._module = module
        self._on_cpu = device_type == "cpu"
        self._states, self._exact = states, exact
        self._bytes: dict[Tensor, float] = {
            p: p.numel() * (dtype.itemsize if dtype and p.is_floating_point() else p.element_size())
            for p in module.parameters()
            if not is_lazy(p)
        }
        self._buffers = sum(b.numel() * b.element_size() for b in module.buffers() if not is_lazy(b))
        # Autocast makes a copy of each of these, of half the size. Activation checkpointing keeps none of a block's.
        layers = module.modules() if precision.autocast_dtype else ()
        self._cast = {
            p
            for layer in layers
            for p in layer.parameters(recurse=False)
            if p in self._bytes and is_cast_by_autocast(layer, p)
        }
        blocks = repeated_blocks(module).values() if checkpointing else ()
        self._kept_casts = self._cast.difference(*(block.parameters() for block in blocks))

    def replicated(self, ranks: int = 1) -> Estimate:
        estimate = self._estimate_for(self._bytes)
        # An exact run has a pass's gradients beside the sum. Several ranks also have those that they have received.
        copies = 1 if not self._exact else 2 if ranks == 1 else 2 + 1 / ranks
        return replace(estimate, gradients=estimate.gradients * copies)

    def sharded_optimizer(self, ranks: int) -> Estimate:
        trainable = [int(size) for p, size in self._bytes.items() if p.requires_grad]
        replicated, share = self.replicated(ranks), largest_share(trainable, ranks)
        return Estimate(
            replicated.weights,
            replicated.gradients,
            share * self._states,
            max(self._temporaries(trainable, share), self._casts(self._bytes)),
        )

    def experts(self, ranks: int) -> Estimate | None:
        """With FSDP for the other weights. None unless the model has a mixture of transformers'."""
        try:
            return None if self._exact else self.fsdp(ranks, find_experts(self._module, (), ranks).names)
        except ConfigurationError:
            return None

    def context(self, ranks: int, devices: int) -> Estimate | None:
        """With FSDP over all devices. None unless the model has blocks with a known sequence axis."""
        try:
            blocks_to_cut(self._module, None)
        except ConfigurationError:
            return None
        return None if self._exact else replace(self.fsdp(devices), activation_share=1 / ranks)

    def fsdp(self, ranks: int, experts: Sequence[str] = ()) -> Estimate:
        # Each parameter's rows are sharded, and every rank allocates the size of the largest shard.
        shards = {
            p: size / len(p) * math.ceil(len(p) / ranks) if p.ndim and len(p) else size
            for p, size in self._bytes.items()
        }
        never_gathered = {p for name in experts for p in self._module.get_submodule(name).parameters()}
        units = [set(unit.parameters()) - never_gathered for unit in choose_units(self._module, None, experts).values()]
        largest = max((self._sum(unit) for unit in units), default=0)
        in_root = set(self._bytes).difference(*units, never_gathered)
        root = self._sum(in_root)
        in_16_bits = self._cast - in_root if CAN_GATHER_IN_16_BITS else set()
        gathered = max((self._sum(unit) - self._sum(unit & in_16_bits) / 2 for unit in units), default=0)
        # In backward: the root, its gradient and its casts; a unit and the next one; its gradient, and flat copies.
        # At the end: the root's gradient and its flat copies. gloo makes one more copy than NCCL.
        # An exact run sends one unit while it flattens the next, and receives as much as it sends.
        copies = 4 if self._exact else 3 if self._on_cpu else 2
        in_backward = 2 * root + self._sum(self._kept_casts - in_16_bits) / 2 + 2 * gathered + copies * largest
        own = self._estimate_for(shards, casts=0)
        return Estimate(own.weights, own.gradients, own.optimizer, max(in_backward, copies * root, own.transient))

    def tensor(self, ranks: int) -> Estimate | None:
        """None unless the model has a plan of its own that fits this many ranks."""
        if self._exact:
            return None
        try:
            styles = resolve_plan(self._module, None, ranks)
        except ConfigurationError:
            return None
        layers = (self._module.get_submodule(name) for name, style in styles.items() if style != PARTIAL)
        split = {parameter for layer in layers for parameter in layer.parameters()}
        return self._estimate_for({p: size / ranks if p in split else size for p, size in self._bytes.items()})

    def pipeline(self, stages: int, schedule: str = "1f1b") -> Estimate | None:
        if self._exact:
            return None
        try:
            chain = divide(self._module, stages * stages_per_rank(schedule), None)
        except ConfigurationError:
            return None
        stage_of: dict[Tensor, int] = {
            p: stage % stages for name, stage in chain.items() for p in self._module.get_submodule(name).parameters()
        }
        sizes_by_stage = (
            {p: size for p, size in self._bytes.items() if stage_of.get(p, stage) == stage} for stage in range(stages)
        )
        # Each micro-batch in flight has casts of its own, and the first stage has the most.
        estimates = (self._estimate_for(sizes, casts=stages - stage) for stage, sizes in enumerate(sizes_by_stage))
        fullest = max(estimates, key=lambda estimate: estimate.total)
        return replace(fullest, activation_share=activation_share(schedule, stages))

    def _estimate_for(self, sizes: dict[Tensor, float], casts: int = 1) -> Estimate:
        trainable = [size for parameter, size in sizes.items() if parameter.requires_grad]
        total = sum(trainable)
        transient = max(self._temporaries(trainable, total), casts * self._casts(sizes))
        return Estimate(sum(sizes.values()) + self._buffers, total, total * self._states, transient)

    def _casts(self, sizes: dict[Tensor, float]) -> float:
        return sum(size for parameter, size in sizes.items() if parameter in self._kept_casts) / 2

    def _temporaries(self, sizes: list[float] | list[int], stepped: float) -> float:
        # torch's default optimizers step one tensor at a time on the CPU, and all at once on a GPU.
        largest = max(sizes, default=0)
        return 2 * largest if self._on_cpu else max(stepped if self._states > 1 else 0, largest)

    def _sum(self, parameters: set[nn.Parameter] | set[Tensor]) -> float:
        return sum(self._bytes.get(parameter, 0) for parameter in parameters)


def memory_per_device(device: torch.device, local_ranks: int) -> int:
    """A GPU's total memory, or a rank's share of the memory of the machine or its container."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits) // local_ranks


def in_words(size: float) -> str:
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if size >= scale:
            return f"{size / scale:.{2 if size < 10 * scale else 1 if size < 100 * scale else 0}f} {unit}"
    return f"{math.ceil(size / 1e3)} kB"
