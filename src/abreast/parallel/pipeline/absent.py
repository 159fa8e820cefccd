"""What a pipeline stage has in place of another stage's weights."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from abreast._compat.tensors import DisableTorchFunctionSubclass
from abreast.errors import TrainingError
from abreast.utils.nested import leaves

_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__"}
_NO_VALUES = {"requires_grad_", "detach_", "share_memory_"}


class AbsentWeight(Tensor):
    """A placeholder on the meta device. Tensors that are computed from it are placeholders too.

    torch silently does nothing when an in-place operation reads a meta tensor. Here that is an error.
    """

    # False while code runs that the earlier stages never reach, so that its writes to their weights would be lost.
    writes_reach_owner: ClassVar[bool] = True

    @staticmethod
    def like(parameter: Tensor) -> nn.Parameter:
        empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        return nn.Parameter(empty.as_subclass(AbsentWeight), parameter.requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        sets_data = name == "__set__" and func.__self__.__name__ == "data"
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and name not in _NO_VALUES)
        if args and (is_in_place or sets_data):
            _require_sound_write(args[0], [*args[1:], *kwargs.values()])
        elif kwargs.get("out") is not None:
            _require_sound_write(kwargs["out"], list(args))
        if len(types) > 1:
            # Beside a DTensor or a subclass of the user's, which torch's own method would refuse.
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return result.as_subclass(Tensor) if isinstance(result, cls) and not _is_meta(result) else result


def _is_meta(tensor: Tensor) -> bool:
    with DisableTorchFunctionSubclass():
        return tensor.is_meta


def _require_sound_write(target: Any, sources: list[Any]) -> None:
    # A `_foreach` function takes lists, whose items go together.
    for place, each in enumerate(target if isinstance(target, list | tuple) else [target]):
        if isinstance(each, AbsentWeight):
            if not AbsentWeight.writes_reach_owner:
                raise TrainingError(
                    "The step's later part, or a batch-end hook, writes to a weight of an earlier pipeline stage, "
                    "which never runs that code. Move it to on_update_end, which all ranks run, or use 'fsdp'."
                )
            continue
        read = [s[place] if isinstance(target, list | tuple) and isinstance(s, list | tuple) else s for s in sources]
        if isinstance(each, Tensor) and not each.is_meta and any(isinstance(s, AbsentWeight) for s in leaves(read)):
            raise TrainingError(
                "A tensor on this rank is updated from a weight that only another pipeline stage has, as a "
                "hand-written moving average or teacher is. Use the WeightAveraging callback, or strategy='fsdp'."
            )
