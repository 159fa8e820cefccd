"""Lightning's Callback."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast import callbacks
from abreast.errors import require_choice
from abreast.trainer import Trainer


class Callback(callbacks.Callback):
    """An `abreast.callbacks.Callback` with Lightning's hooks around the backward pass too.

    Examples:
        >>> class CountBackward(L.Callback):
        ...     count = 0
        ...     def on_after_backward(self, trainer, pl_module):
        ...         self.count += 1
        >>> counter = CountBackward()
        >>> L.Trainer(max_steps=3, callbacks=[counter], enable_progress_bar=False).fit(LitRegression(), loader)
        >>> counter.count
        3
    """

    extra_hooks = ("on_before_zero_grad", "on_before_backward", "on_after_backward")

    def on_before_zero_grad(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        """Called before the gradients are cleared."""

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        """Called with a micro-batch's loss, before its backward pass."""

    def on_after_backward(self, trainer: Trainer, module: Any) -> None:
        """Called after a micro-batch's backward pass."""


class LambdaCallback(Callback):
    """A callback made of functions.

    Args:
        **hooks: A function for each hook, by the hook's name.

    Examples:
        >>> callback = L.callbacks.LambdaCallback(on_train_end=lambda trainer, module: print(trainer.global_step))
        >>> L.Trainer(max_steps=3, callbacks=[callback], enable_progress_bar=False).fit(LitRegression(), loader)
        3
    """

    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, hook in hooks.items():
            require_choice("hook", name, [n for n in dir(Callback) if n.startswith(("on_", "setup", "teardown"))])
            if hook is not None:
                setattr(self, name, hook)
