"""`configure_model` under `zero.Init`, with the weights that one process would get."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed import zero
from torch import nn

from abreast.backends.deepspeed.gather_on_access import gathered_when_touched
from abreast.backends.deepspeed.runtime import classes_restored
from abreast.parallel.zero3 import is_partitioned
from abreast.utils.malloc import return_freed_memory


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
    return_freed_memory()
    zero_options = config["zero_optimization"] | {"override_module_apply": False}
    # With no overrides, tensors are made where and as one process would make them, from the same generator.
    init = _Init(
        data_parallel_group=group,
        config_dict_or_path=config | {"zero_optimization": zero_options},
        tensor_overrides=[],
    )
    with classes_restored(), init, gathered_when_touched():
        yield
