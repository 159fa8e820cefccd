"""Calling the hooks that run for every batch. Unlike Lightning's own dispatch, it skips those that nobody defines."""

from collections.abc import Callable, Iterable
from typing import Any

from abreast._compat.lightning import ModuleInternals, Trainer


class Hooks:
    def __init__(self, pl: Any, trainer: Trainer) -> None:
        self._pl, self._trainer, self._module = pl, trainer, trainer.lightning_module
        self._internals = ModuleInternals(self._module)

    def __call__(self, name: str, *args: Any, callbacks: Iterable[Any] | None = None) -> Any:
        """The callbacks' hook, and then the module's, whose result it gives."""
        self.of_callbacks(name, *args, callbacks=callbacks)
        if self._is_profiled or self.is_defined(name):
            return self.of_module(name, *args)
        return None

    def of_callbacks(self, name: str, *args: Any, callbacks: Iterable[Any] | None = None) -> None:
        trainer, empty, is_profiled = self._trainer, getattr(self._pl.Callback, name), self._is_profiled
        for callback in trainer.callbacks if callbacks is None else callbacks:
            hook = getattr(callback, name)
            if is_profiled or getattr(hook, "__func__", None) is not empty:
                self._run(name, hook, callback, (trainer, self._module, *args), {})

    def of_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._run(name, getattr(self._module, name), None, args, kwargs)

    def is_defined(self, name: str) -> bool:
        """Whether the module has another method of this name than `LightningModule`'s."""
        return getattr(getattr(self._module, name), "__func__", None) is not getattr(self._pl.LightningModule, name)

    def has_listeners(self, name: str) -> bool:
        empty, callbacks = getattr(self._pl.Callback, name), self._trainer.callbacks
        return self.is_defined(name) or any(getattr(getattr(c, name), "__func__", None) is not empty for c in callbacks)

    @property
    def _is_profiled(self) -> bool:
        return type(self._trainer.profiler) is not self._pl.profilers.PassThroughProfiler

    def _run(
        self, name: str, hook: Callable[..., Any], callback: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not callable(hook):
            return None
        outer = self._internals.enter_hook(name)
        if self._is_profiled:
            owner = f"[Callback]{callback.state_key}" if callback else f"[LightningModule]{type(self._module).__name__}"
            with self._trainer.profiler.profile(f"{owner}.{name}"):
                result = hook(*args, **kwargs)
        else:
            result = hook(*args, **kwargs)
        self._internals.enter_hook(outer)
        return result
