"""Lightning's Callback."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast import callbacks
from abreast.errors import require_choice
from abreast.trainer import Trainer


class Callback(callbacks.Callback):
    extra_hooks = ("on_before_zero_grad", "on_before_backward", "on_after_backward")

    def on_before_zero_grad(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None: ...

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None: ...

    def on_after_backward(self, trainer: Trainer, module: Any) -> None: ...


class LambdaCallback(Callback):
    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, hook in hooks.items():
            require_choice("hook", name, [n for n in dir(Callback) if n.startswith(("on_", "setup", "teardown"))])
            if hook is not None:
                setattr(self, name, hook)
