"""Refusing `clip_grad_norm_` where a rank has only a part of the gradient.

torch's function would measure that part, clip by the wrong norm, and raise no error.
"""

import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from torch import Tensor

from abreast._compat.clipping import intercept_clip_grad_norm
from abreast.errors import ConfigurationError
from abreast.utils.optimizers import is_optimizer
from abreast.utils.patching import Patches

_HOOK_PREFIXES = ("on_", "configure_gradient_clipping", "optimizer_step")


def refuse_clip_grad_norm(patches: Patches, parameters: Callable[[], Iterable[Tensor]], because: str) -> None:
    """Until `patches` is closed, make `clip_grad_norm_` raise if it is given any of `parameters()`."""

    def check(clipped: list[Tensor], frame: FrameType) -> None:
        if (caller := _describe_caller(frame)) is not None and not set(clipped).isdisjoint(parameters()):
            raise ConfigurationError(
                f"{caller} calls clip_grad_norm_, which would clip wrongly: {because}. Use "
                "Trainer(gradient_clip_val=...), and the GradientNormMonitor callback to see the norm. In a Session "
                "loop, use optimizer_step(max_norm=...)."
            )

    intercept_clip_grad_norm(patches.set, check)


def _describe_caller(frame: FrameType) -> str | None:
    """None inside an optimizer's `step`, since the engine gives each optimizer all that it needs to see."""
    for outer, _ in traceback.walk_stack(frame):
        function = outer.f_code.co_name
        if function == "step" and is_optimizer(outer.f_locals.get("self")):
            return None
        if function.startswith(_HOOK_PREFIXES) and (owner := outer.f_locals.get("self")) is not None:
            return f"A hook of {type(owner).__name__}"
    return "Your code"
