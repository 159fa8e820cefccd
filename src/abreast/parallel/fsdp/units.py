"""FSDP's units, run so that ranks need not call the same units.

Stock FSDP hangs if ranks run different layers. Here, before each all-gather or reduce-scatter, the ranks agree on which
comes next. A rank that does not need that unit still joins in, with its shard or with zero gradients. Idle ranks,
skipped batches, branches and `generate` then need no filler passes.

torch has no public hook at those points. This file, `autocast.py` and `weight_writes.py` therefore wrap methods of
FSDP's parameter groups, which they reach through `_compat.fsdp`.
"""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard

from abreast._compat import fsdp
from abreast._compat.tensors import is_view
from abreast.errors import ConfigurationError, inexact
from abreast.parallel.blocks import class_of
from abreast.parallel.fsdp.autocast import MixedWeight, gather_in_float32
from abreast.parallel.fsdp.direct import use_direct_messages
from abreast.parallel.fsdp.ordered import OrderedReduction, copy_views_with_strides
from abreast.parallel.fsdp.wrapping import CAN_GATHER_IN_16_BITS, is_cast_by_autocast
from abreast.parallel.mesh import ParallelMesh
from abreast.parallel.negotiator import CollectiveNegotiator, let_generate_run_alone
from abreast.parallel.requests import Decision, Kind, Request
from abreast.utils.nested import map_leaves
from abreast.utils.patching import Patches
from abreast.utils.spans import span
from abreast.utils.tensors import has_inner_tensors


class Root(nn.Module):
    """The unit of the weights that are in no other unit.

    A step runs as its forward, so they stay gathered during it.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class Units:
    def __init__(
        self,
        module: nn.Module,
        chosen: list[nn.Module],
        mesh: ParallelMesh,
        *,
        experts: set[nn.Parameter],
        cpu_offload: bool,
        reshard_after_forward: bool,
    ) -> None:
        """Shard `chosen`, and then the rest. Layers that the user has sharded, and `experts`, stay as they are."""
        if isinstance(module, FSDPModule):
            raise ConfigurationError(
                "configure_model calls fully_shard on the Module itself, whose steps do not go through its "
                "forward. Shard only the layers in it; Abreast shards the rest."
            )
        ignored = _unshardable(module) | experts
        offload = CPUOffloadPolicy(pin_memory=mesh.world.device.type == "cuda") if cpu_offload else OffloadPolicy()
        shard = partial(fully_shard, mesh=mesh.fsdp_mesh, offload_policy=offload, ignored_params=ignored)
        users = {inner for layer in module.modules() if isinstance(layer, FSDPModule) for inner in layer.modules()}
        here = (block for block in chosen if not any(p.is_meta and p not in experts for p in block.parameters()))
        self._blocks = [block for block in here if block not in users]
        for layer in self._blocks:
            shard(layer, reshard_after_forward=reshard_after_forward)
        self.root: Any = Root(module)
        shard(self.root, reshard_after_forward=False)
        for layer in (*self._blocks, self.root) if mesh.world.device.type == "cpu" else ():
            use_direct_messages(layer, mesh.shape.weight_shards)
        for layer in module.modules():
            fsdp.hide_from_transformers(layer)
        self._layers: list[Any] = [layer for layer in self.root.modules() if isinstance(layer, FSDPModule)]
        self.groups = list(dict.fromkeys(group for layer in self._layers for group in fsdp.groups_of(layer)))
        ranks = mesh.data_and_context.topology.world_size
        for group in self.groups:
            if group.mesh_info.mesh.size() != ranks:
                raise ConfigurationError(
                    f"A {class_of(group.modules[0]).__name__} is sharded over {group.mesh_info.mesh.size()} ranks, "
                    f"but FSDP has {ranks}. Pass mesh=self.device_mesh['replicate', 'shard']."
                )
            # Micro-batches are already weighted, so their gradients are summed and not averaged.
            group.gradient_divide_factor, group.force_sum_reduction_for_comms = 1.0, True
        in_root = {param.sharded_param for group in fsdp.groups_of(self.root) for param in group.fsdp_params}
        self._users_of_root = [layer for layer in module.modules() if not in_root.isdisjoint(layer.parameters())]
        self._started = False
        # The weights that are gathered in autocast's type, by FSDP's record of each.
        self.mixed: dict[Any, MixedWeight] = {}
        self._autocast_dtype: torch.dtype | None = None
        self._autocast_patches = Patches()
        self._negotiator: CollectiveNegotiator | None = None
        self._in_step = False
        # Set by a backward pass that builds a graph, as a gradient penalty's does. That graph needs the weights too.
        self._stays_gathered = False
        # The sharded parameters that this rank has had a gradient for.
        self.used: set[Tensor] = set()
        # For the length of an exact call, this reduces the gradients in FSDP's place.
        self.ordered: OrderedReduction | None = None

    def parameters(self) -> set[Tensor]:
        return {param.sharded_param for group in self.groups for param in group.fsdp_params}

    def add_lasting_hooks(self) -> list[Any]:
        """Let the model be called outside a step too, and let the output of a unit be changed in place."""
        gather_outside_graph = torch.compiler.disable(self.gather_root)

        def gather(*_: Any) -> None:
            # A graph break changes the rounding, and the compiled layer's own hook has gathered already.
            if self.ordered is None or not torch.compiler.is_dynamo_compiling():
                gather_outside_graph()

        return [layer.register_forward_pre_hook(gather, prepend=True) for layer in self._users_of_root] + [
            layer.register_forward_hook(self._copy_views, prepend=True, with_kwargs=True) for layer in self._layers[1:]
        ]

    def start(
        self, negotiator: CollectiveNegotiator | None, patches: Patches, autocast_dtype: torch.dtype | None
    ) -> None:
        """Prepare for a Trainer call. With no `negotiator`, the caller uses `gather_all` and `scatter_all`."""
        autocast_dtype = autocast_dtype if negotiator is not None and CAN_GATHER_IN_16_BITS else None
        if not self._started or autocast_dtype != self._autocast_dtype:
            self._make_gathered_parameters(autocast_dtype)
        patches.set(self, "_negotiator", negotiator)
        for number, group in enumerate(self.groups):
            if negotiator is None:
                patches.set(group, "post_forward_mesh_info", None)
                patches.set(group, "reshard_after_backward", False)
                patches.set(group, "reduce_grads", False)
            else:
                patches.wrap(group, "unshard", partial(self._gather, number))
                patches.wrap(group, "post_backward", partial(self._scatter, number))
                patches.wrap(group, "pre_backward", self._note_backward)
                patches.wrap(group, "reshard", self._reshard)
        if negotiator is not None:
            negotiator.servers[Kind.GATHER_WEIGHTS] = self._serve_weights
            negotiator.servers[Kind.GATHER_IN_FLOAT32] = self._serve_in_float32
            negotiator.servers[Kind.SCATTER_GRADIENTS] = self._serve_gradients
            let_generate_run_alone(self.root, patches)
            for layer in self._layers[1:]:
                for name in _own_methods(layer):
                    patches.wrap(layer, name, partial(self._call_gathered, layer))
            for layer in self._users_of_root:
                patches.wrap(layer, "state_dict", self._keep_root_gathered)
                patches.wrap(layer, "load_state_dict", self._keep_root_gathered)

    def reduce_in_order(self, mesh: ParallelMesh, patches: Patches, compiled: list[nn.Module]) -> None:
        """For the length of the call that `start` has begun. A collective."""
        if len(self._layers) > len(self._blocks) + 1:
            raise inexact(
                "layers that you have sharded with fully_shard",
                "they may have a precision or a layout that other strategies lack",
                "Name them in FSDPStrategy(wrap_policy=...)",
            )
        if any(inner is not layer and inner in self._blocks for layer in compiled for inner in layer.modules()):
            raise inexact(
                "FSDP units inside a compiled layer",
                "their hooks would split its graph, which then rounds otherwise",
                "Use compile=True with the default wrap_policy",
            )
        patches.set(self, "ordered", OrderedReduction(self.groups, mesh, patches))

    def call(self, step: Callable[[], Any]) -> Any:
        self._in_step = True
        try:
            return self.root(step)
        finally:
            self._in_step = False

    def gather_root(self) -> None:
        if not all(group.is_unsharded for group in fsdp.groups_of(self.root)):
            self.root.unshard()

    def gather_all(self) -> None:
        for layer in self._layers:
            layer.unshard()

    def scatter_all(self) -> None:
        for group in self.groups:
            self._reduce(group)

    def end_backward(self) -> None:
        """Reduce what is left. FSDP does so by itself only if the backward pass ran through a unit's output."""
        self._stays_gathered = False
        fsdp.finalize_backward(self.root)

    def has_unsent_gradients(self) -> bool:
        return any(fsdp.unsharded_gradient(param) is not None for group in self.groups for param in group.fsdp_params)

    def rest(self) -> None:
        """Reshard every unit and drop unreduced gradients, whatever state a pass has left them in. Sends nothing."""
        if not self._started:
            return
        for group in self.groups:
            for param in group.fsdp_params:
                param.unsharded_accumulated_grad = param.unsharded_param.grad = None
        self.end_backward()
        for group in self.groups:
            group.reshard()

    def close(self) -> None:
        """Take back what mixed precision has put on the layers."""
        self._autocast_patches.close()
        while self.mixed:
            self.mixed.popitem()[1].close()

    def _make_gathered_parameters(self, autocast_dtype: torch.dtype | None) -> None:
        """FSDP creates a unit's unsharded parameters at its first gather, but a serving rank needs them too."""
        with torch.no_grad():
            self.root(lambda: None)
        self._started, self._autocast_dtype = True, autocast_dtype
        self.close()
        matrices = {
            param
            for block in self._blocks
            for group in fsdp.groups_of(block)
            for param in group.fsdp_params
            if is_cast_by_autocast(fsdp.module_of(param), param.sharded_param)
        }
        for param in matrices:
            self._autocast_patches.wrap(param, "init_dtype_attrs", partial(_with_param_dtype, autocast_dtype))
            fsdp.forget_unsharded_param(param)
        for layer in self._layers:
            layer.unshard()
            for param in (param for group in fsdp.groups_of(layer) for param in group.fsdp_params):
                own = vars(param.sharded_param).items()
                vars(param.unsharded_param).update({k: v for k, v in own if not hasattr(param.unsharded_param, k)})
                if autocast_dtype is not None and param in matrices:
                    gather = partial(self._gather_in_float32, len(self.mixed))
                    self.mixed[param] = MixedWeight(param, gather, self._autocast_patches)
            layer.reshard()
        self.rest()

    @span("purpose", "a gather of sharded weights")
    def _gather_in_float32(self, number: int) -> Tensor:
        if self._negotiator is not None:
            self._negotiator.negotiate(Request(Kind.GATHER_IN_FLOAT32, subject=number))
        return gather_in_float32(list(self.mixed)[number])

    def _serve_in_float32(self, decision: Decision) -> None:
        gather_in_float32(list(self.mixed)[decision.request.subject])

    @span("purpose", "a gather of sharded weights")
    def _gather(self, number: int, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        group = self.groups[number]
        if self._negotiator is not None and fsdp.needs_all_gather(group):
            self._negotiator.negotiate(Request(Kind.GATHER_WEIGHTS, subject=number))
        unshard(*args, **kwargs)

    def _note_backward(self, pre_backward: Callable[..., None], *args: Any) -> None:
        self._stays_gathered = self._stays_gathered or torch.is_grad_enabled()
        pre_backward(*args)

    def _reshard(self, reshard: Callable[[], None]) -> None:
        if not self._stays_gathered:
            reshard()

    def _scatter(self, number: int, post_backward: Callable[..., None], *args: Any) -> None:
        if self._stays_gathered:
            return
        group = self.groups[number]
        if self._negotiator is not None and any(
            fsdp.unsharded_gradient(param) is not None for param in group.fsdp_params
        ):
            # Later units first, which is backward's order.
            decision = self._negotiator.negotiate(Request(Kind.SCATTER_GRADIENTS, len(self.groups) - number, number))
            if self.ordered is None:
                self._fill_gradients(group)
            else:
                self.used.update(p.sharded_param for p in group.fsdp_params if fsdp.unsharded_gradient(p) is not None)
                self.ordered.send(group, own=True, is_complete=decision.rival == decision.request)
        post_backward(*args)

    def _serve_weights(self, decision: Decision) -> None:
        """Send what FSDP would, without changing a unit that this rank may be in the middle of."""
        group = self.groups[decision.request.subject]
        shards = [fsdp.padded_shard(param).to(group.device, param.param_dtype) for param in group.fsdp_params]
        mixed = len({shard.dtype for shard in shards}) > 1
        own = torch.cat([shard.detach().view(torch.uint8) if mixed else shard.detach() for shard in shards])
        fsdp.all_gather_and_discard(group, own)

    def _serve_gradients(self, decision: Decision) -> None:
        group = self.groups[decision.request.subject]
        if self.ordered is None:
            self._reduce(group)
        else:
            self.ordered.send(group, own=False, is_complete=decision.rival == decision.request)

    def _reduce(self, group: Any) -> None:
        self._fill_gradients(group)
        fsdp.reduce_gradients(group)

    def _fill_gradients(self, group: Any) -> None:
        """All ranks must send the same parameters, so unused parameters get zero gradients."""
        for param in group.fsdp_params:
            if fsdp.unsharded_gradient(param) is not None:
                self.used.add(param.sharded_param)
            if not param.sharded_param.requires_grad:
                param.unsharded_accumulated_grad = param.unsharded_param.grad = None
            elif fsdp.unsharded_gradient(param) is None:
                dtype = torch.float32 if param in self.mixed else None
                param.unsharded_accumulated_grad = torch.zeros_like(param.unsharded_param, dtype=dtype)

    def _copy_views(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """Changing a view in place would drop the hook that gathers the weights for backward."""
        if self.ordered is not None:
            return copy_views_with_strides((args, kwargs), output)
        return map_leaves(
            lambda x: x.clone() if isinstance(x, Tensor) and x.requires_grad and is_view(x) else x, output
        )

    def _keep_root_gathered(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """FSDP reshards for a state dict, in the middle of a step too, which may go on to use those weights."""
        in_step, self._in_step = self._in_step, False
        try:
            result = method(*args, **kwargs)
        finally:
            self._in_step = in_step
        if in_step:
            self.gather_root()
        return result

    def _call_gathered(self, layer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run one of a unit's methods that was not called through the unit, and so not through FSDP's hooks."""
        if not self._in_step or all(group.is_unsharded for group in fsdp.groups_of(layer)):
            return method(*args, **kwargs)
        layer.unshard()
        kept = Patches()
        for group in fsdp.groups_of(layer):
            # The method may call the unit, and go on to use its weights.
            kept.set(group, "post_forward_mesh_info", None)
            if self.ordered is not None:
                self.ordered.reduce_last(group)
        try:
            return method(*args, **kwargs)
        finally:
            kept.close()
            # A backward pass would need the weights again, with no hook to gather them.
            if not torch.is_grad_enabled():
                layer.reshard()


def _unshardable(module: nn.Module) -> set[nn.Parameter]:
    """The parameters that FSDP cannot shard, and the placeholders for other pipeline stages' weights."""
    plain = [p for p in module.parameters() if p.ndim and not p.is_complex() and not has_inner_tensors(p)]
    # A unit's gradients travel in one buffer, so its trainable weights must have one type: the commonest.
    sizes: Counter[tuple[bool, torch.dtype]] = Counter()
    for parameter in (p for p in plain if p.is_floating_point()):
        sizes[parameter.requires_grad, parameter.dtype] += parameter.numel()
    _, usual = max(sizes, key=lambda kind: (kind[0], sizes[kind]), default=(True, None))
    sharded = {p for p in plain if not p.is_meta and (p.dtype == usual or not p.requires_grad)}
    return set(module.parameters()) - sharded


def _with_param_dtype(dtype: torch.dtype | None, init_dtype_attrs: Callable[..., None], policy: Any) -> None:
    """FSDP has one policy for all of a unit's parameters, and applies it again at each `unshard()`."""
    init_dtype_attrs(dataclasses.replace(policy, param_dtype=dtype))


def _own_methods(layer: nn.Module) -> list[str]:
    kind = class_of(layer)
    names = (name for name in dir(kind) if name == "forward" or not (name.startswith("_") or hasattr(nn.Module, name)))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]
