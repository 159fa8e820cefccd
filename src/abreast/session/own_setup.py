"""The set-up of a hand-written loop: its models, optimizers and data, which may come in any order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from abreast.checkpoint.folder import Location
from abreast.data.batch import GlobalBatch
from abreast.engine.base import Engine
from abreast.errors import CheckpointError, ConfigurationError, warn
from abreast.session.batches import Batches
from abreast.session.checkpointing.weights import load_weights
from abreast.session.core import SessionCore
from abreast.session.models import Models, build_engine
from abreast.session.own_evaluation import one_loader
from abreast.session.own_loop import NEXT_BATCH, OwnLoop
from abreast.session.tracked import Tracked
from abreast.utils.optimizers import Optimization, is_optimizer, needs_closure
from abreast.utils.randomness import RandomState, preserved_random_state
from abreast.utils.spans import span


class OwnSetup:
    """Collects them until the first batch or `resume`, and then starts the training."""

    def __init__(self, session: SessionCore, loop: OwnLoop, models: Models, tracked: Tracked) -> None:
        self._session, self._loop, self._models, self._tracked = session, loop, models, tracked
        self.optimizers: list[Optimizer] = []
        self.batches: Batches | None = None
        self._has_told_length = self._is_set_for_evaluation = False

    @property
    def can_train(self) -> bool:
        return self._session.has_model and bool(self.optimizers) and self.batches is not None

    def require_open(self, name: str) -> None:
        if self._loop.has_started:
            way_out = " To evaluate another checkpoint, resume it in a new Session." if name == "resume" else ""
            raise ConfigurationError(
                f"{name} comes too late: the run has begun, with its first batch, resume or save. Call it before "
                f"those.{way_out}"
            )

    def add_model(self, given: nn.Module | Callable[[], nn.Module], name: str) -> nn.Module:
        session = self._session
        session.drop_engine()
        self._use_engine(self._models.add(given, name, session.settings))
        for optimizer in self.optimizers:
            self._models.follow_replacements(optimizer)
        self._loop.note_random_state()
        return self._models.by_name[name]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if not is_optimizer(optimizer):
            raise ConfigurationError(f"setup_optimizer takes an optimizer, not a {type(optimizer).__name__}.")
        if needs_closure(optimizer):
            raise ConfigurationError(
                f"{type(optimizer).__name__} runs the model itself, through a closure, which a Session does not do. "
                "Use the Trainer, with manual optimization."
            )
        self._models.follow_replacements(optimizer)
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def add_loader(self, given: Iterable[Any], weight: Callable[[Any], Any] | None) -> Batches:
        loader = one_loader(given, "training")
        if self.batches is not None:
            return Batches(loader, weight, _ForEvaluation())
        with preserved_random_state(self._session.comm.device):
            self._session.open_training_data(loader)
        self._loop.note_random_state()
        self.batches = Batches(loader, weight, self)
        return self.batches

    def adopt_metric_objects(self) -> None:
        if self._session.has_model:
            objects, device = self._session.metric_logger.objects, self._session.engine.device
            objects.outside = {f"tracked:{name}": metric.to(device) for name, metric in self._tracked.metrics.items()}
            objects.find()

    def prepare_evaluation(self) -> None:
        session = self._session
        if self._loop.has_started:
            session.engine.settle()
        elif not self._is_set_for_evaluation:
            self._is_set_for_evaluation = True
            session.engine.start_evaluating()

    def resume(self, path: Location, *, weights_only: bool) -> bool:
        session = self._session
        if weights_only and not self.can_train:
            load_weights(session.run_finder.open(path), session.engine, session.comm, strict=False)
            return True
        self._require_parts("resume")
        self._loop.note_random_state()
        before = session.state.seed, session.data.update_size
        checkpoint = session.choose_checkpoint(None if weights_only else path)
        if (session.state.seed, session.update_size_for(session.data.batch_size)) != before:
            self._reopen_data()
        if weights_only and checkpoint is None:
            load_weights(session.run_finder.open(path), session.engine, session.comm, strict=False)
        self.start()
        RandomState.load(self._tracked.random_state, session.comm.device)
        return weights_only or checkpoint is not None

    def start(self) -> None:
        session = self._session
        if self._loop.has_started:
            return
        self._require_parts("Training")
        if self._is_set_for_evaluation:
            module = session.engine.module
            session.drop_engine()
            self._use_engine(
                build_engine(session.config.strategy, session.comm, session.settings, module, self._models.spec)
            )
        # A strategy's own configuration may have to agree with the optimizers.
        if session.build_optimizers(replace(self._models.spec, configure_optimizers=self.optimizers.copy)).schedules:
            raise ConfigurationError(
                "The strategy's config has a scheduler, which a loop of your own would never step. Remove that "
                "section, and build the scheduler in the script."
            )
        self._loop.start(Optimization(list(self.optimizers)))

    @span("entry")
    def batches_until(self, step: int | None, epoch: int | None) -> Iterator[GlobalBatch]:
        session, loop, is_first = self._session, self._loop, True
        while True:
            if not session.is_open:
                raise ConfigurationError(
                    "These batches belong to a Session that has ended. Keep the loop in its `with`."
                )
            with loop.call(NEXT_BATCH):
                if is_first:
                    self.start()
                    session.state.stage, is_first = "train", False
                    session.output.set_limits(replace(session.settings, max_steps=step, max_epochs=epoch))
                batch = loop.next_batch(step, epoch)
            if batch is None:
                return
            yield batch
            loop.batch_finished()

    def steps_per_epoch(self) -> int | None:
        self._has_told_length = True
        return self._session.data.steps_per_epoch

    def rest_of_epoch(self) -> Iterator[GlobalBatch]:
        if self._loop.was_left_early:
            warn(
                "The previous loop over these batches was left by `break`, so this one continues its epoch, where a "
                "plain loader would start a new one. For shorter epochs, give the loader a sampler with num_samples. "
                "To continue on purpose, use batches.until(...)."
            )
        return self.batches_until(None, self._session.state.epoch + 1)

    def _use_engine(self, engine: Engine) -> None:
        session, self._is_set_for_evaluation = self._session, False
        session.use_engine(engine)
        engine.refuses_partial_reads = True
        session.training_metrics.report_loop_values_by_step()
        session.metric_logger.buffer, session.metric_logger.has_steps = session.training_metrics.loop_buffer, True
        self.adopt_metric_objects()

    def _reopen_data(self) -> None:
        """Under the seed and the K of the run that is resumed."""
        assert self.batches is not None
        session, before = self._session, self._session.data
        before.loader.close()
        if (
            session.open_training_data(self.batches.loader).steps_per_epoch != before.steps_per_epoch
            and self._has_told_length
        ):
            raise CheckpointError(
                f"len(batches) was {before.steps_per_epoch}, but a resumed run keeps its global batch, with "
                f"which it is {session.data.steps_per_epoch}. Pass micro_batches_per_step={session.data.update_size}."
            )

    def _require_parts(self, purpose: str) -> None:
        parts = {
            "setup_model": self._session.has_model,
            "setup_optimizer": self.optimizers,
            "setup_loader": self.batches,
        }
        if missing := [name for name, part in parts.items() if not part]:
            way_out = " To load weights alone, pass weights_only=True." if purpose == "resume" else ""
            raise ConfigurationError(f"{purpose} needs {' and '.join(missing)} to have been called before it.{way_out}")


class _ForEvaluation:
    """The source of any loader after the first. A checkpoint has the position in one."""

    def _refuse(self, *_: Any) -> Any:
        raise ConfigurationError(
            "A Session trains on the first loader that setup_loader is given. Pass this one to evaluate or predict; "
            "to train on both, join them in one loader."
        )

    batches_until = steps_per_epoch = rest_of_epoch = _refuse
