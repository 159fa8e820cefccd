"""The public API is documented: each argument is described, and each class has an example that runs."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
from support import ROOT

REFERENCE = ROOT / "docs/reference"
PACKAGES = [
    "abreast",
    "abreast.callbacks",
    "abreast.data",
    "abreast.loggers",
    "abreast.recipes",
    "abreast.session",
    "abreast.strategies",
    "abreast.testing",
    "abreast.lightning",
    "abreast.lightning.callbacks",
    "abreast.lightning.strategies",
]
# Modules without `__all__`, whose own classes are public.
MODULES = ["abreast.lightning.loggers", "abreast.lightning.tuner"]
# No package exports it, but the manual shows it for the arguments that all recipes share.
SHARED_BASE = "abreast.recipes.task.Task"
# Users override or call the methods of these classes.
INTERFACES = ["Module", "DataModule", "Trainer", "callbacks.Callback", "loggers.Logger", "strategies.Strategy"]


def public_objects():
    """Every public class and function, under the first name that exports it."""
    exported = [(package, name) for package in PACKAGES for name in importlib.import_module(package).__all__]
    for module in MODULES:
        classes = inspect.getmembers(importlib.import_module(module), inspect.isclass)
        exported += [(module, name) for name, cls in classes if cls.__module__ == module and name[0] != "_"]
    found = {}
    for package, name in exported:
        value = getattr(importlib.import_module(package), name)
        if (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))) and value not in found.values():
            found[f"{package}.{name}"] = value
    return found


PUBLIC = public_objects() | {SHARED_BASE: pkgutil.resolve_name(SHARED_BASE)}
CLASSES = [name for name, value in PUBLIC.items() if inspect.isclass(value) and name != SHARED_BASE]


def own_docstring(value):
    """The docstring as it is written: not inherited, and not the signature that `dataclass` fills in."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{value.__name__}(") else text


def documented_arguments(docstring):
    section = re.search(r"^Args:\n((?: .*\n?)+)", docstring, re.MULTILINE)
    return set(re.findall(r"^    \*{0,2}(\w+):", section[1], re.MULTILINE)) if section else set()


def arguments_of(value):
    """The names that `Args:` must have, and those that it may have. A public base class describes its constructor."""
    if inspect.isclass(value):
        owner = next(cls for cls in value.__mro__ if "__init__" in vars(cls))
        inherited = owner is not value and owner in PUBLIC.values()
        if not owner.__module__.startswith("abreast"):
            return set(), set()
        parameters = list(inspect.signature(value.__init__).parameters.values())[1:]
    else:
        inherited, parameters = False, list(inspect.signature(value).parameters.values())
    named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return set() if inherited else named, {each.name for each in parameters}


def methods_of(cls):
    """The public methods and properties that Abreast defines for `cls`."""
    for base in cls.__mro__:
        if base.__module__.startswith("abreast"):
            for name, member in vars(base).items():
                if name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
                    yield name, getattr(cls, name)


def examples_of(value):
    members = [member for _, member in methods_of(value)] if inspect.isclass(value) else []
    own = [each for each in members if each in vars(value).values()]
    return [text for each in [value, *own] if ">>>" in (text := inspect.cleandoc(each.__doc__ or ""))]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_that_describes_its_arguments(name):
    docstring = own_docstring(PUBLIC[name])
    assert docstring, f"{name} has no docstring"
    required, accepted = arguments_of(PUBLIC[name])
    documented = documented_arguments(docstring)
    assert not required - documented, f"{name} does not describe {sorted(required - documented)} under Args"
    assert not documented - accepted, f"{name} describes {sorted(documented - accepted)}, which it does not take"


@pytest.mark.parametrize("name", CLASSES)
def test_a_public_class_has_an_example(name):
    # Under "Example:", mkdocstrings reads Markdown, and shows `>>>` as three nested quotes.
    found = re.search(r"^Examples:\n(?: .*\n|\n)*? +>>> ", own_docstring(PUBLIC[name]), re.MULTILINE)
    assert found, f"{name} needs a doctest under the heading 'Examples:'"


@pytest.mark.parametrize("name", INTERFACES)
def test_the_methods_of_an_interface_have_docstrings(name):
    assert [method for method, member in methods_of(PUBLIC[f"abreast.{name}"]) if not inspect.getdoc(member)] == []


def preamble_on(page):
    text = (REFERENCE / page).read_text(encoding="utf-8")
    return re.search(r"^## Examples\n.*?^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if examples_of(value)])
def test_the_examples_run(name, monkeypatch):
    # These constructors only check that their library is installed. The examples stop before it would be imported.
    for module in "abreast.loggers.services", "abreast.launch.ray":
        monkeypatch.setattr(f"{module}.find_spec", lambda package: True)
    pages = ["api.md", "api/lightning.md"] if name.startswith("abreast.lightning") else ["api.md"]
    for text in examples_of(PUBLIC[name]):
        assert "+SKIP" not in text
        names, report = {"__name__": "example"}, []
        exec("\n".join(map(preamble_on, pages)), names)
        test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
        failed = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append).failed
        assert not failed, "".join(report)
