"""FSDP under mixed precision: a block's matrices are gathered in autocast's 16-bit type.

Autocast would otherwise cast each gathered weight and keep the copy for backward, so the full model would be on every
rank at the end of forward. torch's `MixedPrecisionPolicy` avoids that by casting all weights, which changes the
results: norms, embeddings and code that leaves autocast then compute in 16 bits. Here only the operators that autocast
casts for get the 16-bit values. Any other use gathers that weight again, in float32.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from abreast._compat import fsdp
from abreast._compat.autograd import is_in_compiled_backward
from abreast._compat.dtensor import is_distributed
from abreast._compat.dynamo import is_compiler_running
from abreast._compat.tensors import (
    DisableTorchFunctionSubclass,
    make_parameter_subclass,
    tree_leaves,
    tree_map_only,
    version_of,
)
from abreast.utils.patching import Patches

_CAST_BY_AUTOCAST = {
    functional.linear,
    functional.multi_head_attention_forward,
    *(getattr(torch, f"conv{kind}{dims}d") for kind in ("", "_transpose") for dims in (1, 2, 3)),
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "addmm")),
    Tensor.__matmul__,
}
_TRANSPOSES = {Tensor.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_READ_NO_VALUES = {
    *(Tensor.register_hook, Tensor.requires_grad_, Tensor.requires_grad.__set__, torch.autograd.grad),  # type: ignore[attr-defined]
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "device", "layout", "requires_grad", "is_leaf")),
    *(getattr(Tensor, f"is_{kind}").__get__ for kind in ("cpu", "cuda", "meta", "nested", "sparse")),
    Tensor.__len__,
}
_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class _Weight16(Tensor):
    """What a layer sees as its weight. It passes for float32."""

    source: "MixedWeight"
    is_transposed = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_traced = torch.compiler.is_dynamo_compiling()
        with DisableTorchFunctionSubclass():
            if func in _READ_NO_VALUES or (not is_traced and _is_the_compilers_call()):
                return func(*args, **kwargs)
            if func == _GET_DTYPE:
                return torch.float32
            weights = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Weight16)]
            if func in _CAST_BY_AUTOCAST and all(map(_suits_autocast, weights)):
                return func(*args, **kwargs)
            if func in _TRANSPOSES and weights[0].ndim == 2 and not is_traced:
                view: _Weight16 = func(*args).as_subclass(_Weight16)
                view.source, view.is_transposed = weights[0].source, not weights[0].is_transposed
                return view
            return _call_in_float32(func, args, kwargs)


def _is_the_compilers_call() -> bool:
    """The compiler inspects its inputs, and a compiled backward pass uses saved inputs.

    Both need the 16-bit tensors.
    """
    return (is_in_compiled_backward() and not torch.is_grad_enabled()) or is_compiler_running()


def _suits_autocast(weight: _Weight16) -> bool:
    # Once there is a float32 copy, the step may have written to it.
    return weight.source.full is None and _autocast_dtype(weight.device.type) == weight.dtype


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_in_float32(func: Any, args: Any, kwargs: Any) -> Any:
    if func == _SET_DATA:
        return args[0].source.assign(args[1].detach())
    if func == Tensor.__deepcopy__:
        return nn.Parameter(_in_float32(args[0]).detach().clone(), args[0].requires_grad)
    args, kwargs = tree_map_only(_Weight16, _in_float32, (args, kwargs))
    # Unlike `.data`, this shares the version counter, so a write shows.
    return args[0].detach() if func == _GET_DATA else func(*args, **kwargs)


def _in_float32(weight: _Weight16) -> Tensor:
    values = weight.source.in_float32()
    return values.t() if weight.is_transposed else values


class _Widened(torch.autograd.Function):
    """The float32 values, with the 16-bit leaf's place in the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(leaf: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class MixedWeight:
    """One of FSDP's parameters that is gathered in 16 bits. Its gradients are summed in float32."""

    def __init__(self, param: Any, gather: Callable[[], Tensor], patches: Patches) -> None:
        """`member` is gathered just now, and `gather` gives its float32 values."""
        self._param, self._gather = param, gather
        # The float32 values, from their first use until the unit is resharded.
        self.full: Tensor | None = None
        self._seen_version = 0
        self.leaf = leaf = param.unsharded_param
        self._hooks = []
        if is_distributed(leaf):
            # Tensor parallelism needs a real DTensor. It shards only plain linear layers.
            self._hooks.append(fsdp.module_of(param).register_forward_pre_hook(self._check_autocast))
        else:
            self.leaf = leaf = make_parameter_subclass(_Weight16, leaf.data)
            vars(leaf).update(vars(param.sharded_param), source=self)
        # Python's collector cannot see what such a hook holds, so the model would never be freed.
        take_gradient = partial(MixedWeight._take_gradient, weakref.proxy(self))
        with DisableTorchFunctionSubclass():
            leaf.grad_dtype = torch.float32
            self._hooks.append(leaf.requires_grad_().register_post_accumulate_grad_hook(take_gradient))
        patches.wrap(param, "to_unsharded", self._show)
        patches.wrap(param, "to_sharded", self._hide)

    def in_float32(self) -> Tensor:
        if self.full is None:
            self.set_values(self._gather())
        assert self.full is not None
        is_trained = torch.is_grad_enabled() and self.leaf.requires_grad
        return _Widened.apply(self.leaf, self.full) if is_trained else self.full  # type: ignore[no-untyped-call]

    def set_values(self, values: Tensor) -> None:
        self.full, self._seen_version = values, version_of(values)

    def assign(self, values: Tensor) -> None:
        self.full, self._seen_version = values, -1

    def newly_written(self) -> Tensor | None:
        """The float32 values, if they have been written to since this was last asked."""
        if self.full is None or version_of(self.full) == self._seen_version:
            return None
        self._seen_version = version_of(self.full)
        return self.full

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _take_gradient(self, leaf: Tensor) -> None:
        with DisableTorchFunctionSubclass():
            gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            earlier = self._param.unsharded_accumulated_grad
            self._param.unsharded_accumulated_grad = gradient if earlier is None else earlier + gradient

    def _show(self, to_unsharded: Callable[[], None]) -> None:
        to_unsharded()
        with DisableTorchFunctionSubclass():
            self.leaf.requires_grad_(self._param.sharded_param.requires_grad)
        fsdp.set_on_modules(self._param, self.leaf)

    def _hide(self, to_sharded: Callable[[], None]) -> None:
        self.full = None
        to_sharded()

    def _check_autocast(self, layer: nn.Module, inputs: Any) -> None:
        if _autocast_dtype(self.leaf.device.type) != self.leaf.dtype:
            torch.compiler.disable(lambda: fsdp.set_on_modules(self._param, self.in_float32()))()


def gather_in_float32(param: Any) -> Tensor:
    """A collective of the ranks that hold its shards."""
    ranks = param.mesh_info.shard_process_group
    # An inference tensor has no version counter.
    with torch.inference_mode(False), torch.no_grad():
        own = fsdp.padded_shard(param).to(param.device)
        padded = own.new_empty(len(own) * ranks.size())
        torch.distributed.all_gather(list(padded.chunk(ranks.size())), own, ranks)
        size = fsdp.unsharded_size(param)
        values = padded[: size.numel()].view(size)
        if not is_distributed(like := param.unsharded_param):
            return values
        from_local = partial(type(like).from_local, shape=like.shape, stride=like.stride())
        return from_local(values, like.device_mesh, like.placements)  # type: ignore[no-any-return]
