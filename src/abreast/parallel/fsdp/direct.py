"""FSDP's collectives among a few CPU ranks, as direct messages.

gloo's ring takes several round trips on other threads, and its reduce-scatter sends as much as an all-reduce.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.distributed.torch_communicator import exchange_directly

_MOST_RANKS = 4


def use_direct_messages(unit: Any, ranks: int) -> None:
    if ranks <= _MOST_RANKS:
        unit.set_custom_all_gather(_AllGather())
    # With more, the order of the sum would not be gloo's, and a run's bits would change.
    if ranks == 2:
        unit.set_custom_reduce_scatter(_ReduceScatter())


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        """FSDP has put this rank's part in its place already."""
        exchange_directly(group, [input_tensor] * group.size(), output_tensor.view(group.size(), -1).unbind())


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        """`op` is a sum, since `Units` asks for no other."""
        parts = input_tensor.view(2, -1).unbind()
        exchange_directly(group, parts, [output_tensor] * 2)
        output_tensor += parts[group.rank()]
