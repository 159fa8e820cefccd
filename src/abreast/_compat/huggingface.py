"""What transformers, Accelerate and datasets keep to themselves. Nothing here imports them."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from abreast._compat import Patch

_CAPTURING = "transformers.utils.output_capturing"


def register_recordable_outputs(module: nn.Module) -> None:
    """Keep flags such as `output_router_logits` working in the transformers models inside `module`.

    A model's constructor registers them under its class's name. An unpickled model has not run it in this process, and
    FSDP changes a unit's class. Either would silently lose its balancing loss.
    """
    if (capturing := sys.modules.get(_CAPTURING)) is not None:
        for layer in module.modules():
            if hasattr(type(layer), "_can_record_outputs"):
                dict.setdefault(capturing._CAN_RECORD_REGISTRY, str(type(layer)), layer._can_record_outputs)


def collected_outputs() -> dict[str, list[Any]]:
    """The lists in which the transformers model that is running collects its layers' outputs, by their name."""
    capturing = sys.modules.get(_CAPTURING)
    collected = (capturing and capturing._active_collector.get()) or {}
    return {name: values for name, values in collected.items() if isinstance(values, list)}


def tensor_parallel_plan(model: nn.Module) -> dict[str, str]:
    """A transformers model's style for each pattern of layer names. Empty for any other module."""
    plan = getattr(model, "_tp_plan", None)
    return plan if isinstance(plan, dict) else {}


def offloaded_weights(layer: nn.Module) -> Mapping[str, Tensor] | None:
    """The layer's weights by name, if a `device_map` has offloaded them and left meta tensors in their place."""
    return getattr(getattr(layer, "_hf_hook", None), "weights_map", None)


def replace_loss_function(patch: Patch, model: nn.Module, function: Callable[..., Tensor]) -> None:
    """What setting `model.loss_function` does, in a way that can be undone."""
    patch(model, "_loss_function", function)


def supports(auto_class: Any, config: Any) -> bool:
    """Whether one of transformers' `AutoModelFor...` classes has a model for this config."""
    return type(config) in auto_class._model_mapping


def model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """What `AutoModel.from_config` does, for a model's own class: no weights are read."""
    return model_class._from_config(config, **options)


def dataset_fingerprint(dataset: Any) -> str:
    """A hash that `datasets` changes with the rows."""
    return str(dataset._fingerprint)


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether it is a stream of `datasets` whose `state_dict` leaves out rows that it has read."""

    def shuffles(part: Any) -> bool:
        inner = [*getattr(part, "ex_iterables", ()), *filter(None, [getattr(part, "ex_iterable", None)])]
        return type(part).__name__ == "BufferShuffledExamplesIterable" or any(map(shuffles, inner))

    return shuffles(getattr(stream, "_ex_iterable", None))
