"""The replacement in one run of a check. It saves the weights after each update, and ends the script with its fit."""

import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from abreast._compat.lightning import Trainer
from abreast.integrations.imports import after_import, wrap
from abreast.integrations.replacement import Replacement
from abreast.integrations.run import Run
from abreast.session.run_config import RunConfig
from abreast.tools.check.runs import is_above_noise

# These would not start their ranks from this command, or need other hardware.
_IN_PLACE_OF = {"single": "ddp", "ddp_spawn": "ddp", "xla": "ddp", "xla_fsdp": "fsdp"}


class Trial(Replacement):
    """
    Args:
        options: The user's, as for `replace_trainer`.
        folder: Where the weights go, as `step-N.pt`.
        updates: After so many, the run gets a SIGTERM.
        imposed: Options that win over the user's.
    """

    def __init__(self, options: Mapping[str, Any], folder: str, updates: int, imposed: Mapping[str, Any]) -> None:
        options = {**options, **imposed, "accelerator": "cpu", "num_nodes": 1, "launcher": "auto", "logger": False}
        super().__init__(options, options.pop("ckpt_path"))
        self._folder, self._updates, self._first_step = Path(folder), updates, 0
        for name in "lightning.pytorch", "pytorch_lightning":
            after_import(name, self._redirect_output)

    def run_config(self, of_script: Mapping[str, Any]) -> RunConfig:
        given = {**of_script, **self.options}
        name = getattr(strategy := given.get("strategy", "auto"), "name", strategy)
        if self.options["devices"] > 1 and name in _IN_PLACE_OF:
            self.options["strategy"] = _IN_PLACE_OF[name]
        if not given.get("exact") and given.get("precision") != "64-true":
            self.options |= {"precision": "32-true", "compile": False}
        return super().run_config(of_script)

    def on_fit_start(self, run: Run) -> None:
        self._first_step = run.session.state.global_step

    def on_update_end(self, run: Run) -> None:
        session = run.session
        step, weights = session.state.global_step, session.gather_weights()
        if session.comm.topology.rank == 0:
            facts: dict[str, Any] = {"weights": weights, "real": _above_noise(run) if run.is_alone else {}}
            facts |= {"update_size": session.data.update_size, "exact": session.settings.exact}
            torch.save(facts | {"strategy": session.config.strategy.name}, self._folder / f"step-{step}.pt")
        if step - self._first_step >= self._updates:
            signal.raise_signal(signal.SIGTERM)
            run.is_signalled(ask=True)

    def on_fit_end(self) -> None:
        # What follows may overwrite the results of a real run.
        raise SystemExit

    def _redirect_output(self, pl: ModuleType) -> None:
        def make(stock: Callable[..., None], trainer: Trainer, *args: Any, **given: Any) -> None:
            stock(trainer, *args, **given)
            # It takes any call that a hook makes of its logger.
            trainer.loggers = [pl.loggers.logger.DummyLogger()]

        def set_up(stock: Callable[..., None], callback: Any, *args: Any, **given: Any) -> None:
            callback.dirpath = self.options["default_root_dir"]
            stock(callback, *args, **given)

        wrap(pl.Trainer, "__init__", make)
        wrap(pl.callbacks.ModelCheckpoint, "setup", set_up)


def _above_noise(run: Run) -> dict[str, torch.Tensor]:
    """For each weight that Adam trains, the elements whose gradient is more than rounding."""
    names, found = run.session.engine.state.names(), {}
    for optimizer in run.session.optimization.optimizers:
        for parameter, state in getattr(optimizer, "state", {}).items():
            squares = state.get("exp_avg_sq") if isinstance(state, dict) and "step" in state else None
            if parameter in names and isinstance(squares, torch.Tensor) and squares.shape == parameter.shape:
                found[names[parameter]] = is_above_noise(squares, float(state["step"]))
    return found
