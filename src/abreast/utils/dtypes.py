"""Indexing a tensor of any dtype."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_indexable(tensor: Tensor) -> Tensor:
    """A view of the same bits. Indexing has no kernels for dtypes such as uint16 and float8."""
    is_usual = tensor.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return tensor if is_usual else tensor.view(_INTEGERS[tensor.itemsize])
