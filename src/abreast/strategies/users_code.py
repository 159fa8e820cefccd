"""What can be told of the user's code without running it."""

from types import CodeType

from abreast.core.errors import ConfigurationError
from abreast.core.module import Module


def names_used_by(owner: object, starting: str | tuple[str, ...] = "") -> set[str]:
    """The attributes and globals that the methods of its own classes name, or those whose names start so."""
    classes = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith(("abreast.", "torch."))]
    chosen = [member for cls in classes for name, member in vars(cls).items() if name.startswith(starting)]
    members = [getattr(member, "__wrapped__", member) for member in chosen]
    codes = [member.__code__ for member in members if isinstance(getattr(member, "__code__", None), CodeType)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return {name for code in codes for name in code.co_names}


def refuse_own_clipping(module: Module, because: str) -> None:
    """For engines under which torch's function would measure a part of the gradient, and raise no error."""
    for owner in module, *getattr(module.trainer, "callbacks", ()):
        if "clip_grad_norm_" in names_used_by(owner, ("on_", "configure_gradient_clipping", "optimizer_step")):
            raise ConfigurationError(
                f"A hook of {type(owner).__name__} calls clip_grad_norm_, which would clip wrongly: {because}. "
                "Use Trainer(gradient_clip_val=...), and the GradientNormMonitor callback to see the norm."
            )
