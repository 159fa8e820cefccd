"""Keeping what the user's code writes to the weights of a sharded model.

During a step FSDP shows a gathered copy of a weight, and drops it afterwards. A copy that was written to is kept here,
replaces the result of later gathers, and goes into the shards once no rank is in the middle of a pass.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast._compat import fsdp
from abreast._compat.dtensor import is_distributed, local, set_local
from abreast._compat.tensors import version_of
from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError, listed, warn
from abreast.parallel.write_tracking import WriteWatch, assign_data, share_writes
from abreast.utils.patching import Patches

if TYPE_CHECKING:
    from abreast.parallel.fsdp.units import Units


class WeightWrites:
    def __init__(self, module: nn.Module, units: "Units | None", comm: Communicator, patches: Patches) -> None:
        """`comm` joins the ranks that share the units."""
        groups, self._mixed = (units.groups, units.mixed) if units else ([], {})
        self._comm, self._groups = comm, groups
        self._params = [param for group in groups for param in group.fsdp_params]
        self._places = {param: place for place, param in enumerate(self._params)}
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        self._shards = list(filter(is_distributed, self._names))
        self._watch = WriteWatch()
        # By a member's place: the full values that this rank has written, and FSDP's own tensor if `.data` replaced it.
        self._written: dict[int, Tensor] = {}
        self._replaced: dict[int, Tensor] = {}
        self._shard_writes: Counter[Tensor] = Counter()
        # Shards that have been written to since their last gather, and the versions of their memory at that gather.
        self._unsynchronised: set[Tensor] = set()
        self._versions: dict[Any, int] = {}
        # The name of the module that holds the latest unit to be gathered.
        self._parent: str | None = None
        params = {param.sharded_param: param for param in self._params}
        for shard in self._shards:
            self._watch.watch(shard, partial(self._assign_shard, params.get(shard)))
        for place, param in enumerate(self._params):
            self._watch.watch(param.unsharded_param, partial(self._assign_gathered, place))
        for group in groups:
            before, after = partial(self._before_dropping, group), partial(self._after_gathering, group)
            fsdp.wrap_transitions(patches.wrap, group, to_sharded=before, to_unsharded=after)
            if group.device.type == "cuda":
                patches.wrap(group, "unshard", partial(self._wait_for_shard_writes, group))

    def are_pending(self) -> bool:
        for group in self._groups:
            if group.is_unsharded:
                self._keep_written(group)
        return bool(self._written)

    @torch.no_grad()
    def share(self) -> None:
        """A collective."""
        names = [self._names[param.sharded_param] for param in self._params]
        written, self._written = self._written, {}
        for place, values in share_writes(written, names, self._comm):
            param = self._params[place]
            shard, dim, info = local(param.sharded_param), param.fsdp_placement.dim, param.mesh_info
            if shard.numel():
                shard.copy_(values.chunk(info.shard_mesh_size, dim)[info.shard_mesh_rank])
            if local(param.unsharded_param).untyped_storage().nbytes():
                self._show(param, values)

    def count_shard_writes(self, shards: list[Tensor] | None = None) -> None:
        """Called often, so that the aliases which `.data` has given out do not pile up."""
        for shard in shards or self._shards:
            if count := self._watch.new_writes(shard):
                self._shard_writes[shard] += count
                self._unsynchronised.add(shard)

    def begin_step(self) -> None:
        """FSDP's gather streams wait for all that came before a step."""
        if self._comm.device.type == "cuda":
            self.count_shard_writes()
            self._unsynchronised.clear()
            self._versions = {param: version_of(local(param.sharded_param)) for param in self._params}

    def warn_of_uneven_writes(self) -> None:
        """A rank with no micro-batch does not run the step, so its shard misses what the others write to theirs."""
        self.count_shard_writes()
        counts = [self._shard_writes.pop(shard, 0) for shard in self._shards]
        bounds = self._comm.reduce_values([*counts, *(-count for count in counts)], "max")
        if uneven := [
            s for s, most, least in zip(self._shards, bounds, bounds[len(counts) :], strict=False) if most + least
        ]:
            warn(
                f"Some ranks' shards of these weights have been written to more often than others': "
                f"{listed(self._names[shard] for shard in uneven)}. Something changes them in a step or a batch hook, "
                "which a rank with no micro-batch does not run. Move that to on_update_end, which all ranks run."
            )

    def close(self) -> None:
        self._watch.close()

    def _wait_for_shard_writes(self, group: Any, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """FSDP reads shards on a stream of its own. Making that wait for every gather would end the overlap."""
        shards = [param.sharded_param for param in group.fsdp_params]
        self.count_shard_writes(shards)
        # A write through `to_local()` shows only there.
        versions = {param: version_of(local(param.sharded_param)) for param in group.fsdp_params}
        is_written = not (self._unsynchronised.isdisjoint(shards) and versions.items() <= self._versions.items())
        # A foreach operator on shards shows nowhere, so the first of each list of blocks waits in any case.
        earlier, self._parent = self._parent, fsdp.module_name(group).rpartition(".")[0]
        if is_written or earlier != self._parent:
            group.comm_ctx.all_gather_copy_in_stream.wait_stream(torch.cuda.current_stream())
            self._unsynchronised.difference_update(shards)
            self._versions |= versions
        unshard(*args, **kwargs)

    def _before_dropping(self, group: Any, drop: Callable[[], None]) -> None:
        if group.is_unsharded:
            self._keep_written(group)
            for place in [self._places[param] for param in group.fsdp_params] if self._replaced else ():
                if place in self._replaced:
                    _rebind(self._params[place].unsharded_param, self._replaced.pop(place))
        drop()

    def _after_gathering(self, group: Any, show: Callable[[], None]) -> None:
        show()
        for param in group.fsdp_params if self._written else ():
            if (values := self._written.get(self._places[param])) is not None:
                self._show(param, values)

    def _show(self, param: Any, values: Tensor) -> None:
        local(param.unsharded_param).data.copy_(values)
        if param in self._mixed:
            self._mixed[param].set_values(values.clone())

    def _keep_written(self, group: Any) -> None:
        for param in group.fsdp_params:
            values = param.unsharded_param if self._watch.new_writes(param.unsharded_param) else None
            if param in self._mixed:
                if values is not None:
                    raise TrainingError(
                        f"A forward pass writes to {self._names[param.sharded_param]}, which tensor parallelism cuts "
                        "and mixed precision gathers in 16 bits. Write to it in on_update_end."
                    )
                values = self._mixed[param].newly_written()
            if values is not None:
                self._written[self._places[param]] = local(values).detach().clone()

    def _assign_gathered(self, place: int, weight: Tensor, value: Tensor) -> None:
        self._require_same_kind(self._params[place].sharded_param, value)
        self._replaced.setdefault(place, local(weight).data)
        _rebind(weight, _own_part(value, weight))

    def _assign_shard(self, param: Any, shard: Tensor, value: Tensor) -> None:
        """Into new memory, since the code may still hold the old `.data`, to put it back later."""
        self._require_same_kind(shard, value)
        part = _own_part(value, shard).detach()
        if param is None:
            _rebind(shard, part)
            return
        # FSDP gathers from a padded buffer, of which the shard is a view.
        old = fsdp.padded_shard(param)
        fsdp.set_padded_shard(param, new := torch.zeros_like(old, pin_memory=old.is_pinned()))
        padded, dim = new.view(param.padded_sharded_param_size), param.fsdp_placement.dim
        room = padded.narrow(dim, 0, part.shape[dim] if part.numel() else 0)
        _rebind(shard, room.copy_(part.reshape(room.shape)))

    def _require_same_kind(self, shard: Tensor, value: Tensor) -> None:
        if (value.shape, value.dtype) != (shard.shape, shard.dtype):
            raise TrainingError(
                f"{self._names[shard]}.data is set to a tensor of {value.dtype} {tuple(value.shape)}, but a sharded "
                f"weight must stay {shard.dtype} {tuple(shard.shape)}. Use strategy='ddp' or 'ddp_sharded'."
            )


def _own_part(value: Any, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    if not is_distributed(like):
        return value.full_tensor() if is_distributed(value) else value  # type: ignore[no-any-return]
    if not is_distributed(value):
        value = distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return local(value if value.placements == like.placements else value.redistribute(placements=like.placements))


def _rebind(weight: Any, values: Tensor) -> None:
    if is_distributed(weight):
        set_local(weight, values)
    else:
        assign_data(weight, values)
