"""Finding the hooks that callbacks and a module define."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from abreast.errors import suggestion, warn

# Lightning's hooks that the Trainer never calls, and what to do instead.
_LIGHTNINGS_HOOKS = {
    **dict.fromkeys(
        ("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"), "Use manual optimization."
    ),
    **{f"{stage}_epoch_end": f"Use on_{stage}_epoch_end." for stage in ("validation", "test")},
    "training_epoch_end": "Use on_train_epoch_end.",
    "configure_gradient_clipping": "Use gradient_clip_val, or on_before_optimizer_step.",
    "on_after_backward": "Use on_before_optimizer_step.",
    "configure_callbacks": "Pass them to Trainer(callbacks=...).",
    "transfer_batch_to_device": "Give the batch a .to method.",
    "prepare_data": "Move it to a DataModule.",
    "teardown": "Define it on the Module.",
}


def listeners_of(owner: object, base: type, *leading: object) -> dict[str, Callable[..., Any]]:
    """The hooks of `base` that `owner` overrides, each with `leading` as its first arguments."""
    known = [name for name in vars(base) if name.startswith(("on_", "setup", "teardown"))]
    warn_of_unknown_hooks(owner, known)
    listeners = {}
    for name in known:
        method = getattr(owner, name)
        if getattr(method, "__func__", None) is not getattr(base, name):
            listener = partial(method, *leading)
            if "dataloader_idx" in inspect.signature(getattr(base, name)).parameters:
                listener = _with_optional_last(listener, 4 if name.endswith("_end") else 3)
            listeners[name] = listener
    return dict(listeners)


def _with_optional_last(listener: Any, count: int) -> Any:
    try:
        inspect.signature(listener).bind(*range(count))
    except TypeError:
        return lambda *args: listener(*args[:-1])
    return listener


def warn_of_unknown_hooks(owner: object, known: list[str]) -> None:
    known = [*known, *getattr(owner, "extra_hooks", ())]
    for name in dir(type(owner)):
        looks_like_one = name.startswith("on_") or name in _LIGHTNINGS_HOOKS
        if looks_like_one and name not in known and inspect.isfunction(getattr(type(owner), name)):
            advice = _LIGHTNINGS_HOOKS.get(name) or suggestion(name, known)
            warn(f"{type(owner).__name__}.{name} is not a hook here, so the Trainer never calls it. {advice}")
