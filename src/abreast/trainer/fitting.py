"""Putting a fit together: its folder, its data, its engine, and what it resumes."""

import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from abreast.checkpoint import runs
from abreast.checkpoint.choice import best_of, find_run, newest_intact
from abreast.checkpoint.folder import Location
from abreast.checkpoint.reader import Checkpoint
from abreast.config import Settings
from abreast.data.loaders import batch_size_of
from abreast.engine.spec import specified
from abreast.errors import ConfigurationError, inform
from abreast.launch import local_job, restarts, slurm
from abreast.parallel.optimizers.agreement import require_same_optimization
from abreast.session.checkpointing.manager import CheckpointManager
from abreast.session.checkpointing.restore import Restorer, seed_to_resume, update_size_to_resume
from abreast.session.checkpointing.snapshot import Fit
from abreast.session.checkpointing.weights import load_weights
from abreast.session.output.plan import describe_plan
from abreast.session.run_folder import RunFolder
from abreast.session.signals import leaving_for, signals_noted
from abreast.session.steps import bound_step
from abreast.trainer import arguments
from abreast.trainer.call import Call
from abreast.trainer.datamodule import DataModule
from abreast.trainer.fit_loop import FitLoop
from abreast.trainer.model_checkpoint import ModelCheckpoint
from abreast.trainer.module import Module
from abreast.utils.modes import enter_training

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

_LAST_BREATH_SECONDS = 120.0


def training_data(module: Module, given: Any, settings: Settings, data_size: int) -> tuple[Iterable[Any], int]:
    """The loader, and how many of its batches make an update."""
    loader, *more = arguments.loaders_from(given, module, "train_dataloader", "training", required=True)
    if more:
        raise ConfigurationError(
            "fit takes one training loader, not a list. Join the datasets with ConcatDataset, or pass an "
            "iterable that draws from each."
        )
    return loader, settings.micro_batches_per_update(batch_size_of(loader), data_size)


def _validation_data(module: Module, given: Any, settings: Settings) -> list[Iterable[Any]]:
    if settings.limit_val_batches == 0:
        return []
    loaders = arguments.loaders_from(given, module, "val_dataloader", "validation", required=False)
    if loaders:
        bound_step(module, "validation")
    for name in "val_check_interval", "check_val_every_n_epoch":
        if not loaders and getattr(settings, name) is not None:
            raise ConfigurationError(f"{name} is set, but fit has no validation data. Pass some, or leave it out.")
    return loaders


class Fitting:
    def __init__(self, trainer: "Trainer", call: Call) -> None:
        self._trainer = trainer
        self._call = call
        self._started = time.monotonic()
        # A rank that is repeating what rank 0 did before it started the others writes nothing.
        policies = [] if local_job.is_replaying_script() else trainer.callbacks
        self._policies = [callback for callback in policies if isinstance(callback, ModelCheckpoint)]
        self._writes = not local_job.is_replaying_script() and bool(self._policies or trainer._keeps_logs)
        self._folder: RunFolder | None = None
        self._attempts: dict[str, str] = {}
        # That of an earlier life of this job which ended before its first checkpoint.
        self._first_update_size: int | None = None

    def run(self, train: Any, val: Any, ckpt_path: Location | None, *, weights_only: bool) -> None:
        trainer, call = self._trainer, self._call
        call.stack.enter_context(signals_noted(trainer._progress, call.comm, saves=bool(self._policies)))
        resumed = self._find_own_run()
        start_from = None
        if resumed is None and ckpt_path is not None:
            if weights_only:
                start_from = call.open_checkpoint(ckpt_path)
            else:
                resumed = self._find_resumed(ckpt_path)
        call.begin(None if resumed is None else seed_to_resume(resumed, trainer._settings.seed))
        fit = self._assemble(train, val, resumed, start_from)
        continues, trainer._run_folder = self._folder is not None, None
        if self._writes:
            self._open_folder(fit.facts["update_size"])
        keeper = fit.run.keeper = CheckpointManager(
            fit,
            call.writer,
            self._folder.folder if self._folder else None,
            self._policies,
            self._folder.upload if self._folder else lambda: None,
        )
        if resumed is not None:
            keeper.resume(Restorer(resumed, fit), in_the_same_folder=continues)
            inform(
                f"abreast: resuming at step {trainer.global_step} (epoch {trainer.current_epoch}) from {resumed.folder}"
            )
        extras = fit.facts | ({"resumed_at_step": trainer.global_step} if continues else {})
        call.start_loggers(fit.run, self._folder, **extras)
        trainer._fit, call.keeper = fit, keeper
        fit.loop.fit()
        self._conclude(fit, keeper)

    def _find_own_run(self) -> Checkpoint | None:
        """A job that its launcher has started again goes on where it was, wherever it first began."""
        comm, root = self._call.comm, self._trainer._root
        if not self._writes:
            return None
        attempts = {
            name: attempt
            for each in reversed(comm.gather_object(restarts.attempts()))
            for name, attempt in each.items()
        }
        self._attempts = attempts
        run = comm.on_first_rank(lambda: runs.run_of_an_earlier_attempt(root, attempts) if attempts else None)
        if run is None:
            return None
        self._folder = RunFolder(run, comm, self._call.stack)
        # Its rank 0 may be on a node that is cut off, and that takes as long to give up as this one did.
        self._folder.lock(patience=_LAST_BREATH_SECONDS)
        self._first_update_size = comm.on_first_rank(lambda: runs.record_of(run).get("update_size"))
        checkpoint = newest_intact(run, comm)
        if checkpoint is None:
            inform(f"abreast: this job has been restarted before {run} had a checkpoint.")
        return checkpoint

    def _find_resumed(self, ckpt_path: Location) -> Checkpoint | None:
        trainer, call = self._trainer, self._call
        root = trainer._root
        run, named = call.comm.on_first_rank(lambda: find_run(ckpt_path, root, trainer._run_folder))
        if ckpt_path == "best" and run is not None:
            named = call.comm.on_first_rank(lambda: best_of(run, call.is_monitored))
        # From an older checkpoint, a new run branches off, so that the later ones stay.
        at_its_end = run is not None and (
            named is None or call.comm.on_first_rank(lambda: runs.checkpoints_in(run)[-1:]) == [named]
        )
        if run is not None and at_its_end and self._writes and run.parent.parent == root and self._folder is None:
            self._folder = RunFolder(run, call.comm, call.stack)
            self._folder.lock()
        if named is not None:
            return call.open_checkpoint(str(named))
        checkpoint = None if run is None else newest_intact(run, call.comm)
        if checkpoint is None and ckpt_path != "last":
            return call.open_checkpoint(ckpt_path)
        if checkpoint is None:
            inform(f"abreast: no checkpoint has been written under {root}, so this run starts afresh.")
        return checkpoint

    def _assemble(self, train: Any, val: Any, resumed: Checkpoint | None, start_from: Checkpoint | None) -> Fit:
        trainer, call = self._trainer, self._call
        module, settings, topology = call.module, call.settings, call.comm.topology
        call.set_up_data(train, val)
        loader, update_size = training_data(module, train, settings, topology.data_size)
        batch_size = batch_size_of(loader)
        if resumed is not None:
            update_size = update_size_to_resume(resumed, settings, batch_size, update_size)
        elif self._first_update_size is not None:
            update_size = self._first_update_size
        val_loaders = trainer.val_dataloaders = _validation_data(module, val, settings)
        (feed,) = call.open_feeds([loader], "training")
        val_feeds = call.open_feeds(val_loaders, "validation")
        steps_per_epoch = feed.keep_position(update_size)
        if steps_per_epoch is None and isinstance(share := settings.val_check_interval, float):
            raise ConfigurationError(f"val_check_interval={share} needs an epoch's length. Give a number of steps.")
        trainer.estimated_stepping_batches = settings.total_steps(steps_per_epoch)
        run = call.build_run()
        run.steps_per_epoch = steps_per_epoch
        if start_from is not None:
            load_weights(start_from, run.engine, strict=False)
        call.reseed("configure_optimizers")
        with specified(module, trainer._spec(module)), run.engine.optimizer_construction():
            run.optimization = trainer.strategy.optimization_for(module, batch_size, update_size)
        trainer._optimizers = run.optimization.optimizers
        require_same_optimization(run.optimization, run.engine.state.names(), call.comm)
        run.engine.start_training(run.optimization, update_size)
        enter_training(module)
        plan = partial(describe_plan, trainer.strategy, topology, settings, run.seed, batch_size, update_size)
        facts = {
            "strategy": trainer.strategy.name,
            "world_size": topology.world_size,
            "data_size": topology.data_size,
            "batch_size": batch_size,
            "update_size": update_size,
            "total_steps": trainer.estimated_stepping_batches,
        }
        loop = FitLoop(run, feed, val_feeds, update_size, plan)
        call.stack.callback(loop.close)
        return Fit(run, loop, feed, trainer.callbacks, train if isinstance(train, DataModule) else None, facts)

    def _open_folder(self, update_size: int) -> None:
        if self._folder is None:
            call = self._call
            self._folder = RunFolder(RunFolder.make(self._trainer._root, call.comm), call.comm, call.stack)
            self._folder.lock()
        self._trainer._run_folder = self._folder.folder
        self._folder.adopt(self._attempts, update_size)
        if self._policies:
            self._folder.require_writable_by_all()

    def _conclude(self, fit: Fit, keeper: CheckpointManager) -> None:
        trainer, loop = self._trainer, fit.loop
        if loop.signal is not None:
            newest = keeper.newest
            saved = f"Saved {newest.path}; {trainer._how_to_resume}." if newest else "Nothing was saved."
            cause = "Ctrl-C" if loop.signal == "interrupt" else "a signal"
            inform(f"abreast: stopped by {cause} after step {trainer.global_step}. {saved}")
            self._requeue_if_warned(has_saved=newest is not None)
            local_job.allow_exit_codes()
            raise leaving_for(loop.signal)
        if self._call.display is not None:
            dropped = f", {loop.dropped_updates} of them dropped" if loop.dropped_updates else ""
            where = f" The run is in {trainer._run_folder}." if trainer._run_folder else ""
            title = (
                f"Trained for {trainer.global_step} steps{dropped} in {time.monotonic() - self._started:.1f} s.{where}"
            )
            self._call.display.show_table(title, {"value": trainer._metrics})

    def _requeue_if_warned(self, *, has_saved: bool) -> None:
        """SIGUSR1 is Slurm's warning of the time limit. SIGTERM may be `scancel`, which must stay final."""
        comm = self._call.comm
        warned = comm.reduce_values(["warning" in self._trainer._progress.signals])[0]
        if not warned or (job := slurm.job_name()) is None:
            return
        local_job.refuse_restart()
        # All ranks wait for it, since the first to exit may end the step.
        refusal = f"Slurm job {job} is not requeued, since it would start from the beginning."
        inform(f"abreast: {comm.on_first_rank(lambda: slurm.requeue(job)) if has_saved else refusal}")
