"""`save_hyperparameters`, and building an object again from what it saved."""

import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from abreast._compat.frames import caller
from abreast.checkpoint.format import tree
from abreast.errors import ConfigurationError, listed, suggestion, warn
from abreast.lightning.references import unresolved_in, with_references

T = TypeVar("T")
# The key for the names of the hyperparameters that a checkpoint lacks.
LEFT_OUT = "hyper_parameters_left_out"


class AttributeDict(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class HasHyperparameters:
    # The argument that holds them all, where one does.
    _hparams_name: str | None = None
    logs_hyperparameters = True

    @property
    def hparams(self) -> AttributeDict:
        found: AttributeDict = vars(self).setdefault("_hparams", AttributeDict())
        return found

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """Keep the arguments of `__init__`: all, those that are named, or the items of the one that is given."""
        given = _arguments_of(self, frame or caller(1))
        chosen = given if not args else {}
        for item in args:
            if not isinstance(item, str):
                self._hparams_name = next((name for name, value in given.items() if value is item), None)
                chosen |= vars(item) if isinstance(item, Namespace) else dict(item)
            elif item in given:
                chosen[item] = given[item]
            else:
                raise ConfigurationError(f"__init__ has no argument {item!r} to save. {suggestion(item, given)}")
        ignored = [ignore] if isinstance(ignore, str) else ignore or ()
        self.hparams.update(chosen)
        for name in ignored:
            self.hparams.pop(name, None)
        self.logs_hyperparameters = logger

    def stored_hyperparameters(self, prefix: str = "") -> dict[str, Any]:
        """The entries that a checkpoint gets, with `prefix` before each key."""
        values = {name: with_references(value) for name, value in self.hparams.items()}
        kept = {name: value for name, value in values.items() if tree.storable(value)}
        if lost := sorted(values.keys() - kept.keys()):
            warn(
                f"Checkpoints hold no objects, and so not the hyperparameter {listed(lost)}. Pass it to "
                "load_from_checkpoint, and name it in save_hyperparameters(ignore=...)."
            )
        entries = {"hyper_parameters": kept, "hparams_name": self._hparams_name} | ({LEFT_OUT: lost} if lost else {})
        return {prefix + key: value for key, value in entries.items()} if values else {}


def _arguments_of(owner: Any, frame: FrameType | None) -> dict[str, Any]:
    if dataclasses.is_dataclass(owner):
        return {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner) if field.init}
    found: dict[str, Any] = {}
    # Outward, so that a subclass's arguments win.
    while frame is not None:
        names, _, keywords, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is owner:
            found |= {name: values[name] for name in names[1:] if name in values} | values.get(keywords or "", {})
        frame = frame.f_back
    return found


def rebuilt(cls: type[T], checkpoint: Mapping[str, Any], overrides: dict[str, Any], prefix: str = "") -> T:
    parameters = inspect.signature(cls.__init__).parameters
    saved = dict(checkpoint.get(f"{prefix}hyper_parameters", {}))
    for name, value in saved.items():
        if name not in overrides and (missing := unresolved_in(value)) is not None:
            raise ConfigurationError(
                f"The checkpoint's hyperparameter {name} is {missing.name.replace(':', '.')}, which cannot be "
                f"imported, or could run any code. Pass {name}=... to load_from_checkpoint, or weights_only=False if "
                "you trust the checkpoint."
            )
    if lost := [name for name in checkpoint.get(prefix + LEFT_OUT, ()) if name not in overrides]:
        warn(
            f"These hyperparameters are objects, and are left out: {listed(lost)}. {cls.__name__} gets its defaults, "
            "and so may be another model. Pass them to load_from_checkpoint."
        )
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    holder = parameters.get(checkpoint.get(f"{prefix}hparams_name") or "")
    if holder is not None and holder.kind is not holder.VAR_KEYWORD:
        inside = {name: overrides.pop(name) for name in list(overrides) if name in saved and name not in parameters}
        saved = {holder.name: AttributeDict(saved | inside)}
    arguments = {name: value for name, value in saved.items() if takes_any or name in parameters} | overrides
    try:
        inspect.signature(cls.__init__).bind(None, **arguments)
    except TypeError as error:
        raise ConfigurationError(
            f"{cls.__name__} cannot be built from the checkpoint's hyperparameters: {error}. Give "
            "load_from_checkpoint what is missing."
        ) from None
    return cls(**arguments)
