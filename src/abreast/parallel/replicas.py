"""Keeping the ranks' copies of a model alike."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.distributed.communicator import Communicator
from abreast.distributed.ordered_sum import identity_of
from abreast.errors import ConfigurationError, listed, warn
from abreast.utils.tensors import attached_tensors, has_inner_tensors, inner_tensors

_CHUNK_BYTES = 32 << 20


def require_same_layout(parameters: Mapping[str, Tensor], comm: Communicator) -> None:
    lazy = [name for name, parameter in parameters.items() if is_lazy(parameter)]
    if lazy:
        raise ConfigurationError(
            f"Lazy layers have no shape yet, so the ranks cannot share them: {listed(lazy)}. "
            "Run one batch through the model before the Trainer gets it."
        )
    own = [
        (name, f"{p.dtype} {tuple(p.shape)}{'' if p.requires_grad else ', frozen'}") for name, p in parameters.items()
    ]
    first = comm.broadcast_object(own)
    if not comm.reduce_values([own != first])[0]:
        return
    for rank, other in enumerate(comm.all_gather_object(own)):
        ours, theirs = dict(first), dict(other)
        unlike = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if other != first:
            name = unlike[0] if unlike else None
            detail = (
                "its parameters come in another order"
                if name is None
                else (
                    f"{name} is {ours.get(name, 'missing')} on rank 0 and {theirs.get(name, 'missing')} on rank {rank}"
                )
            )
            raise ConfigurationError(
                f"Rank {rank} has built another model than rank 0: {detail}. Build the same model on every "
                "rank; iterating over a set is a common cause."
            )


@torch.no_grad()
def copy_from_rank(tensors: list[Tensor], comm: Communicator, source: int = 0) -> None:
    parts = [part for tensor in tensors for part in (*inner_tensors(tensor).values(), *attached_tensors(tensor))]
    for chunk in chunks_of(parts):
        # As bytes, which every back end can send whatever the type.
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in chunk])
        if "cuda" in (flat.device.type, comm.device.type):
            # The script may have put it on another rank's GPU. From the host, this is quicker than gloo.
            flat = flat.to(comm.device)
        comm.broadcast(flat.view(torch.uint8), source)
        # On the source too: a model that is being paged must be touched alike on all ranks.
        for tensor, piece in zip(chunk, flat.split([tensor.numel() for tensor in chunk]), strict=True):
            if 0 in tensor.stride() and tensor.numel() > 1:
                # An expanded tensor, whose elements share memory, cannot be written to.
                tensor.data = piece.view(tensor.shape).to(tensor.device, copy=True)
            else:
                tensor.copy_(piece.view(tensor.shape))


@torch.no_grad()
def merge_from_owners(tensors: list[Tensor], own: Collection[Tensor], comm: Communicator) -> None:
    """Give all ranks each tensor of the one rank that has it among its `own`."""
    for chunk in chunks_of(tensors):
        nothing = identity_of(chunk[0].dtype)
        flat = torch.cat([t.detach().reshape(-1) if t in own else t.new_full((t.numel(),), nothing) for t in chunk])
        comm.all_reduce(flat)
        for tensor, piece in zip(chunk, flat.split([tensor.numel() for tensor in chunk]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def share_buffers(named: Iterable[tuple[str, Tensor]], comm: Communicator, source: int = 0) -> None:
    """Give all ranks the buffers of rank `source`, apart from caches that have grown differently."""
    buffers = {name: buffer for name, buffer in named if buffer.layout == torch.strided}
    layout = comm.broadcast_object({name: (buffer.dtype, buffer.shape) for name, buffer in buffers.items()}, source)
    if layout:
        differs = [
            name not in buffers or (buffers[name].dtype, buffers[name].shape) != kind for name, kind in layout.items()
        ]
        anywhere = comm.reduce_values(differs)
        copy_from_rank([buffers[name] for name, skip in zip(layout, anywhere, strict=True) if not skip], comm, source)


@torch.no_grad()
def repair_drift(parameters: Mapping[str, Tensor], comm: Communicator, source: int = 0) -> None:
    """Find weights that something other than the optimizer has changed on some ranks only."""
    parameters = {name: parameter for name, parameter in parameters.items() if not has_inner_tensors(parameter)}
    if not parameters or comm.topology.world_size == 1:
        return
    norms = [
        torch.linalg.vector_norm(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters.values()
    ]
    own = torch.stack([norm.float() for norm in norms]).tolist()
    bounds = comm.reduce_values([*own, *(-norm for norm in own)], "max")
    drifted = [
        name
        for name, most, least in zip(parameters, bounds, bounds[len(own) :], strict=False)
        if math.isfinite(most) and not math.isclose(most, -least, rel_tol=1e-6)
    ]
    if drifted:
        warn(
            f"These weights differ between ranks, and are now reset to rank {source}'s: {listed(drifted)}. Something "
            "changes them in a step or a batch hook, which each rank runs on other batches (an Embedding's "
            "max_norm does). Move that to on_update_end, which all ranks run."
        )
        copy_from_rank([parameters[name] for name in drifted], comm, source)


def chunks_of(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for group in kinds.values():
        chunk: list[Tensor] = []
        size = 0
        for tensor in group:
            chunk.append(tensor)
            size += tensor.numel() * tensor.element_size()
            if size >= _CHUNK_BYTES or tensor is group[-1]:
                yield chunk
                chunk, size = [], 0
