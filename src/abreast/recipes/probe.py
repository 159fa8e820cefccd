"""Trying a causal model on a few tokens, to see which savings leave its loss as it is."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast.parallel.blocks import class_of, repeated_blocks
from abreast.recipes.chunked_head import can_run_in_chunks
from abreast.utils.modes import evaluating
from abreast.utils.patching import Patches

_ROW = 4


@dataclass(frozen=True)
class Traits:
    # Recurrent and convolutional layers ignore positions, and so carry one packed row over into the next.
    why_rows_would_mix: str | None
    has_chunkable_head: bool
    # The findings hold only while the model has these kinds of layers.
    layer_classes: frozenset[str]


def layer_classes_of(net: nn.Module) -> frozenset[str]:
    return frozenset(class_of(layer).__name__ for layer in net.modules())


def probe(net: Any) -> Traits:
    """Call it before the model is sharded. It runs one block of each kind, so it reads little of a large model."""
    weight = net.get_input_embeddings().weight
    tokens = torch.arange(2 * _ROW, device="cpu" if weight.is_meta else weight.device)[None] + 3
    with evaluating(net), _without_repeats(net):
        try:
            return Traits(_why_rows_would_mix(net, tokens), can_run_in_chunks(net, tokens), layer_classes_of(net))
        except Exception as error:
            # It may well train as it is, as one does whose kernels run only on a GPU.
            return Traits(f"fails on a trial pack ({error})", False, layer_classes_of(net))


def _why_rows_would_mix(net: Any, tokens: Tensor) -> str | None:
    """The second row's output must have a gradient of exactly 0 in the first row's embeddings, in any precision."""
    inner = net.get_base_model() if hasattr(net, "peft_config") else net
    if "position_ids" not in inspect.signature(type(inner).forward).parameters:
        return "takes no positions"
    embeddings = list[Tensor]()

    def keep(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    positions = torch.arange(2 * _ROW, device=tokens.device)[None] % _ROW
    with torch.enable_grad(), net.get_input_embeddings().register_forward_hook(keep):
        packed = net(input_ids=tokens, position_ids=positions, use_cache=False).logits[:, _ROW:]
        (gradient,) = torch.autograd.grad(packed.float().square().sum(), embeddings[0])
    if gradient[:, :_ROW].any():
        return "has layers that carry one row over into the next"
    with torch.no_grad():
        alone = net(input_ids=tokens[:, _ROW:], use_cache=False).logits
    dtype = net.get_input_embeddings().weight.dtype
    rounding = max(1e-4, 16 * torch.finfo(dtype).eps) * alone.float().norm()
    return "counts positions in a way of its own" if (packed - alone).float().norm() > rounding else None


@contextmanager
def _without_repeats(net: nn.Module) -> Iterator[None]:
    """A block like an earlier one in its list passes on the output of the block before it."""
    patches, seen, latest = Patches(), set(), dict[str, Any]()

    def run(stack: str, is_repeat: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not is_repeat or stack not in latest:
            latest[stack] = forward(*args, **kwargs)
        return latest[stack]

    for name, block in repeated_blocks(net).items():
        kind = name.rpartition(".")[0], tuple(map(_kind_of, block.modules()))
        patches.wrap(block, "forward", partial(run, kind[0], kind in seen))
        seen.add(kind)
    try:
        yield
    finally:
        patches.close()


def _kind_of(layer: nn.Module) -> tuple[Any, ...]:
    """Its class and its switches, such as whether its attention has a sliding window."""
    return type(layer), *(value for value in vars(layer).values() if value is None or isinstance(value, str | bool))
