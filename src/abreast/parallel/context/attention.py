"""The functions that must see more than one rank's part of a sequence: attention and dropout.

Attention follows DeepSpeed's Ulysses. An all-to-all gives each rank all the tokens of some of the heads, so masks for
padding, packing or a sliding window apply as they are.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abreast._compat.autograd import innermost_checkpoint
from abreast.errors import TrainingError, warn
from abreast.parallel.context.split import Split


class UncuttableError(TrainingError):
    """Its text goes on from a block's name."""


class AcrossParts(TorchFunctionMode):
    """In force while a block runs on its part of the sequence, which lies along `axis` of its input."""

    def __init__(self, split: Split, axis: int) -> None:
        super().__init__()
        self._split, self._axis = split, axis
        self._checkpoint = innermost_checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func is functional.dropout:
            return self._drop(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return self._attend_with_projections(inspect.signature(func).bind(*args, **kwargs).arguments)
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        self._refuse_inner_checkpoint()
        split, ranks = self._split, len(self._split.sizes)
        if not query.shape[-2] == key.shape[-2] == split.own_size:
            raise UncuttableError("attends to another sequence than its own input")
        if attn_mask is not None and attn_mask.shape[-1] not in (1, split.length):
            raise UncuttableError(
                "makes its own attention mask. Pass it the full sequence's, in an argument named mask"
            )

        def attend(inputs: list[Tensor], mask: Tensor | None) -> Tensor:
            return functional.scaled_dot_product_attention(
                inputs[0], inputs[1], inputs[2], mask, dropout_p, is_causal, **options
            )

        heads = query.shape[-3] if query.ndim > 2 else 1
        if dropout_p or heads < ranks:
            cause = "dropout, whose masks must be those of one process" if dropout_p else "fewer heads than ranks"
            warn(f"Attention has {cause}. So each rank computes all of it, and saves no memory there.")
            return split.own_part(attend([split.gather(each, -2) for each in (query, key, value)], attn_mask), -2)
        if key.shape[-3] % ranks:
            key, value = (each.repeat_interleave(heads // each.shape[-3], -3) for each in (key, value))
        if attn_mask is not None and attn_mask.ndim > 2 and attn_mask.shape[-3] > 1:
            attn_mask = attn_mask.tensor_split(ranks, -3)[split.comm.topology.rank]
        return split.from_heads(attend([split.to_heads(each) for each in (query, key, value)], attn_mask), heads)

    def _drop(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Draws the full sequence's mask, as one process does."""
        dims = [
            dim for dim in (self._axis, *range(input.ndim)) if input.shape[dim : dim + 1] == (self._split.own_size,)
        ]
        if not (training and p and dims):
            return functional.dropout(input, p, training, inplace)
        self._refuse_inner_checkpoint()
        shape = [self._split.length if dim == dims[0] else size for dim, size in enumerate(input.shape)]
        ones = torch.empty_permuted(shape, input.dim_order(), dtype=input.dtype, device=input.device).fill_(1)
        mask = self._split.own_part(functional.dropout(ones, p), dims[0])
        return input.mul_(mask) if inplace else input * mask

    def _refuse_inner_checkpoint(self) -> None:
        """Its second pass would run with this mode off."""
        if innermost_checkpoint() != self._checkpoint:
            raise UncuttableError(
                "has an activation checkpoint of its own. Put that around the block, or use "
                "Trainer(activation_checkpointing=True)"
            )

    def _attend_with_projections(self, given: dict[str, Any]) -> tuple[Tensor, None]:
        """nn.MultiheadAttention, which checks its masks against its input's length before it attends."""
        tokens, heads = given["query"], given["num_heads"]
        extras = "use_separate_proj_weight", "add_zero_attn", "need_weights"
        if any(given.get(name) for name in extras) or given["bias_k"] is not None or tokens.ndim != 3:
            raise UncuttableError("has a MultiheadAttention with need_weights=True, or with keys of another kind")
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        inputs = zip((tokens, given["key"], given["value"]), given["in_proj_weight"].chunk(3), biases, strict=True)
        query, key, value = (functional.linear(*each).unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for each in inputs)
        mask, padding = given.get("attn_mask"), given.get("key_padding_mask")
        is_causal = bool(given.get("is_causal")) and padding is None
        masks = [] if mask is None or is_causal else [mask.unflatten(0, (-1, heads)) if mask.ndim == 3 else mask]
        masks += [] if padding is None else [padding[:, None, None]]
        # Here True forbids attention.
        added = [
            m if m.is_floating_point() else torch.zeros_like(m, dtype=query.dtype).masked_fill(m, -torch.inf)
            for m in masks
        ]
        dropout = given["dropout_p"] * given.get("training", True)
        attended = self._attend(query, key, value, sum(added[1:], added[0]) if added else None, dropout, is_causal)
        output = attended.permute(2, 0, 1, 3).flatten(2)
        return functional.linear(output, given["out_proj_weight"], given["out_proj_bias"]), None
