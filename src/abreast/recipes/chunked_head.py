"""A causal model's loss, with the logits of only a chunk of the tokens in memory.

With a large vocabulary, a batch's logits take more memory than the rest of a step. So the model's forward pass gives
its head only the first chunk of the tokens that have a target. The head is then called on each of the others, and
again in the backward pass.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from abreast._compat.autograd import is_in_function_forward
from abreast.recipes.batching import IGNORED
from abreast.recipes.task import token_loss
from abreast.utils.nested import leaves

LOGITS_IN_A_CHUNK = 1 << 25


class _AfterHead(TorchFunctionMode):
    """Records what a model does to its head's output, such as scaling or capping it, to do the same to other chunks."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: Tensor | None = None
        self._calls: list[Callable[[Tensor], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, rest, kwargs = func(*args, **(kwargs or {})), args[1:], kwargs or {}
        # What an autograd Function does inside, as ZeRO's hooks detach their input, would be wrong by itself.
        is_next = bool(args) and args[0] is self.latest and isinstance(result, Tensor) and not is_in_function_forward()
        if is_next and not any(isinstance(leaf, Tensor) for leaf in leaves([rest, kwargs])):
            self._calls.append(lambda logits: func(logits, *rest, **kwargs))
            self.latest = result
        return result

    def repeat(self, logits: Tensor) -> Tensor:
        for call in self._calls:
            logits = call(logits)
        return logits


def can_run_in_chunks(net: Any, tokens: Tensor) -> bool:
    """Whether a later chunk gets the logits that the model itself would give it."""
    if net.get_output_embeddings() is None:
        return False
    inputs, every = {"input_ids": tokens}, torch.ones_like(tokens, dtype=torch.bool)
    with torch.no_grad():
        expected = net(**inputs, use_cache=False).logits
        try:
            outputs, chunks, logits_of = _forward(net, inputs, every, tokens.numel())
        except (RuntimeError, IndexError, ValueError):
            return False
        return len(chunks) == 1 and all(torch.equal(each, expected) for each in (outputs.logits, logits_of(chunks[0])))


def loss_in_chunks(
    net: Any, inputs: Mapping[str, Tensor], targets: Tensor, smoothing: float, config: Any
) -> tuple[Tensor, Any]:
    """The mean loss over the targets, and the model's outputs, which have only the first chunk's logits."""
    # Each chunk adds to the whole gradient of the head, so logits much smaller than that would only cost time.
    size = max(LOGITS_IN_A_CHUNK // config.vocab_size, getattr(config, "hidden_size", 2) // 2)
    wanted = targets != IGNORED
    outputs, chunks, logits_of = _forward(net, inputs, wanted, size)
    first, *others = targets[wanted].split(size)
    loss, count = token_loss(outputs.logits, first, smoothing), len(first) + sum(map(len, others))
    if not others:
        return loss, outputs

    def total_of(hidden: Tensor, own: Tensor) -> Tensor:
        return token_loss(logits_of(hidden), own, smoothing) * len(own)

    totals = [checkpoint(total_of, *pair, use_reentrant=False) for pair in zip(chunks[1:], others, strict=True)]
    return torch.stack([loss * len(first), *totals]).sum() / count, outputs


def _forward(
    net: Any, inputs: Mapping[str, Tensor], wanted: Tensor, size: int
) -> tuple[Any, list[Tensor], Callable[[Tensor], Tensor]]:
    """The model's outputs, the head's input at the wanted places in chunks, and the function from a chunk to logits."""
    head, after, chunks = net.get_output_embeddings(), _AfterHead(), list[Tensor]()

    def keep_first_chunk(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        chunks.extend(arguments[0][wanted.to(arguments[0].device)][None].split(size, dim=1))
        return chunks[0], *arguments[1:]

    def record(_: nn.Module, arguments: Any, logits: Tensor) -> None:
        after.latest = logits
        stack.enter_context(after)

    with ExitStack() as stack:
        stack.enter_context(head.register_forward_pre_hook(keep_first_chunk, prepend=True))
        stack.enter_context(head.register_forward_hook(record))
        outputs = net(**inputs, use_cache=False)
    after.latest = None
    return outputs, chunks, lambda hidden: after.repeat(head(hidden))
