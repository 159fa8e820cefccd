"""Version counters, storages, subclasses and the foreach kernels. Most are aliases, since steps call them often."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# How often the tensor, or a view of it, has been changed in place.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
is_view: Callable[[Tensor], bool] = Tensor._is_view
# The descriptor of `Tensor.data`, which still works where a subclass has replaced that attribute.
DATA_DESCRIPTOR = vars(torch._C.TensorBase)["data"]

# Context managers. The first turns off `__torch_function__` for modes and subclasses, the second for subclasses only.
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

# The module and name of the function that a plain pickle of a tensor calls, with the bytes of `torch.save(storage)`.
STORAGE_LOADER = "torch.storage", "_load_from_bytes"


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """One for each tensor that uses the memory, and one for the storage's Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


def make_parameter_subclass(kind: type[Tensor], values: Tensor) -> Any:
    """A leaf of that class on the same memory, for which `isinstance(leaf, nn.Parameter)` holds."""
    leaf = Tensor._make_subclass(kind, values)
    vars(leaf)["_is_param"] = True
    return leaf
