"""A Trainer call on ranks of its own, as in a notebook or under `strategy="ddp_spawn"`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from abreast._compat.lightning import Trainer, TrainerInternals
from abreast.integrations.remote import Shared, call_on_new_ranks
from abreast.launch.launcher import Launcher


def call_elsewhere(launcher: Launcher, trainer: Trainer, work: Callable[[], Any]) -> Any:
    """The module, the callbacks, the loggers, the counters and the metrics come back as rank 0 has left them."""
    strategy, module = trainer.strategy, trainer.lightning_module
    shared = Shared(module, [*trainer.callbacks, *trainer.loggers], [trainer, strategy])
    where = strategy.config, strategy.run_state, strategy.pl.__name__
    result, state, progress, metrics = call_on_new_ranks(launcher, *where, partial(_work, trainer, work), shared)
    internals, loop = TrainerInternals(trainer), trainer.fit_loop
    trainer.state, module.trainer = state, trainer
    internals.callback_metrics, internals.logged_metrics = metrics
    loop.load_state_dict(progress)
    for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
        each.on_iteration_done()
    return result


def _work(trainer: Trainer, work: Callable[[], Any]) -> tuple[Any, ...]:
    trainer.strategy.is_spawned = True
    result = work()
    return result, trainer.state, trainer.fit_loop.state_dict(), (trainer.callback_metrics, trainer.logged_metrics)
