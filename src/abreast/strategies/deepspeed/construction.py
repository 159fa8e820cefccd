"""`configure_model` under `zero.Init`, with the weights that one process would get.

`zero.Init` partitions a layer as soon as it is built, so code that then initialises or reads its weights would
work on empty tensors and raise no error. Here a weight that is touched is gathered, and partitioned again later.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import zero
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.core.nested import leaves
from abreast.strategies.deepspeed.partitions import is_partitioned
from abreast.strategies.deepspeed.runtime import classes_restored
from abreast.strategies.mesh.paging import RESIDENT_BYTES

# Their answers are the same for a partitioned weight.
_NEEDS_NO_VALUES = ("__hash__", "requires_grad_", "requires_grad", "dtype", "device", "is_meta", "grad_fn", "is_leaf")


class _Gatherer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._whole: OrderedDict[int, Any] = OrderedDict()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An attribute comes as its descriptor's `__get__` or `__set__`.
        name = getattr(getattr(func, "__self__", None), "__name__", None) or getattr(func, "__name__", "")
        if name not in _NEEDS_NO_VALUES:
            touched = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor) and hasattr(leaf, "ds_id")]
            if touched:
                self._gather(touched)
        return func(*args, **kwargs)

    def put_away(self, keep: int = 0, budget: int = 0) -> None:
        while len(self._whole) > keep and sum(p.ds_numel * p.element_size() for p in self._whole.values()) >= budget:
            self._whole.popitem(last=False)[1].partition(has_been_updated=True)

    def _gather(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                parameter.all_gather()
            self._whole[parameter.ds_id] = parameter
            self._whole.move_to_end(parameter.ds_id)
        self.put_away(len(parameters), RESIDENT_BYTES)


class _Init(zero.Init):  # type: ignore[misc]
    def _post_init_method(self, module: nn.Module) -> None:
        with torch._C.DisableTorchFunction():
            # Inner layers too, since copies of a layer are made without its `__init__`.
            for layer in module.modules():
                new = [parameter for parameter in layer.parameters(recurse=False) if not is_partitioned(parameter)]
                # One on the meta device has no values yet. The engine partitions it once it has.
                if new and not any(parameter.is_meta for parameter in new):
                    super()._post_init_method(layer)


@contextmanager
def partitioned_construction(config: dict[str, Any], group: Any) -> Iterator[None]:
    zero_options = config["zero_optimization"] | {"override_module_apply": False}
    # With no overrides, tensors are made where and as one process would make them, from the same generator.
    init = _Init(
        data_parallel_group=group,
        config_dict_or_path=config | {"zero_optimization": zero_options},
        tensor_overrides=[],
    )
    gatherer = _Gatherer()
    try:
        with classes_restored(), init, gatherer:
            yield
    finally:
        gatherer.put_away()
