"""`configure_model` under `zero.Init`, with the weights that one process would get."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast._compat.deepspeed import classes_restored, make_zero_init
from abreast._compat.tensors import DisableTorchFunction
from abreast.backends.deepspeed.gather_on_access import gathered_when_touched
from abreast.parallel.zero3 import is_partitioned
from abreast.utils.malloc import return_freed_memory


def _partition_new_layers(module: nn.Module, partition: Callable[[nn.Module], None]) -> None:
    with DisableTorchFunction():
        # Inner layers too, since copies of a layer are made without its `__init__`.
        for layer in module.modules():
            new = [parameter for parameter in layer.parameters(recurse=False) if not is_partitioned(parameter)]
            # A parameter on the meta device has no values yet. The engine partitions it later.
            if new and not any(parameter.is_meta for parameter in new):
                partition(layer)


@contextmanager
def partitioned_construction(config: dict[str, Any], group: Any) -> Iterator[None]:
    return_freed_memory()
    zero_options = config["zero_optimization"] | {"override_module_apply": False}
    # With no overrides, tensors are made where and as one process would make them, from the same generator.
    init = make_zero_init(
        _partition_new_layers,
        data_parallel_group=group,
        config_dict_or_path=config | {"zero_optimization": zero_options},
        tensor_overrides=[],
    )
    with classes_restored(), init, gathered_when_touched():
        yield
