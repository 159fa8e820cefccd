"""Noticing calls of `torch.nn.utils.clip_grad_norm_`, under whichever name it was imported."""

import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad

from abreast._compat import Patch

_CODE = inspect.unwrap(clip_grad.clip_grad_norm_).__code__


def intercept_clip_grad_norm(patch: Patch, check: Callable[[list[Tensor], FrameType], None]) -> None:
    """Have `clip_grad_norm_` call `check(parameters, frame)` before it measures or changes any gradient.

    Replacing the function itself would miss `from torch.nn.utils import clip_grad_norm_`. This replaces a helper that
    the function looks up at each call.
    """
    get_total_norm = clip_grad._get_total_norm

    def checked(*args: Any, **kwargs: Any) -> Tensor:
        if (frame := sys._getframe(1)).f_code is _CODE:
            check(frame.f_locals["parameters"], frame)
        return get_total_norm(*args, **kwargs)

    def checked_filter(keeps: Callable[[Tensor], bool], parameters: Iterable[Tensor]) -> Iterable[Tensor]:
        check(given := list(parameters), sys._getframe(1))
        return filter(keeps, given)

    patch(clip_grad, "_get_total_norm", checked)
    # Importing torch_xla swaps in its own function, which has no helper but starts by filtering the parameters.
    if (of_xla := sys.modules.get("torch_xla._patched_functions")) is not None:
        patch(of_xla, "filter", checked_filter)


def is_in_clip_grad_norm(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _CODE:
        frame = frame.f_back
    return frame is not None
