"""Where Lightning's classes lead to Abreast. They are changed in place, so subclasses and every import path have it.

A Trainer that was not made under `replace_trainer` has a strategy of Lightning's, and runs as it always did.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from abreast._compat.dtensor import is_distributed
from abreast._compat.lightning import TESTED_VERSION, WRAPPED, PackageInternals, Trainer
from abreast.errors import ConfigurationError
from abreast.integrations.imports import warn_of_untested, wrap
from abreast.integrations.lightning import arguments
from abreast.integrations.lightning.checkpoints import Request
from abreast.integrations.lightning.data import NoFetcher
from abreast.integrations.lightning.optimization import Optimization
from abreast.integrations.lightning.strategy import AbreastStrategy, running, strategy_class
from abreast.integrations.replacement import Replacement

Stock = Callable[..., Any]


@functools.cache
def install(package: str) -> None:
    pl = import_module(package)
    try:
        owners = {key: (attrgetter(path)(pl), name) for key, (path, name) in WRAPPED.items()}
        for owner, name in owners.values():
            getattr(owner, name)
    except AttributeError as error:
        raise ConfigurationError(
            f"Abreast cannot replace the loop of {package} {pl.__version__} ({error}). Run: pip install "
            f"'{package.partition('.')[0].replace('_', '-')}=={TESTED_VERSION}.*'"
        ) from None
    wrap(pl.Trainer, "__init__", functools.partial(_init, pl))
    for name, around in ("save_checkpoint", _save_checkpoint), ("estimated_stepping_batches", _count_updates):
        wrap(pl.Trainer, name, _if_replaced(around, lambda trainer: trainer))
    wrap(pl.Trainer, "device_ids", _if_replaced(_device_ids, lambda trainer: trainer))
    for key, around in _BY_TRAINER.items():
        wrap(*owners[key], _if_replaced(around, lambda trainer: trainer))
    for key, around in _BY_PART.items():
        wrap(*owners[key], _if_replaced(around, attrgetter("trainer")))
    wrap(*owners["log"], _log)
    wrap(*owners["check_compiled"], _check_compiled)
    for module in pl.utilities, pl.utilities.grads:
        wrap(module, "grad_norm", _gradient_norms)
    wrap(pl.LightningModule, "backward", _backward)
    wrap(pl.plugins.Precision, "clip_grad_by_norm", _clip_by_norm)
    wrap(pl.plugins.Precision, "clip_grad_by_value", _clip_by_value)


def _if_replaced(around: Callable[..., Any], trainer_of: Callable[[Any], Any]) -> Callable[..., Any]:
    """`around` gets the strategy, Lightning's own function, and that function's arguments."""

    def choose(stock: Stock, owner: Any, *args: Any, **kwargs: Any) -> Any:
        strategy = trainer_of(owner).strategy
        if isinstance(strategy, AbreastStrategy):
            return around(strategy, stock, owner, *args, **kwargs)
        return stock(owner, *args, **kwargs)

    return choose


def _init(pl: Any, stock: Stock, trainer: Trainer, *args: Any, **given: Any) -> None:
    if (replacement := Replacement.current) is None:
        return stock(trainer, *args, **given)  # type: ignore[no-any-return]
    warn_of_untested(pl.__name__.partition(".")[0].replace("_", "-"), pl.__version__, TESTED_VERSION)
    overridden = replacement.options
    of_script = arguments.placement_of(pl, given, overridden)
    config = replacement.run_config(of_script)
    if config.settings.accelerator == "cpu" and config.settings.precision == "16-mixed" and "precision" in of_script:
        # As Lightning has it on the CPU.
        config = replacement.run_config(of_script | {"precision": "bf16-mixed"})
    # A script that was written for several devices, and keeps its own samplers, has split its data.
    was_distributed = "devices" not in overridden or of_script.get("devices", given.get("devices")) not in (1, "1")
    is_data_split = given.get("use_distributed_sampler") is False and was_distributed and config.job.world_size > 1
    strategy = strategy_class(pl.__name__)(replacement, config, is_data_split=is_data_split)
    plugins = arguments.plugins_kept(pl, given.get("plugins"), overridden)
    has_precision = any(isinstance(plugin, pl.plugins.Precision) for plugin in plugins)
    kind = config.settings.accelerator
    own = {"strategy": strategy, "devices": 1, "num_nodes": 1, "sync_batchnorm": False, "plugins": plugins}
    own |= {"accelerator": kind if kind in ("cuda", "mps") else "cpu"}
    own |= {"precision": None if has_precision else config.settings.precision}
    pl.utilities.rank_zero_only.rank = config.job.rank
    stock(trainer, *args, **given | replacement.for_the_library("Lightning", inspect.signature(stock).parameters) | own)
    strategy.attach(trainer)
    return None


def _device_ids(strategy: AbreastStrategy, stock: Stock, trainer: Trainer) -> list[int]:
    return [place if device.index is None else device.index for place, device in enumerate(strategy.devices)]


def _save_checkpoint(
    strategy: AbreastStrategy,
    stock: Stock,
    trainer: Trainer,
    filepath: Any,
    weights_only: bool | None = None,
    storage_options: Any = None,
) -> None:
    strategy.request_save(trainer, Request(filepath, weights_only), storage_options)


def _count_updates(strategy: AbreastStrategy, stock: Stock, trainer: Trainer) -> float:
    """Lightning's sum, with the micro-batches of all ranks in an update."""
    accumulation = trainer.accumulate_grad_batches
    count: float = stock(trainer)
    if trainer.train_dataloader is None:
        return count
    if strategy.checkpoints is None:
        size = accumulation * strategy.world_size
    else:
        size, accumulation = strategy.loop_for_fit().update_size(), trainer.accumulate_grad_batches
    trainer.accumulate_grad_batches = math.ceil(size / strategy.world_size) if strategy.is_data_split else size
    try:
        return stock(trainer)  # type: ignore[no-any-return]
    finally:
        trainer.accumulate_grad_batches = accumulation


def _configure_model(strategy: AbreastStrategy, stock: Stock, trainer: Trainer) -> None:
    assert strategy.call is not None
    strategy.call.build_model()


def _choose_checkpoint(
    strategy: AbreastStrategy, stock: Stock, connector: Any, function: Any, path: Any, **options: Any
) -> Any:
    if (checkpoints := strategy.checkpoints) is not None and strategy.call is not None:
        path = strategy.call.session.comm.on_first_rank(lambda: checkpoints.record.choose(path))
    return stock(connector, function, path, **options)


def _fit(strategy: AbreastStrategy, stock: Stock, loop: Any) -> None:
    strategy.is_starting_fit = False
    strategy.loop_for_fit().run()


def _evaluate(strategy: AbreastStrategy, stock: Stock, loop: Any) -> Any:
    assert strategy.evaluation is not None
    return PackageInternals(strategy.pl).without_gradients(strategy.evaluation.evaluate)(loop)


def _predict(strategy: AbreastStrategy, stock: Stock, loop: Any) -> Any:
    assert strategy.evaluation is not None
    return PackageInternals(strategy.pl).without_gradients(strategy.evaluation.predict)(loop)


def _end_evaluation_epoch(strategy: AbreastStrategy, stock: Stock, loop: Any) -> None:
    assert strategy.call is not None
    with strategy.call.together("on_evaluation_epoch_end"):
        stock(loop)


def _end_evaluation(strategy: AbreastStrategy, stock: Stock, loop: Any) -> None:
    assert strategy.call is not None
    if strategy.fit_loop is not None:
        strategy.fit_loop.note_validated()
    with strategy.call.together("on_evaluation_end"):
        stock(loop)


def _should_accumulate(strategy: AbreastStrategy, stock: Stock, loop: Any) -> bool:
    return strategy.fit_loop is not None and strategy.fit_loop.step.is_accumulating


def _nothing(strategy: AbreastStrategy, stock: Stock, owner: Any) -> None:
    """The Session handles signals."""


def _no_fetcher(strategy: AbreastStrategy, stock: Stock, trainer: Trainer, stage: Any) -> NoFetcher:
    return NoFetcher()


def _log(stock: Stock, results: Any, *args: Any, **options: Any) -> None:
    call = running[-1].call if running else None
    if call is not None and call.internals.results is results:
        call.metrics.log(results, *args, **options)
    else:
        stock(results, *args, **options)


def _check_compiled(stock: Stock, module: Any, strategy: Any) -> None:
    if not isinstance(strategy, AbreastStrategy):
        stock(module, strategy)


def _gradient_norms(stock: Stock, module: Any, *args: Any, **options: Any) -> Any:
    """Lightning's `grad_norm`, given one whole gradient at a time. With sharded gradients it is a collective."""

    def whole() -> Iterator[tuple[str, Any]]:
        for name, parameter in module.named_parameters():
            yield (
                name,
                SimpleNamespace(grad=parameter.grad.full_tensor()) if is_distributed(parameter.grad) else parameter,
            )

    return stock(SimpleNamespace(named_parameters=whole), *args, **options)


def _backward(stock: Stock, module: Any, loss: Any, *args: Any, **options: Any) -> None:
    """What `manual_backward` leads to."""
    loop = running[-1].fit_loop if running and running[-1].lightning_module is module else None
    if loop is None or not loop.step.is_manual:
        stock(module, loss, *args, **options)
        return
    assert running[-1].call is not None
    named = dict(zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False))
    running[-1].call.session.engine.manual_backward(loss, **named, **options)


def _clip_by_norm(stock: Stock, plugin: Any, optimizer: Any, clip_val: float) -> None:
    if running and running[-1].precision_plugin is plugin and (loop := running[-1].fit_loop) is not None:
        loop.optimization.clip_by_norm(optimizer, clip_val)
    else:
        stock(plugin, optimizer, clip_val)


def _clip_by_value(stock: Stock, plugin: Any, optimizer: Any, clip_val: float) -> None:
    if running and running[-1].precision_plugin is plugin:
        Optimization.clip_by_value(optimizer, clip_val)
    else:
        stock(plugin, optimizer, clip_val)


# By the keys of `WRAPPED`: the functions that take a Trainer first, and the methods of its loops and connectors.
_BY_TRAINER: dict[str, Callable[..., Any]] = {
    "configure_model": _configure_model,
    "training_fetcher": _no_fetcher,
    "evaluation_fetcher": _no_fetcher,
    "prediction_fetcher": _no_fetcher,
}
_BY_PART: dict[str, Callable[..., Any]] = {
    "fit_loop": _fit,
    "evaluation_loop": _evaluate,
    "prediction_loop": _predict,
    "evaluation_epoch_end": _end_evaluation_epoch,
    "evaluation_end": _end_evaluation,
    "should_accumulate": _should_accumulate,
    "signal_handlers": _nothing,
    "choose_checkpoint": _choose_checkpoint,
}
