"""A Trainer call that a launcher runs on ranks of its own, and what the caller gets back from them."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from abreast.distributed.local import LocalCommunicator
from abreast.errors import ConfigurationError
from abreast.launch.launcher import Launcher, Messenger, Signal
from abreast.launch.output import guard_output
from abreast.launch.payload import Payload, Received, obstacle_to
from abreast.session.output.screens import RelayedScreen, screen_here
from abreast.session.output.terminal import notices_shown, warnings_shown_once
from abreast.session.signals import Preempted, leaving_for
from abreast.trainer.arguments import users_module
from abreast.trainer.datamodule import DataModule
from abreast.trainer.module import Module
from abreast.trainer.worker_result import WorkerResult
from abreast.utils.randomness import CPU

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

# What belongs to the calling process, and the value that a rank starts with.
_LEFT_BEHIND = dict.fromkeys(("model", "_engine", "_fit", "_comm", "_launcher", "_job_elsewhere")) | {"_optimizers": ()}


def _conditions() -> dict[str, Any]:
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
    trainer: "Trainer"
    method: Callable[..., Any]
    arguments: dict[str, Any]
    seconds_between_frames: float
    brings_back: bool
    conditions: dict[str, Any] = field(default_factory=_conditions)

    def run(self, received: Received, tell: Messenger) -> Any:
        trainer = self.trainer
        self._take_on_conditions()
        trainer._screen = RelayedScreen(self.seconds_between_frames, lambda *call: tell(("screen", *call)))
        warnings.showwarning = _relayed(tell)
        result, cause = None, None
        try:
            result = self.method(trainer, **self.arguments)
        except Preempted as leaving:
            # Kept, since repeated signals are ignored for as long as it lives.
            self._leaving, cause = leaving, leaving.cause
        result_on_rank_0 = WorkerResult.of(trainer, received.obstacle_to) if self.brings_back else None
        return (result, cause, result_on_rank_0) if trainer.is_global_zero else None

    def stop(self, cause: Signal) -> bool:
        if self.method.__name__ != "fit" or self.trainer._call is None:
            return False
        self.trainer._progress.signals.add(cause)
        return True

    def _take_on_conditions(self) -> None:
        given = self.conditions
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
        known = next(kind for kind in category.__mro__ if kind.__module__ in ("builtins", "abreast.errors"))
        tell(("warning", str(message), known, filename, lineno))

    return relay


@guard_output()
def run_away(
    trainer: "Trainer", launcher: Launcher, method: Callable[..., Any], model: Module, **arguments: Any
) -> Any:
    module, screen = users_module(model), screen_here()

    def hear(message: tuple[Any, ...]) -> None:
        kind, *content = message
        if kind == "screen":
            getattr(screen, content[0])(*content[1])
        else:
            warnings.warn_explicit(*content)

    own = {id(each) for each in (trainer, *trainer.callbacks, *trainer.loggers, *module.modules())}
    own |= {id(parameter) for parameter in module.parameters()}
    errand = RemoteCall(
        trainer, method, {"model": model, **arguments}, screen.seconds_between_frames, launcher.brings_back
    )
    payload = Payload(errand, lambda value: id(value) in own or isinstance(value, Dataset | DataLoader | DataModule))
    with closing(screen), notices_shown(True), warnings_shown_once(LocalCommunicator(CPU), shown=True):
        with _without_process_state(trainer):
            _require_sendable(trainer, module, arguments)
            result, cause, result_on_rank_0 = launcher.run(payload, trainer._job, trainer._settings.accelerator, hear)
        if result_on_rank_0 is not None:
            result_on_rank_0.bring_to(trainer, module)
    if cause is not None:
        raise leaving_for(cause)
    return result


@contextmanager
def _without_process_state(trainer: "Trainer") -> Iterator[None]:
    kept = {name: getattr(trainer, name, None) for name in _LEFT_BEHIND}
    vars(trainer).update(_LEFT_BEHIND)
    try:
        yield
    finally:
        vars(trainer).update(kept)


def _require_sendable(trainer: "Trainer", module: nn.Module, arguments: dict[str, Any]) -> None:
    parts = {f"the argument {name}": value for name, value in arguments.items()}
    for owner in module, *trainer.callbacks, *trainer.loggers, trainer.strategy:
        state = owner.__getstate__() if "__getstate__" in dir(type(owner)) else vars(owner)
        attributes = state if isinstance(state, dict) else {"state": state}
        parts |= {f"{type(owner).__name__}.{name}": value for name, value in attributes.items()}
    if obstacle_to(parts) is None:
        return
    for name, value in parts.items():
        if (obstacle := obstacle_to(value)) is not None:
            raise ConfigurationError(
                f"This call runs on ranks of its own, and {name} cannot be sent to them ({obstacle}). Make it in "
                "setup() or in a DataModule, so that each rank has its own, or use devices=1."
            )
