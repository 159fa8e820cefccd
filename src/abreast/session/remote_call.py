"""Running a function on ranks that a launcher starts for it, while this process waits and shows their output."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from abreast.distributed.local import LocalCommunicator
from abreast.errors import AbreastWarning, ConfigurationError
from abreast.launch.launcher import Launcher, Messenger, Signal
from abreast.launch.output import guard_output
from abreast.launch.payload import Payload, Received, obstacle_to
from abreast.session.output.screens import RelayedScreen, screen_here
from abreast.session.output.terminal import notices_shown, warnings_shown_once
from abreast.session.run_config import RunConfig
from abreast.session.signals import Preempted, leaving_for
from abreast.session.state import RunState
from abreast.utils.randomness import CPU


def _process_settings() -> dict[str, Any]:
    """What the caller may have set for its whole process."""
    return {
        "seed": torch.initial_seed(),
        "dtype": torch.get_default_dtype(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "level": logging.getLogger("abreast").level,
        "argv": sys.argv,
    }


@dataclass
class RemoteCall:
    """It is pickled whole, so on a rank `work` still refers to `config` and `state`.

    Args:
        work: What each rank runs. The caller gets rank 0's result.
        collect: Runs on each rank afterwards, also after a signal, and gives what else rank 0 is to send back.
    """

    config: RunConfig
    state: RunState
    work: Callable[[], Any]
    collect: Callable[[Received], Any] | None = None
    seconds_between_frames: float = 0.0
    process_settings: dict[str, Any] = field(default_factory=_process_settings)

    def run(self, received: Received, tell: Messenger) -> Any:
        """On a rank."""
        self._apply_process_settings()
        self.config.screen = RelayedScreen(self.seconds_between_frames, lambda *call: tell(("screen", *call)))
        warnings.showwarning = _relayed(tell)
        result, cause = None, None
        try:
            result = self.work()
        except Preempted as leaving:
            # Kept, since repeated signals are ignored for as long as it lives.
            self._leaving, cause = leaving, leaving.cause
        self.state.signals.clear()
        collected = None if self.collect is None else self.collect(received)
        return (result, cause, collected) if self.config.job.rank == 0 else None

    def stop(self, cause: Signal) -> bool:
        if self.state.handles_signals:
            self.state.signals.add(cause)
        return self.state.handles_signals

    def _apply_process_settings(self) -> None:
        given = self.process_settings
        torch.manual_seed(given["seed"])
        torch.set_default_dtype(given["dtype"])
        torch.set_float32_matmul_precision(given["matmul"])
        torch.use_deterministic_algorithms(given["deterministic"], warn_only=given["warn_only"])
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = given["cudnn"]
        logging.getLogger("abreast").setLevel(given["level"])
        sys.argv = given["argv"]


def _relayed(tell: Messenger) -> Callable[..., None]:
    def relay(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        # A class that only the ranks have imported, or that was sent to them, would not be found by its name.
        known = next(kind for kind in category.__mro__ if kind.__module__ in ("builtins", AbreastWarning.__module__))
        tell(("warning", str(message), known, filename, lineno))

    return relay


@guard_output()
def call_remotely(
    launcher: Launcher,
    call: RemoteCall,
    parts: Mapping[str, Any],
    stays: Callable[[object], bool],
    take_back: Callable[[Any], None],
) -> Any:
    """Returns rank 0's result, or raises what a rank has raised.

    Args:
        parts: By name, the objects of the user's that `call` holds, for naming one that cannot be sent.
        stays: True of the objects that the reply is to refer to, and not to copy.
        take_back: Is given what `call.collect` gave on rank 0.
    """
    screen, config = screen_here(), call.config
    call.seconds_between_frames = screen.seconds_between_frames

    def hear(message: tuple[Any, ...]) -> None:
        kind, *content = message
        if kind == "screen":
            getattr(screen, content[0])(*content[1])
        else:
            warnings.warn_explicit(*content)

    with closing(screen), notices_shown(True), warnings_shown_once(LocalCommunicator(CPU), shown=True):
        with _as_on_a_rank(config):
            _require_sendable(parts)
            result, cause, collected = launcher.run(Payload(call, stays), config.job, config.settings.accelerator, hear)
        if collected is not None:
            take_back(collected)
    if cause is not None:
        raise leaving_for(cause)
    return result


@contextmanager
def _as_on_a_rank(config: RunConfig) -> Iterator[None]:
    kept, config.launcher, config.remote_job = (config.launcher, config.remote_job), None, None
    try:
        yield
    finally:
        config.launcher, config.remote_job = kept


def _require_sendable(parts: Mapping[str, Any]) -> None:
    if obstacle_to(parts) is None:
        return
    for name, value in parts.items():
        if (obstacle := obstacle_to(value)) is not None:
            raise ConfigurationError(
                f"This call runs on ranks of its own, and {name} cannot be sent to them ({obstacle}). Make it in "
                "setup(), in a DataModule or in the launched function, so that each rank has its own, or use devices=1."
            )
