"""What runs in place of the Trainer's methods. Each function gets the library's own, and its arguments by name."""

import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from abreast._compat.huggingface_trainer import SET_UP_DEVICES, WRAPPED, Trainer, TrainerInternals
from abreast.config import Job
from abreast.errors import ConfigurationError, warn
from abreast.integrations.messages import wait_for_save
from abreast.integrations.remote import Shared, call_on_new_ranks
from abreast.integrations.resume_record import ResumeRecord
from abreast.integrations.run import Run
from abreast.integrations.transformers import checkpoints
from abreast.integrations.transformers.arguments import Placement, place
from abreast.integrations.transformers.evaluation import evaluate
from abreast.integrations.transformers.training import Training, use_model
from abreast.parallel.layout import is_sharded
from abreast.session.checkpointing.portable import is_replicated
from abreast.session.state import RunState
from abreast.strategies.memory import memory_per_device
from abreast.utils.patching import Patches

Stock = Callable[..., Any]


@dataclass
class _Past:
    """Of a Trainer that has made a call on all ranks. It is found by the Trainer's Accelerator."""

    placement: Placement
    # While it trains.
    record: ResumeRecord | None = None
    training: Training | None = None
    # The optimizer that a sharding strategy has left with only this rank's part of the state.
    spent_optimizer: Any = None


_pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()


def job_of(accelerator: Any) -> Job:
    """Until its Trainer has made a call, each process is its own main one, as TRL's data preparation needs."""
    return _pasts[accelerator].placement.config.job if accelerator in _pasts else Job()


def wait_for_everyone(stock: Stock, accelerator: Any) -> None:
    if (past := _pasts.get(accelerator)) is None or past.placement.config.remote_launcher() is not None:
        stock(accelerator)
    elif past.training is None:
        past.placement.config.connect().reduce_values([0])


def gather_or_reduce(stock: Stock, accelerator: Any, *args: Any, **options: Any) -> Any:
    past = _pasts.get(accelerator)
    config = None if past is None or past.placement.is_one_process else past.placement.config
    if config is not None and config.job.world_size > 1 and config.remote_launcher() is None:
        warn(
            f"accelerator.{stock.__name__} gives only this rank's values, since Accelerate sees one process. Share "
            "work out by accelerator.num_processes, which is 1, or gather with torch.distributed."
        )
    return stock(accelerator, *args, **options)


def _training_of(trainer: Trainer) -> Training | None:
    return _pasts[trainer.accelerator].training if trainer.accelerator in _pasts else None


def _train(placement: Placement, stock: Stock, trainer: Trainer, **given: Any) -> Any:
    record = ResumeRecord(trainer.args.output_dir, placement.replacement, placement.replacement.next_fit())
    given["resume_from_checkpoint"] = checkpoints.choose(
        record, given.get("resume_from_checkpoint"), trainer.args.output_dir
    )
    _pasts.setdefault(trainer.accelerator, _Past(placement)).record = record
    return stock(trainer, **given)


def _loop(placement: Placement, stock: Stock, trainer: Trainer, **given: Any) -> Any:
    config, state = placement.config, RunState(placement.config.settings.seed)
    config.locate()
    record = _pasts[trainer.accelerator].record
    assert record is not None
    if (launcher := config.remote_launcher()) is None:
        return _train_here(placement, trainer, record, state, given)
    own_callbacks = [c for c in trainer.callback_handler.callbacks if hasattr(c, "state") or _is_the_scripts(c)]
    shared = Shared(trainer.model, own_callbacks, [trainer, trainer.args])
    work = partial(_train_on_new_rank, placement, trainer, record, state, given)
    with closing(Patches()) as patches:
        # Accelerate keeps its state in the process.
        for name in "accelerator", "gather_function":
            patches.set(trainer, name, None)
        output, trainer.state = call_on_new_ranks(launcher, config, state, "transformers.trainer", work, shared)
    trainer.is_in_train = False
    return output


def _is_the_scripts(callback: object) -> bool:
    return not type(callback).__module__.startswith("transformers.")


def _train_on_new_rank(
    sent: Placement, trainer: Trainer, record: ResumeRecord, state: RunState, given: dict[str, Any]
) -> tuple[Any, Any]:
    sent.replacement.activate()
    placement = place(trainer.args, sent.replacement, sent.config)
    vars(trainer.args).pop(SET_UP_DEVICES, None)
    getattr(trainer.args, SET_UP_DEVICES)
    trainer.create_accelerator_and_postprocess()
    return _train_here(placement, trainer, record, state, given), trainer.state


def _train_here(
    placement: Placement, trainer: Trainer, record: ResumeRecord, state: RunState, given: dict[str, Any]
) -> Any:
    past, resumed = _pasts.setdefault(trainer.accelerator, _Past(placement)), given.get("resume_from_checkpoint")
    if trainer.optimizer is not None and trainer.optimizer is past.spent_optimizer:
        if resumed is None or not TrainerInternals(trainer).has_made_scheduler:
            raise ConfigurationError(
                "This Trainer's optimizer was sharded in its last run, and cannot go on. Resume from a checkpoint, or "
                "set trainer.optimizer = None for a new one."
            )
        trainer.optimizer = None
    run = Run(placement.replacement, placement.config, state, "train", type(trainer))
    with run.opened(trains=True), closing(Patches()) as patches:
        patches.set(placement, "is_one_process", True)
        patches.set(past, "training", Training(trainer, run, record, resumed, patches))
        return getattr(type(trainer), WRAPPED["loop"]).__wrapped__(trainer, **given)


def _prepare(
    placement: Placement, stock: Stock, trainer: Trainer, max_steps: int, train_dataloader: Any, **_: Any
) -> Any:
    training = _training_of(trainer)
    assert training is not None
    return training.prepare(max_steps, train_dataloader)


def _epoch(placement: Placement, stock: Stock, trainer: Trainer, **given: Any) -> None:
    training, internals = _training_of(trainer), TrainerInternals(trainer)
    assert training is not None
    rest = [given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]

    def after_update(norm: Any, rate: float | None) -> None:
        internals.log_evaluate_and_save(internals.loss_since_log, norm, *rest, learning_rate=rate)

    training.train_epoch(given["epoch"], given["steps_in_epoch"], after_update)


def _finalize(placement: Placement, stock: Stock, trainer: Trainer, **given: Any) -> Any:
    past = _pasts[trainer.accelerator]
    training = past.training
    assert training is not None
    training.finish()
    past.training = None
    past.spent_optimizer = None if is_replicated(training.run.session.engine) else trainer.optimizer
    _release_model(trainer, training.run)
    output = stock(trainer, **given)
    # Rank 0 may be about to return to a script that removes the checkpoints which the others are still loading.
    training.run.session.comm.reduce_values([0])
    return output


def _release_model(trainer: Trainer, run: Run) -> None:
    """The whole model stays on the device, as the script expects, unless it would not leave room there."""
    device = run.session.comm.device
    size = sum(parameter.numel() * parameter.element_size() for parameter in trainer.model.parameters())
    is_too_large = is_sharded(trainer.model) and size > memory_per_device(device, 1) / 2
    run.release_model(trainer.model, to_host=is_too_large)


def _evaluation_loop(placement: Placement, stock: Stock, trainer: Trainer, dataloader: Any, **given: Any) -> Any:
    if (training := _training_of(trainer)) is not None:
        check = None if trainer.control.should_training_stop else training.check_for_signal
        return evaluate(trainer, training.run, stock, dataloader, check if training.has_started else None, **given)
    placement.config.locate()
    if placement.config.remote_launcher() is not None or placement.is_one_process:
        # There are no ranks, or they have let go of the model. One process gives the same figures.
        return stock(trainer, dataloader, **given)
    if trainer.args.fp16_full_eval or trainer.args.bf16_full_eval:
        trainer.model.to(torch.float16 if trainer.args.fp16_full_eval else torch.bfloat16)
    _pasts.setdefault(trainer.accelerator, _Past(placement))
    run = Run(placement.replacement, placement.config, RunState(trainer.args.seed), "evaluate", type(trainer))
    with run.opened(trains=False), closing(Patches()) as patches:
        patches.set(placement, "is_one_process", True)
        use_model(trainer, run)
        run.session.engine.start_evaluating()
        output = evaluate(trainer, run, stock, dataloader, None, **given)
        _release_model(trainer, run)
    return output


def _save_checkpoint(placement: Placement, stock: Stock, trainer: Trainer, **given: Any) -> None:
    if (training := _training_of(trainer)) is None:
        stock(trainer, **given)
    else:
        training.save_checkpoint(partial(stock, trainer, **given), given["trial"])


def _save_model(
    placement: Placement, stock: Stock, trainer: Trainer, output_dir: str | None = None, state_dict: Any = None
) -> None:
    if (training := _training_of(trainer)) is None:
        stock(trainer, output_dir, state_dict)
        if trainer.accelerator in _pasts:
            wait_for_save(placement.config, output_dir or trainer.args.output_dir)
        return
    session = training.run.session
    if training.sharded_callbacks is not None:
        state_dict = training.sharded_callbacks.whole_weights()
    stock(trainer, output_dir, state_dict)
    if training.is_saving:
        # The library goes on by which folders it finds.
        session.comm.reduce_values([0])


def _save_optimizer(placement: Placement, stock: Stock, trainer: Trainer, output_dir: str) -> None:
    if (training := _training_of(trainer)) is None:
        stock(trainer, output_dir)
    else:
        training.save_optimizer(partial(stock, trainer, output_dir))


def _save_random_state(placement: Placement, stock: Stock, trainer: Trainer, output_dir: str) -> None:
    if trainer.args.should_save:
        stock(trainer, output_dir)
    if (training := _training_of(trainer)) is not None:
        training.save_state(output_dir)


# By the keys of `WRAPPED`, and by name.
OF_PRIVATE: dict[str, Callable[..., Any]] = {
    "loop": _loop,
    "prepare": _prepare,
    "epoch": _epoch,
    "finalize": _finalize,
    "save_checkpoint": _save_checkpoint,
    "save_model": _save_model,
    "save_optimizer": _save_optimizer,
    "save_random_state": _save_random_state,
}
OF_PUBLIC: dict[str, Callable[..., Any]] = {"train": _train, "evaluation_loop": _evaluation_loop}
