"""One call of `Trainer.train`. The library's loop calls these methods in place of its own."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DataCollatorForLanguageModeling, TrainerCallback

from abreast._compat.huggingface_trainer import Trainer, TrainerInternals
from abreast.data.batch import GlobalBatch
from abreast.engine.base import Status
from abreast.engine.spec import ModelSpec
from abreast.errors import ConfigurationError, inform
from abreast.integrations.resume_record import ResumeRecord
from abreast.integrations.run import Run
from abreast.integrations.transformers import checkpoints
from abreast.integrations.transformers.evaluation import plain
from abreast.integrations.transformers.generation import Generation, generates
from abreast.integrations.transformers.sharded_callbacks import ShardedCallbacks
from abreast.integrations.transformers.side_metrics import SideMetrics
from abreast.integrations.transformers.steps import TrainingStep
from abreast.parallel.layout import is_sharded
from abreast.session.checkpointing import portable
from abreast.session.models import Models
from abreast.utils.patching import Patches

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class Signalled(Exception):
    """Leaves an evaluation, which a resumed run does again."""


def use_model(trainer: Trainer, run: Run) -> Models:
    """Hand the Trainer's model to the strategy."""
    session, args = run.session, trainer.args
    # It puts autocast around the model's forward. Any compiled model that it returns is left aside.
    trainer.accelerator.prepare_model(trainer.model, device_placement=False, evaluation_mode=True)
    if isinstance(collator := trainer.data_collator, DataCollatorForLanguageModeling):
        # With a generator of its own, a batch's masks would depend on which batches the rank has made before.
        patches = session.exit_stack.enter_context(closing(Patches()))
        for name in "seed", "generator":
            patches.set(collator, name, None)
    models = Models(session.config.strategy, session.comm)
    if args.torch_compile:
        compiler = partial(torch.compile, backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        models.spec = ModelSpec(compiler=compiler)
    session.use_engine(models.add(trainer.model, "model", session.settings))
    trainer.model_wrapped = trainer.model
    return models


class Training:
    def __init__(self, trainer: Trainer, run: Run, record: ResumeRecord, resumed: str | None, patches: Patches) -> None:
        self._trainer, self._internals, self.run, self._record = trainer, TrainerInternals(trainer), run, record
        self._session, self._args, self._resumed = run.session, trainer.args, resumed
        self._saved = None if resumed is None or trainer.args.ignore_data_skip else checkpoints.read_state(resumed)
        if resumed is not None and self._saved is not None:
            run.continue_from(resumed, self._saved)
        size = run.update_size_for(self._internals.batch_size, trainer.args.gradient_accumulation_steps)
        patches.set(trainer.args, "gradient_accumulation_steps", size)
        self._side_metrics = SideMetrics(trainer)
        self._step = TrainingStep(trainer, run, self._side_metrics)
        self._generation = Generation(trainer, run, patches) if generates(trainer) else None
        if self._generation is not None:
            self._side_metrics.before_batch = self._generation.before_batch
        # What the Trainer was asked to do after the latest update, and a signal has kept it from.
        self._pending: list[str] = []
        self.sharded_callbacks: ShardedCallbacks | None = None
        self._gradient_norm: Tensor | float | None = None
        self._learning_rate: float | None = None
        self._is_leaving = self.is_saving = self.has_started = False

    def prepare(self, max_steps: int, loader: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
        trainer, run, session = self._trainer, self.run, self._session
        models = use_model(trainer, run)
        if is_sharded(trainer.model):
            self.sharded_callbacks = ShardedCallbacks(trainer, session)
        self._prepare_reference_model()
        if self._internals.has_made_scheduler:
            trainer.lr_scheduler, self._internals.has_made_scheduler = None, False
        with session.engine.optimizer_construction():
            trainer.create_optimizer()
        models.follow_replacements(trainer.optimizer)
        trainer.create_scheduler(num_training_steps=max_steps)
        # The library steps its scheduler only if the optimizer has stepped, which the host must then know.
        session.engine.judges_before_stepping = self._args.fp16
        run.open_data(plain(loader), self._args.gradient_accumulation_steps)
        session.data.batch_size = self._internals.batch_size if self._generation else session.data.batch_size
        run.use_optimizers([trainer.optimizer])
        if self._resumed is not None:
            self._resume(self._resumed)
        handler = trainer.callback_handler
        handler.model, handler.optimizer, handler.lr_scheduler = trainer.model, trainer.optimizer, trainer.lr_scheduler
        handler.train_dataloader = loader
        return trainer.model, loader

    def train_epoch(self, epoch: int, steps_in_epoch: int, after_update: Callable[..., None]) -> None:
        """`after_update` is the library's own logging, evaluation and saving."""
        trainer, run, session = self._trainer, self.run, self._session
        if not self.has_started:
            self.has_started = True
            self._restore_counts()
            self._carry_out(after_update)
        if session.state.epoch < epoch:
            # It was saved after this epoch's last update, and the library counts that as the next epoch.
            next(session.data.rest_of_epoch(lambda _: None), None)
            run.end_epoch()
        session.data.announce_epoch()
        batches = run.rest_of_epoch(max_steps=trainer.state.max_steps, max_epochs=None)
        with closing(batches):
            for batch in batches if trainer.state.global_step < trainer.state.max_steps else ():
                self._train_update(batch, epoch, steps_in_epoch)
                self._carry_out(after_update)
                run.notify()
                if run.is_signalled() and not trainer.control.should_training_stop:
                    self._leave()
                if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                    break
        if not session.position.in_epoch or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
        self._call_callbacks("on_epoch_end", agree=True)
        self._carry_out(after_update)
        if not trainer.control.should_training_stop:
            run.end_epoch()

    def finish(self) -> None:
        """Before the library loads the best model."""
        if self.run.is_signalled(ask=True):
            self._leave()
        self._session.training_metrics.guard.catch_up()
        if self.sharded_callbacks is not None:
            self.sharded_callbacks.close()

    def check_for_signal(self) -> None:
        if self.run.is_signalled(ask=True):
            raise Signalled

    def save_optimizer(self, save: Callable[[], None]) -> None:
        optimizer, training = self._trainer.optimizer, self._session.train_state
        assert training is not None
        state = portable.optimizer_state_of(optimizer, training)
        with closing(Patches()) as patches:
            patches.set(optimizer, "state_dict", lambda: state)
            save()

    def save_state(self, folder: str) -> None:
        internals, generation = self._internals, self._generation
        state = self.run.state_dict() | {
            "pending": self._pending,
            "loss": (float(internals.loss_since_log), internals.step_of_last_log),
            "side_metrics": self._side_metrics.state_dict(),
            "generation": None if generation is None else generation.state_dict(),
        }
        if self._args.should_save:
            checkpoints.write_state(folder, state)

    def save_checkpoint(self, save: Callable[[], None], trial: Any) -> None:
        self._session.engine.settle()
        self.is_saving = True
        save()
        self.is_saving = False
        if self._session.comm.topology.rank == 0 and not self._args.save_only_model:
            self._record.note(self._folder(trial), is_leaving=self._is_leaving)
        self._session.comm.reduce_values([0])

    def _train_update(self, batch: GlobalBatch, epoch: int, steps_in_epoch: int) -> None:
        trainer, run, args, state = self._trainer, self.run, self._args, self._trainer.state
        first, size = run.batches_done, run.count_micro_batches(batch)
        run.batches_done += size
        self._call_callbacks("on_step_begin")
        if self._generation is not None:
            self._generation.start_update(batch, first, size)
        self._step.start_update(batch, size, first + size - 1)
        run.forward_backward(batch, self._step)
        self._add_tallies()
        for _ in range(size - 1):
            trainer.control = trainer.callback_handler.on_substep_end(args, state, trainer.control)
        max_norm = args.max_grad_norm if args.max_grad_norm > 0 else None
        norm = None
        if self._has_listeners("on_pre_optimizer_step"):
            if max_norm is not None:
                norm, max_norm = run.clip_now(trainer.optimizer, max_norm), None
            self._call_callbacks("on_pre_optimizer_step")
        status = run.optimizer_step(trainer.optimizer, max_norm)
        self._gradient_norm = self._session.engine.gradient_norm if norm is None else norm
        if self._has_listeners("on_optimizer_step"):
            self._call_callbacks("on_optimizer_step")
        self._learning_rate = self._internals.learning_rate()
        if status is not Status.OVERFLOW and not _follows_metric(trainer.lr_scheduler):
            trainer.lr_scheduler.step()
        for group in trainer.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        run.count_update()
        state.global_step += 1
        state.epoch = epoch + run.batches_done / steps_in_epoch
        self._call_callbacks("on_step_end", agree=True)

    def _add_tallies(self) -> None:
        trainer, internals, state = self._trainer, self._internals, self._trainer.state
        for tally in self._step.end_update():
            total, loss = internals.loss_since_log, tally.loss.to(internals.loss_since_log.device)
            if self._args.logging_nan_inf_filter:
                loss = torch.where(loss.isfinite(), loss, total / (1 + state.global_step - internals.step_of_last_log))
            total += loss
            trainer.current_flos += tally.operations
            state.num_input_tokens_seen += tally.tokens
            self._side_metrics.add(tally.side_metrics)
            for args, options in tally.logs:
                trainer.log(*args, **options)

    def _call_callbacks(self, event: str, *, agree: bool = False) -> None:
        """With `agree`, what a callback has asked for on any rank is done on all."""
        trainer = self._trainer
        with self.run.on_all_ranks(event):
            trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)
        self._session.engine.rejoin()
        if agree:
            self._agree()

    def _agree(self) -> None:
        control = self._trainer.control
        flags = self._session.comm.reduce_values([getattr(control, name) for name in _FLAGS], "max")
        vars(control).update(zip(_FLAGS, map(bool, flags), strict=True))

    def _carry_out(self, after_update: Callable[..., None]) -> None:
        control = self._trainer.control
        if not (control.should_log or control.should_evaluate or control.should_save):
            return
        if self._step.collects:
            self._step.lists.join()
        try:
            after_update(self._gradient_norm, self._learning_rate)
        except Signalled:
            self._pending = [name for name in ("should_evaluate", "should_save") if getattr(control, name)]
            self._leave()
        self._session.engine.rejoin()
        self._agree()

    def _has_listeners(self, event: str) -> bool:
        empty = getattr(TrainerCallback, event)
        return any(getattr(type(each), event) is not empty for each in self._trainer.callback_handler.callbacks)

    def _leave(self) -> None:
        self._is_leaving = True
        with closing(Patches()) as patches:
            patches.set(self._args, "save_only_model", False)
            self._internals.save_checkpoint(self._trainer.model, None)
        self.run.leave(self._folder(None))

    def _folder(self, trial: Any) -> str:
        return os.path.join(self._internals.output_folder(trial), f"checkpoint-{self._trainer.state.global_step}")

    def _prepare_reference_model(self) -> None:
        """TRL's frozen copy is whole on every rank, and is rank 0's, as the model is."""
        trainer, comm = self._trainer, self._session.comm
        if (reference := getattr(trainer, "ref_model", None)) is None or self.run.is_alone:
            return
        if getattr(self._args, "sync_ref_model", False) and is_sharded(trainer.model):
            raise ConfigurationError("sync_ref_model cannot mix sharded weights into a whole model. Use 'ddp'.")
        for parameter in (each for each in reference.parameters() if each.is_floating_point()):
            comm.broadcast(parameter.data)

    def _resume(self, folder: str) -> None:
        trainer, run, step = self._trainer, self.run, self._trainer.state.global_step
        with closing(Patches()) as patches:

            def load(state: dict[str, Any]) -> None:
                patches.close()
                portable.load_optimizer_state(trainer.optimizer, state, self._session.engine, folder)

            patches.set(trainer.optimizer, "load_state_dict", load)
            self._internals.load_optimizer(folder)
        if self._saved is None or not run.restore_position():
            self._saved, self._session.state.global_step = None, step
            epoch, updates = divmod(step, self._session.data.steps_per_epoch or trainer.state.max_steps)
            run.skip_to(epoch, 0 if self._args.ignore_data_skip else updates)
        inform(f"abreast: resuming at step {step} from {folder}")

    def _restore_counts(self) -> None:
        """The library has reset them since `prepare`, and has called `on_train_begin`."""
        trainer, internals, saved = self._trainer, self._internals, self._saved
        if saved is None:
            return
        loss, internals.step_of_last_log = saved["loss"]
        internals.loss_since_log += loss
        # The closing mean is that of this call's steps.
        internals.loss_before_log = -loss if math.isfinite(loss) else 0.0
        self._side_metrics.load_state_dict(saved["side_metrics"])
        if self._generation is not None:
            self._generation.load_state_dict(saved["generation"])
        for callback in trainer.callback_handler.callbacks:
            state = trainer.state.stateful_callbacks.get(type(callback).__name__)
            vars(callback).update(state.get("attributes", {}) if isinstance(state, dict) else {})
        vars(trainer.control).update(dict.fromkeys(saved["pending"], True))


def _follows_metric(scheduler: Any) -> bool:
    """The library steps these after an evaluation."""
    return any(kind.__name__ in ("ReduceLROnPlateau", "GreedyLR") for kind in type(scheduler).__mro__)
