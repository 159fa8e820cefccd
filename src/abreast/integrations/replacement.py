"""The options that `replace_trainer` was given, for as long as they apply."""

import copy
import inspect
import itertools
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar

from abreast.config import Settings
from abreast.errors import ConfigurationError, suggestion
from abreast.session.run_config import RunConfig
from abreast.strategies import registry
from abreast.strategies.devices import read_devices
from abreast.trainer.trainer import Trainer

if TYPE_CHECKING:
    from abreast.integrations.run import Run

# The Session acts on these. An adapter passes each of the others to its library, or refuses it.
OF_THE_SESSION = (
    *("accelerator", "devices", "num_nodes", "strategy", "launcher", "precision", "seed"),
    *("global_batch_size", "micro_batches_per_step", "sync_batchnorm", "find_unused_parameters"),
    *("activation_checkpointing", "compile", "exact", "exact_threads", "max_non_finite_steps", "hang_timeout"),
)
_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(Trainer).parameters.items()}


class Replacement:
    """What `replace_trainer` returns. As a context manager, it ends the replacement with its block."""

    current: ClassVar["Replacement | None"] = None

    def __init__(self, options: Mapping[str, Any], ckpt_path: str | None = None) -> None:
        for name, value in options.items():
            if name not in _DEFAULTS:
                raise ConfigurationError(f"The Trainer has no argument {name!r}. {suggestion(name, _DEFAULTS)}")
            if (name == "callbacks" and value) or (name == "logger" and value not in (None, False)):
                raise ConfigurationError(f"A replaced trainer runs its own library's {name}. Set that in the script.")
        self.options = {name: value for name, value in options.items() if value is not None and name != "callbacks"}
        self.ckpt_path = ckpt_path
        # Whether these options come from the command line, and so win over a `replace_trainer` in the script.
        self.is_final = False
        self._fits = itertools.count()
        self._outer: Replacement | None = None

    def check(self) -> None:
        """Raise now for a value that no script could make right."""
        settings = {field.name: self.options[field.name] for field in fields(Settings) if field.name in self.options}
        Settings(**{name: value for name, value in settings.items() if name in OF_THE_SESSION})
        read_devices(self.options.get("devices", "auto"))
        registry.resolve(self.options.get("strategy", "auto"), self.options.get("accelerator", "auto"))

    def activate(self) -> "Replacement":
        """Gives the replacement that is now in force."""
        active, outer = self, Replacement.current
        if outer is not None and outer.is_final:
            active = copy.copy(outer)
            active.options, active.ckpt_path = self.options | outer.options, outer.ckpt_path or self.ckpt_path
        active._outer, Replacement.current = outer, active  # noqa: SLF001 (of this class)
        return active

    def on_fit_start(self, run: "Run") -> None:
        """All ranks call it before the first update. Like the next two, it is for `abreast check`."""

    def on_update_end(self, run: "Run") -> None:
        pass

    def on_fit_end(self) -> None:
        pass

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, *error: object) -> None:
        Replacement.current = self._outer

    def __reduce__(self) -> tuple[Any, ...]:
        return Replacement, (self.options, self.ckpt_path)

    def next_fit(self) -> int:
        """The number of a fit among the script's, by which a restarted script finds its checkpoint."""
        return next(self._fits)

    def for_the_library(self, library: str, known: Collection[str]) -> dict[str, Any]:
        """The options that the Session does not act on."""
        options = {name: value for name, value in self.options.items() if name not in OF_THE_SESSION}
        for name in options.keys() - set(known):
            raise ConfigurationError(f"{library} has nothing that {name} could set. Leave it out.")
        return options

    def run_config(self, of_script: Mapping[str, Any]) -> RunConfig:
        """The script's placement and precision, under these options. The library does all saving and showing."""
        given = _DEFAULTS | dict(of_script) | self.options
        arguments = {name: given[name] for name in OF_THE_SESSION}
        return RunConfig.from_arguments(**arguments, logger=False, default_root_dir=None, enable_progress_bar=False)
