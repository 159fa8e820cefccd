"""What can be told of the user's code without running it."""

import inspect
import sysconfig
from types import CodeType, FunctionType, ModuleType

from torch import nn

from abreast.errors import ConfigurationError

_HOOKS = ("on_", "configure_gradient_clipping", "optimizer_step")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def names_used_by(owner: object) -> set[str]:
    """The attributes and globals that the methods of its own classes name."""
    return {name for _, method in _methods_of(owner) for name in _names_in(method.__code__)}


def refuse_own_clipping(module: nn.Module, because: str) -> None:
    """For engines under which torch's function would measure a part of the gradient, and raise no error."""
    for owner in module, *getattr(getattr(module, "trainer", None), "callbacks", ()):
        if "clip_grad_norm_" in _names_reached_from_hooks(owner):
            raise ConfigurationError(
                f"A hook of {type(owner).__name__} calls clip_grad_norm_, which would clip wrongly: {because}. "
                "Use Trainer(gradient_clip_val=...), and the GradientNormMonitor callback to see the norm."
            )


def _methods_of(owner: object) -> list[tuple[str, FunctionType]]:
    classes = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith(("abreast.", "torch."))]
    members = [(name, getattr(member, "__wrapped__", member)) for cls in classes for name, member in vars(cls).items()]
    return [(name, member) for name, member in members if isinstance(member, FunctionType)]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _names_reached_from_hooks(owner: object) -> set[str]:
    """Those too of the user's methods and functions that a hook names, and so on. A library's are not entered."""
    methods = _methods_of(owner)
    functions = [method for name, method in methods if name.startswith(_HOOKS)]
    reached: set[str] = set()
    for function in functions:
        names = _names_in(function.__code__)
        helpers = _functions_called(names, function.__globals__)
        # A function's own name, since it may have been imported under another.
        reached |= names | {helper.__name__ for helper in helpers}
        own = [helper for helper in helpers if not helper.__code__.co_filename.startswith(_LIBRARIES)]
        own += [method for name, method in methods if name in names]
        functions += [helper for helper in own if helper not in functions]
    return reached


def _functions_called(names: set[str], namespace: dict[str, object]) -> list[FunctionType]:
    """Among the globals, and in the modules among them."""
    modules = [vars(module) for name in names if isinstance(module := namespace.get(name), ModuleType)]
    found = [scope.get(name) for scope in (namespace, *modules) for name in names]
    unwrapped = [inspect.unwrap(each) for each in found if isinstance(each, FunctionType)]
    return [each for each in unwrapped if isinstance(each, FunctionType)]
