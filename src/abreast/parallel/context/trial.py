"""Trying a block on a few tokens, split and whole, before it is trusted with a part of a sequence."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abreast._compat.dtensor import is_distributed
from abreast._compat.modules import parameter_table
from abreast.parallel.context.attention import AcrossParts, UncuttableError
from abreast.parallel.context.split import Split
from abreast.utils.nested import leaves
from abreast.utils.randomness import preserved_random_state

_DIFFERS = (
    "gives another result on a part of the sequence. Only scaled_dot_product_attention may look across tokens, and "
    "positions and masks must be passed to the block, a mask in an argument with 'mask' in its name"
)
_NO_ATTENTION = (
    "looks across tokens with no call of scaled_dot_product_attention, as eager attention or a convolution does"
)


class _Watch(TorchFunctionMode):
    """Keeps copies of what layers return and of attention's inputs, where a difference is not yet diluted."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Tensor] = []
        self.results: list[weakref.ref[Tensor]] = []
        self.has_attention = self._is_keeping = False

    def keep(self, values: Any) -> None:
        self._is_keeping = True
        self.values += [
            x.to(torch.float64, copy=True) for x in leaves(values) if type(x) is Tensor and x.is_floating_point()
        ]
        self._is_keeping = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.scaled_dot_product_attention, functional.multi_head_attention_forward):
            self.has_attention = True
            self.keep(args[:3])
        result = func(*args, **(kwargs or {}))
        if func is torch.arange:
            # Positions may matter only in a sequence that is longer than the trial's.
            self.keep(result.float())
        is_new = type(result) is Tensor and not any(result is given for given in args)
        if is_new and result.is_floating_point() and not self._is_keeping:
            self.results.append(weakref.ref(result))
        return result


@torch.no_grad()
def require_cuttable(
    block: nn.Module, run_whole: Callable[[], Any], run_part: Callable[[], Any], split: Split, axis: int
) -> None:
    """The two functions call the block on all of the trial's tokens, and on this rank's. All ranks raise alike."""
    device = split.comm.device

    def watched(run: Callable[[], Any], mode: AbstractContextManager[Any]) -> _Watch:
        with ExitStack() as stack:
            stack.enter_context(preserved_random_state(device))
            _replace_zero_weights(block, stack)
            stack.enter_context(mode)
            stack.enter_context(watch := _Watch())
            for layer in list(block.modules())[1:]:
                stack.enter_context(layer.register_forward_hook(lambda _, inputs, output: watch.keep(output)))
            watch.keep(run())
        return watch

    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    problem = _DIFFERS
    try:
        whole = watched(run_whole, nullcontext())
        problem = _DIFFERS if whole.has_attention else _NO_ATTENTION
        parts = watched(run_part, AcrossParts(split, axis))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise UncuttableError(problem) from error
    dtypes = [p.dtype for p in block.parameters() if p.is_floating_point()]
    dtypes += [torch.get_autocast_dtype(device.type)] if torch.is_autocast_enabled(device.type) else []
    rounding = max([1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
    differs = any(_differ(*pair, split, rounding) for pair in zip(whole.values, parts.values, strict=False))
    keeps = _keeps_a_part(parts) or not all(torch.equal(*pair) for pair in buffers)
    differs, keeps = map(bool, split.comm.reduce_values([differs, keeps]))
    if differs:
        raise UncuttableError(problem)
    if keeps:
        raise UncuttableError(
            "keeps a result beside its output, such as running statistics or a router's logits. For a mixture's "
            "balancing loss, use 'expert'"
        )


def _replace_zero_weights(block: nn.Module, stack: ExitStack) -> None:
    """A gate or an adapter that starts at zero would hide what it does once it is trained."""
    generator = torch.Generator("cpu").manual_seed(0)
    for table in map(parameter_table, block.modules()):
        for name, weight in table.items():
            if weight is not None and weight.is_floating_point() and not is_distributed(weight) and not weight.any():
                stack.callback(table.__setitem__, name, weight)
                values = torch.randn(weight.shape, generator=generator, device="cpu") / 4
                table[name] = nn.Parameter(values.to(weight.device, weight.dtype), False)


def _differ(whole: Tensor, part: Tensor, split: Split, rounding: float) -> bool:
    """False where the shapes do not show which axis is the sequence."""
    dims = [dim for dim, sizes in enumerate(zip(whole.shape, part.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(dims) != 1 or (whole.shape[dims[0]], part.shape[dims[0]]) != (split.length, split.own_size):
        return False
    expected = split.own_part(whole, dims[0]).nan_to_num(0, 0, 0)
    return bool((expected - part.nan_to_num(0, 0, 0)).norm() > rounding * expected.norm())


def _keeps_a_part(watch: _Watch) -> bool:
    """Whether the block has put a tensor somewhere, which the step would take for that of the full sequence."""

    if any(result() is not None for result in watch.results):
        gc.collect()
    return any(result() is not None for result in watch.results)
