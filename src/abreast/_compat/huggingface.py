"""What transformers and Accelerate keep on a model. Nothing here imports either."""

from collections.abc import Mapping

from torch import Tensor, nn


def tensor_parallel_plan(model: nn.Module) -> dict[str, str]:
    """A transformers model's style for each pattern of layer names. Empty for any other module."""
    plan = getattr(model, "_tp_plan", None)
    return plan if isinstance(plan, dict) else {}


def offloaded_weights(layer: nn.Module) -> Mapping[str, Tensor] | None:
    """The layer's weights by name, if a `device_map` has offloaded them and left meta tensors in their place."""
    return getattr(getattr(layer, "_hf_hook", None), "weights_map", None)
