"""Which layers tensor parallelism shards, and how."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from abreast._compat.dtensor import is_distributed
from abreast._compat.huggingface import tensor_parallel_plan
from abreast._compat.modules import parameter_table
from abreast.errors import ConfigurationError, TrainingError, inform, listed, require_choice, suggestion
from abreast.parallel.blocks import holders_of, names_in_plans, names_matching

# The styles have the names that transformers' plans use.
STYLES = (
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "replicated_with_grad_allreduce",
)
PARTIAL = "replicated_with_grad_allreduce"
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# These styles take and return full activations, so such a layer can stay unsharded without affecting its neighbours.
_SELF_CONTAINED = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise")


def resolve_plan(module: nn.Module, plan: Mapping[str, Any] | None, size: int) -> dict[str, Any]:
    """Each layer's style, by its full name, checked against the model."""
    layers = dict(module.named_modules())
    patterns = plan or _transformers_plan(module, size)
    if not patterns:
        raise ConfigurationError(
            f"Tensor parallelism needs a plan, and {type(module).__name__} holds no transformers model that has "
            "one. Pass plan={'net.blocks.*.up': 'colwise', 'net.blocks.*.down': 'rowwise'} to the strategy."
        )
    styles: dict[str, Any] = {}
    known_as = names_in_plans(module) if plan else {name: name for name in layers}
    for pattern, style in patterns.items():
        names = names_matching(pattern, known_as)
        if plan and not names:
            advice = suggestion(pattern, known_as.values())
            raise ConfigurationError(f"The tensor plan's {pattern!r} matches no layer. {advice}")
        styles |= dict.fromkeys(names, _OLDER_NAMES.get(style, style) if isinstance(style, str) else style)
    holders = holders_of(module)
    tied = [name for name in styles if any(len(holders[p]) > 1 for p in layers[name].parameters())]
    for name, style in styles.items():
        if name in tied and style not in _SELF_CONTAINED:
            raise ConfigurationError(f"{name} has a tied weight, which cannot be cut {style}. Take it out of the plan.")
        if isinstance(style, str):
            _check_layer(name, layers[name], style, size)
    if tied:
        inform(f"Left whole by tensor parallelism, because their weights are tied: {listed(tied)}.")
    return {name: style for name, style in styles.items() if name not in tied}


def torch_style(style: Any, layer: nn.Module) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if not isinstance(style, str):
        return style
    if style.startswith("colwise"):
        return ColwiseParallel() if style == "colwise" else ColwiseParallel(output_layouts=Replicate())
    # An embedding's input is the full batch of indices.
    has_full_input = style != "rowwise" or isinstance(layer, nn.Embedding)
    return RowwiseParallel(input_layouts=Replicate()) if has_full_input else RowwiseParallel()


def is_tensor_parallel(parameter: Any) -> bool:
    return is_distributed(parameter) and "tensor" in (parameter.device_mesh.mesh_dim_names or ())


def refuse_second_derivatives(module: nn.Module) -> list[RemovableHandle]:
    """torch's backward pass through a tensor-parallel layer gives wrong gradients if it is differentiated again."""

    def check(name: str, gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise TrainingError(
                f"The step takes a gradient with create_graph=True, as a gradient penalty does, through {name}, which "
                "tensor parallelism has cut. torch gets the second derivative wrong there. Use strategy='fsdp'."
            )

    def watch(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        # Compiled code refuses a second derivative by itself.
        if not torch.compiler.is_compiling() and isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(check, name))

    layers = (
        (name, layer) for name, layer in module.named_modules() if any(map(is_tensor_parallel, layer.parameters(False)))
    )
    return [layer.register_forward_hook(partial(watch, name)) for name, layer in layers]


def _transformers_plan(module: nn.Module, size: int, prefix: str = "") -> dict[str, str]:
    own = tensor_parallel_plan(module)
    if not own:
        plans = (_transformers_plan(child, size, f"{prefix}{name}.") for name, child in module.named_children())
        return {pattern: style for plan in plans for pattern, style in plan.items()}
    for setting in "num_attention_heads", "num_key_value_heads":
        heads = getattr(getattr(module, "config", None), setting, None)
        if isinstance(heads, int) and heads % size:
            raise ConfigurationError(
                f"{type(module).__name__} has {setting}={heads}, which {size} tensor-parallel ranks cannot "
                "share. Use a size that divides it."
            )
    return {f"{prefix}{pattern}": style for pattern, style in own.items()}


def _check_layer(name: str, layer: nn.Module, style: str, size: int) -> None:
    require_choice(f"tensor-parallel style for {name}", style, STYLES)
    if style == PARTIAL:
        return
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigurationError(
            f"The tensor plan cuts {name}, a {type(layer).__name__}, but only Linear and Embedding layers can be "
            "cut. Name the layers inside it, or give a torch ParallelStyle object."
        )
    if "weight" not in parameter_table(layer):
        raise ConfigurationError(
            f"The weight of {name} is computed, as by weight_norm or pruning, so it cannot be cut. Take the layer "
            "out of the tensor plan, or use 'fsdp'."
        )
    width = layer.weight.shape[int(style.startswith("colwise") != isinstance(layer, nn.Linear))]
    if width % size and style not in _SELF_CONTAINED:
        raise ConfigurationError(
            f"{name} cannot be cut {style} over {size} ranks: it is {width} wide there. Use a size that divides it."
        )
