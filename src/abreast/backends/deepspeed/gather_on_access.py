"""Letting the user's code read and write partitioned weights as if they were not partitioned.

At stage 3 a parameter is an empty tensor outside its layer's forward pass, so code that initialises, averages or clamps
it would do nothing and raise no error. Here a parameter is gathered when it is accessed, and written back later.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from abreast._compat.clipping import is_in_clip_grad_norm
from abreast._compat.frames import caller
from abreast._compat.tensors import DisableTorchFunction, storage_use_count
from abreast.errors import TrainingError
from abreast.parallel import write_tracking, zero3
from abreast.parallel.sharded_init import RESIDENT_BYTES
from abreast.parallel.zero3 import is_partitioned, piece_within
from abreast.utils.nested import leaves

# These give the same result for a partitioned weight as for a gathered weight.
_NEEDS_NO_VALUES = ("__hash__", "requires_grad_", "requires_grad", "dtype", "device", "is_meta", "grad", "is_leaf")
# Frames of these modules act for their caller, which decides whether an access is the user's.
_PASS_THROUGH_MODULES = ("torch.", "abreast._compat.", f"{write_tracking.__name__}.")
_ENGINE_MODULES = ("deepspeed.", "abreast.backends.deepspeed.", zero3.__name__)


class _Gatherer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._gathered: OrderedDict[int, Any] = OrderedDict()
        # Gathered values that the code still has a view of, as `state_dict()` and `.data` give, and may yet write to.
        self._viewed: dict[int, tuple[Any, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An attribute comes as its descriptor's `__get__` or `__set__`.
        name = getattr(getattr(func, "__self__", None), "__name__", None) or getattr(func, "__name__", "")
        if name not in _NEEDS_NO_VALUES:
            touched = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor) and is_partitioned(leaf)]
            if touched and not _is_deepspeeds_own(caller(1)):
                self._gather(touched)
        return func(*args, **kwargs)

    def release_all(self, *_: Any) -> None:
        with DisableTorchFunction():
            self._release(0, 0)
            for parameter, values in self._viewed.values():
                _write_back(parameter, values)

    def _gather(self, parameters: list[Any]) -> None:
        # DeepSpeed itself manages the parameters of a layer that is running.
        parameters = [parameter for parameter in parameters if not parameter.ds_active_sub_modules]
        for parameter in parameters:
            if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                _, values = self._viewed.pop(parameter.ds_id, (None, None))
                if values is not None:
                    _write_back(parameter, values)
                parameter.all_gather()
                if values is not None:
                    parameter.data = values.copy_(parameter.data)
            self._gathered[parameter.ds_id] = parameter
            self._gathered.move_to_end(parameter.ds_id)
        self._release(len(parameters), RESIDENT_BYTES)

    def _release(self, keep: int, budget: int) -> None:
        while (
            len(self._gathered) > keep and sum(p.ds_numel * p.element_size() for p in self._gathered.values()) >= budget
        ):
            key, parameter = self._gathered.popitem(last=False)
            if parameter.ds_status == ZeroParamStatus.AVAILABLE and not parameter.ds_active_sub_modules:
                values = parameter.data
                parameter.partition(has_been_updated=True)
                # `values` is one user, and the storage's own Python object another.
                if storage_use_count(values.untyped_storage()) > 2:
                    self._viewed[key] = parameter, values


def _write_back(parameter: Any, values: Tensor) -> None:
    start, own = piece_within(parameter, parameter.ds_tensor)
    own.copy_(values.reshape(-1)[start : start + len(own)])


def _is_deepspeeds_own(frame: FrameType | None) -> bool:
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_PASS_THROUGH_MODULES):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith(_ENGINE_MODULES)


@contextmanager
def gathered_when_touched() -> Iterator[None]:
    gatherer = _Gatherer()
    # After a layer has run, DeepSpeed drops its gathered weights, which would lose what was written to them.
    handle = register_module_forward_pre_hook(gatherer.release_all)
    try:
        with gatherer:
            yield
    finally:
        handle.remove()
        gatherer.release_all()


class GradientsRefused(TorchFunctionMode):
    """Raises when `.grad` is read.

    Under ZeRO it is None, so a hook that changes gradients would silently do nothing.
    """

    def __init__(self, parameters: Collection[Tensor]) -> None:
        super().__init__()
        self._parameters = parameters

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_gradient = getattr(getattr(func, "__self__", None), "__name__", None) == "grad"
        is_refused = reads_gradient and args[0] in self._parameters and not _is_deepspeeds_own(caller(1))
        # `clip_grad_norm_` gets a refusal of its own, which names the setting to use.
        if is_refused and not is_in_clip_grad_norm(caller(1)):
            raise TrainingError(
                "on_before_optimizer_step reads the .grad of the Module's parameters, or your loop does before "
                "optimizer_step, but ZeRO keeps the gradients in pieces, on the optimizer's. "
                "To change or measure them one parameter at a time, use strategy='fsdp'."
            )
        return func(*args, **(kwargs or {}))
