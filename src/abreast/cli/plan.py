"""`abreast plan`: each strategy's memory on a device, without making the model's weights."""

import copy
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from jsonargparse import ArgumentParser, Namespace
from torch import Tensor, nn

from abreast._compat.huggingface import model_from_config
from abreast.config import Settings
from abreast.engine.precision import Precision
from abreast.errors import ConfigurationError, require_count
from abreast.parallel.blocks import size_of
from abreast.parallel.transforms import checkpoint_blocks
from abreast.strategies.auto import simplest_that_fits
from abreast.strategies.devices import choose_device_type, count_of, default_count, read_devices
from abreast.strategies.memory import ADAM_STATES, STATE_SHARE, Estimate, Footprint, in_words, memory_per_device
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer
from abreast.utils.nested import moved
from abreast.utils.optimizers import parameters_of, read_optimization
from abreast.utils.patching import Patches

_META = torch.device("meta")
_CPU = torch.device("cpu")
_GPUS_IN_A_NODE = 8


def add_plan_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--devices", type=int | None, help="How many devices in all. By default, the trainer's.")
    parser.add_argument("--memory_gb", type=float | None, help="Each device's memory. By default, this machine's.")


def print_plan(config: Namespace, make_model: Callable[[], Module], make_data: Callable[[], Any]) -> None:
    options = config.trainer
    # The plan may be for hardware that this machine does not have.
    device_type = {"auto": choose_device_type("auto", None), "cpu": "cpu"}.get(options.accelerator, "cuda")
    require_count("--devices", config.devices)
    per_node = count_of(read_devices(options.devices)) or max(1, default_count(device_type))
    devices = config.devices or per_node * (options.num_nodes or 1)
    precision = Precision(Settings(precision=options.precision).precision, _CPU)
    model = _build_empty(make_model, precision)
    states, optimizer = _optimizer_states(model)
    footprint = partial(
        Footprint, model, device_type, precision, checkpointing=options.activation_checkpointing, exact=options.exact
    )
    activations, about_activations = _activations(model, make_data(), precision, options.activation_checkpointing)
    memory = config.memory_gb * 1e9 if config.memory_gb else None
    if memory is None and (device_type == "cpu" or torch.cuda.is_available()):
        memory = memory_per_device(
            torch.device(device_type, 0), min(devices, per_node if options.num_nodes else devices)
        )

    print(f"{type(model).__name__}: {size_of(model):,} parameters, {options.precision}, {optimizer}")
    capacity = f" of {in_words(memory)}" if memory else ""
    print(f"Memory on each of {devices:,} {device_type} device(s){capacity}:\n")
    rows = [
        ["strategy", "weights", "gradients", "optimizer", "transient", "activations", "total", "fits" if memory else ""]
    ]
    for name, estimate in _estimates(footprint(states=states), devices):
        own = activations and activations * estimate.activation_share
        total = estimate.total + (own or 0)
        sizes = [estimate.weights, estimate.gradients, estimate.optimizer, estimate.transient, own, total]
        fits = "" if memory is None else "yes" if total <= memory * (0.95 if activations else STATE_SHARE) else "no"
        rows.append([name, *("?" if size is None else in_words(size) for size in sizes), fits])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(
            name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)), sep="  "
        )
    print(f"\n{about_activations}")
    if memory is not None:
        name, reason, _ = simplest_that_fits(footprint(), devices, memory * STATE_SHARE)
        print(f"strategy='auto' would pick {name}: it {reason}.")


def _estimates(footprint: Footprint, devices: int) -> Iterable[tuple[str, Estimate]]:
    yield "ddp" if devices > 1 else "single", footprint.replicated(devices)
    if devices == 1:
        return
    yield "ddp_sharded", footprint.sharded_optimizer(devices)
    yield "fsdp", footprint.fsdp(devices)
    node = min(devices, _GPUS_IN_A_NODE)
    group = node if devices > node else devices // 2
    if group > 1 and devices % group == 0:
        yield f"hsdp (shard_size={group})", footprint.fsdp(group)
    if devices % node == 0:
        for name, estimate in (
            (f"tensor_parallel (size={node})", footprint.tensor(node)),
            (f"pipeline (stages={node})", footprint.pipeline(node)),
            (f"pipeline (stages={node}, interleaved)", footprint.pipeline(node, "interleaved")),
            (f"pipeline (stages={node}, zero_bubble)", footprint.pipeline(node, "zero_bubble")),
            (f"context (size={node}, fsdp)", footprint.context(node, devices)),
            (f"expert (size={node}, fsdp)", footprint.experts(node)),
        ):
            if estimate is not None:
                yield name, estimate


def _trainer_class(model: Module) -> type[Trainer]:
    return pkgutil.resolve_name(model.required_trainer) if model.required_trainer else Trainer


def _build_empty(make_model: Callable[[], Module], precision: Precision) -> Module:
    try:
        with _META, _pretrained_models_left_empty():
            model: Module = make_model()
            trainer = _trainer_class(model)(
                accelerator="cpu", strategy="single", logger=False, max_epochs=1, max_steps=1000
            )
            model.trainer, trainer.estimated_stepping_batches = trainer, 1000
            with precision.default_dtype():
                model.configure_model()
    except (RuntimeError, NotImplementedError) as error:
        raise ConfigurationError(
            f"The model cannot be built on the meta device, where tensors have no values: {str(error).splitlines()[0]} "
            "Read values, or load weights, only where `not parameter.is_meta`."
        ) from None
    return model.to(_META, precision.dtype)


@contextmanager
def _pretrained_models_left_empty() -> Iterator[None]:
    """transformers' `from_pretrained` reads the model's config, and none of its weights."""
    if find_spec("transformers") is None:
        yield
        return
    with _CPU:
        base: Any = import_module("transformers").PreTrainedModel

    def from_config(cls: Any, /, name: Any, *_: Any, config: Any = None, **options: Any) -> Any:
        config = config or cls.config_class.from_pretrained(name, subfolder=options.get("subfolder", ""))
        dtype = options.get("dtype", options.get("torch_dtype", "auto"))
        return model_from_config(cls, config, **({} if dtype == "auto" else {"dtype": dtype}))

    original, base.from_pretrained = vars(base)["from_pretrained"], classmethod(from_config)
    try:
        yield
    finally:
        base.from_pretrained = original


def _optimizer_states(model: Module) -> tuple[float, str]:
    """The optimizers' state as a multiple of the weights, found by stepping a copy of each on one small tensor."""
    try:
        assert model.trainer is not None
        spec = model.trainer.task_for(model).spec
        configure = spec.configure_optimizers or model.configure_optimizers
        optimizers = read_optimization(configure(), manual=spec.manual_optimization).optimizers
        state = 0.0
        for optimizer in optimizers:
            sample = nn.Parameter(torch.ones(256, 256))
            sample.grad = torch.ones_like(sample)
            twin = copy.copy(optimizer)
            twin.param_groups, twin.state = (
                [{**optimizer.param_groups[0], "params": [sample]}],
                copy.copy(optimizer.state),
            )
            type(twin).step(twin)
            state_bytes = sum(value.nbytes for value in twin.state[sample].values() if isinstance(value, Tensor))
            state += state_bytes / sample.nbytes * sum(p.numel() for p in parameters_of(optimizer) if p.requires_grad)
    except Exception:  # Any optimizer's code, outside the run that it expects.
        return ADAM_STATES, "an optimizer like Adam (assumed)"
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return state / max(1, trainable), " and ".join(type(optimizer).__name__ for optimizer in optimizers)


def _activations(model: Module, data: Any, precision: Precision, checkpointing: bool) -> tuple[int | None, str]:
    """What one training step keeps for its backward pass."""
    if data is not None:
        data.prepare_data()
        data.setup("fit")
    make_loader = getattr(data or model, "train_dataloader", lambda: None)
    if (loader := make_loader()) is None:
        return None, "Activations are not counted. Give --data to count them."
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with closing(Patches()) as patches:
        for name in "log", "log_dict":
            patches.set(model, name, lambda *_, **__: None)
        if checkpointing:
            checkpoint_blocks(model, patches, lambda _: nullcontext())
        try:
            batch = moved(next(iter(loader)), _META, precision.dtype)
            with (
                _META,
                precision.default_dtype(),
                torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            ):
                model.train().training_step(batch, 0)
        except Exception as error:  # The user's step, on tensors that have no values.
            cause = str(error).splitlines()[0]
            return None, f"Activations are not counted: the step cannot run on the meta device ({cause})"
    weights = {id(parameter.untyped_storage()) for parameter in model.parameters()}
    total = sum(storage.nbytes() for key, storage in kept.items() if key not in weights)
    return total, "Activations are those of the loader's first batch, unsharded and without autocast."
