"""The arguments that a Session and a Trainer share, checked, and the job that they lead to."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from torch import nn

from abreast.checkpoint.folder import Folder
from abreast.config import Job, Settings
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError, require_choice, require_count
from abreast.launch import local_job
from abreast.launch.command import can_rerun
from abreast.launch.launcher import Launcher
from abreast.launch.ray import RayLauncher
from abreast.launch.spawn import SpawnLauncher
from abreast.loggers import JSONLinesLogger, Logger
from abreast.session.output.screens import Screen
from abreast.strategies import Strategy, registry
from abreast.strategies.devices import read_devices

T = TypeVar("T")


@dataclass
class RunConfig:
    """Where a run takes place, what it means, and where its output goes."""

    strategy: Strategy
    settings: Settings
    # The arguments that the strategy takes over, where it has none of its own.
    placement: dict[str, Any]
    launcher: Launcher | None
    # The job that the launcher will start, if that is not on this machine.
    remote_job: Job | None
    root: Folder
    loggers: list[Logger]
    shows_progress: bool
    # Where progress is drawn, if not by this process.
    screen: Screen | None = None
    # Ends the message of a run that a signal has stopped.
    how_to_resume: str = "resume with ckpt_path='last'"
    job: Job = field(default_factory=Job)

    @staticmethod
    def from_arguments(
        *,
        accelerator: str,
        devices: Any,
        num_nodes: int | None,
        strategy: str | Strategy,
        launcher: str | Launcher,
        sync_batchnorm: bool | None,
        find_unused_parameters: bool | None,
        logger: Any,
        default_root_dir: str | os.PathLike[str] | None,
        enable_progress_bar: bool,
        **settings: Any,
    ) -> "RunConfig":
        """The arguments are those of `Trainer`. The ones not named here are fields of `Settings`."""
        switches = {"sync_batchnorm": sync_batchnorm, "find_unused_parameters": find_unused_parameters}
        require_flags(**switches, enable_progress_bar=enable_progress_bar)
        require_flags(**{name: settings.get(name) for name in ("activation_checkpointing", "exact")})
        require_count("num_nodes", num_nodes)
        require_location("default_root_dir", default_root_dir)
        chosen = registry.resolve(strategy, accelerator)
        placement = {"devices": read_devices(devices), "num_nodes": num_nodes, **switches}
        starter = launcher_named(launcher)
        asked = read_devices(devices) or chosen.own_setting("devices")
        remote = starter and starter.place(accelerator, asked, num_nodes or chosen.own_setting("num_nodes"))
        device_type = remote[0] if remote else chosen.choose_accelerator(accelerator, asked)
        config = RunConfig(
            chosen,
            chosen.amend(Settings(accelerator=device_type, **settings)),
            placement,
            starter,
            remote[1] if remote else None,
            Folder.at(default_root_dir or "."),
            instances("logger", JSONLinesLogger() if logger is True else logger or None, Logger),
            enable_progress_bar,
        )
        config.locate()
        return config

    def locate(self, module: nn.Module | None = None) -> None:
        """Find the job again: a process group may have appeared, or another run may share the strategy."""
        self.job = self.strategy.adopt(self.placement, self.settings, module, self.remote_job)

    def remote_launcher(self) -> Launcher | None:
        """The launcher that gives each call ranks of its own. None where this process is one of the ranks."""
        if self.remote_job is not None:
            return self.launcher
        if self.job.launcher != "own" or local_job.current() is not None:
            return None
        return self.launcher or (SpawnLauncher() if self.strategy.spawns or not can_rerun() else None)

    def connect(self) -> Communicator:
        """Start or join the ranks."""
        return self.strategy.connect(self.job, self.settings)

    def describe(self, settings: Settings) -> dict[str, Any]:
        """What all ranks must agree on, and loggers are told."""
        return {
            "strategy": self.strategy.name,
            "world_size": self.job.world_size,
            "sync_batchnorm": self.strategy.sync_batchnorm,
            "find_unused_parameters": self.strategy.find_unused_parameters is not False,
            **asdict(settings),
        }


def instances(name: str, given: Any, kind: type[T]) -> list[T]:
    """`None`, one object or several, as a list."""
    items: list[Any] = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            is_class = isinstance(item, type) and issubclass(item, kind)
            advice = f"Call it: {item.__name__}(...)." if is_class else f"Subclass abreast's {kind.__name__}."
            raise ConfigurationError(f"{name} holds {item!r}, which is not a {kind.__name__} object. {advice}")
    return items


def launcher_named(given: object) -> Launcher | None:
    if isinstance(given, Launcher):
        return given
    require_choice("launcher", given, ("auto", "spawn", "ray"))
    return None if given == "auto" else SpawnLauncher() if given == "spawn" else RayLauncher()


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None and not isinstance(value, bool):
            raise ConfigurationError(f"{name} must be True or False, not {value!r}.")


def require_location(name: str, given: object) -> None:
    if given is not None and (not isinstance(given, str | os.PathLike) or given == ""):
        raise ConfigurationError(f"{name} must be a path or a URL, not {given!r}.")
