"""Hints from the user's bytecode, for explaining a difference. Nothing is decided by them."""

from types import CodeType, FunctionType


def names_used_by(owner: object) -> set[str]:
    """The attributes and globals that are named in the methods of the object's own classes."""
    classes = [cls for cls in type(owner).__mro__ if not cls.__module__.startswith(("abreast.", "torch."))]
    members = [getattr(member, "__wrapped__", member) for cls in classes for member in vars(cls).values()]
    return {name for member in members if isinstance(member, FunctionType) for name in _names_in(member.__code__)}


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
