"""Lists the public names of the Abreast that is imported. `fixtures/released-api.json` is its output at 0e5689e."""

import importlib
import inspect
import json

PACKAGES = [
    "abreast",
    *(f"abreast.{name}" for name in ("callbacks", "data", "loggers", "recipes", "strategies", "testing", "lightning")),
    *(f"abreast.lightning.{name}" for name in ("callbacks", "loggers", "strategies")),
]
# What plug-ins and callers receive, though no package exported it.
RECEIVED = {
    "abreast.core.engine": ["Engine", "EngineState", "Steps", "TrainingSteps"],
    "abreast.core.settings": ["Settings"],
    "abreast.core.topology": ["Job", "Topology"],
    "abreast.launch.launcher": ["Launcher"],
    "abreast.launch.spawn": ["SpawnLauncher"],
    "abreast.lightning.tuner": ["Tuner"],
    "abreast.rehearsal.finders": ["LearningRates"],
    "abreast.rehearsal.check": ["Verdict", "Verdicts"],
    "abreast.strategies.replicated": ["ReplicatedEngine"],
}


def arguments_of(function):
    """Each one's name, its kind, and its default where that is a plain value."""

    def default(value):
        is_plain = isinstance(value, bool | int | float | str | None)
        return "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "optional"

    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [f"{each.name} {each.kind.name} {default(each.default)}" for each in parameters]


def members_of(cls, public):
    """Without those that it inherits from another public class."""
    inherited = {base for parent in cls.__mro__[1:] if parent in public for base in parent.__mro__}
    own = [base for base in cls.__mro__ if base.__module__.startswith("abreast.") and base not in inherited]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    found = {name: inspect.getattr_static(cls, name) for name in names}
    return {name: arguments_of(value) if inspect.isfunction(value) else None for name, value in found.items()}


def describe(value, public):
    entry = {"module": value.__module__, "name": value.__name__, "arguments": arguments_of(value)}
    return entry | ({"members": members_of(value, public)} if inspect.isclass(value) else {})


def exported_by(package):
    names = vars(importlib.import_module(package))
    public = [name for name, value in names.items() if name[0] != "_" and getattr(value, "__module__", "") == package]
    return names.get("__all__", public)


def snapshot():
    exported = {package: exported_by(package) for package in PACKAGES}
    found = {
        f"{module}:{name}": getattr(importlib.import_module(module), name)
        for module, names in (exported | RECEIVED).items()
        for name in names
    }
    public = [value for value in found.values() if inspect.isclass(value) or inspect.isfunction(value)]
    return {path: describe(value, public) if value in public else None for path, value in found.items()}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in snapshot().items()) + "\n}")
