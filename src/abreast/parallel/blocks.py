"""Finding the repeated blocks that a model is made of."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn

from abreast.parallel.zero3 import shape_of

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


class ModelGroup(nn.Module):
    """Several models that are laid out and trained together. A plan names the layers in each without its prefix."""


def names_in_plans(module: nn.Module) -> dict[str, str]:
    """For each layer's full name, the name that a tensor plan or a split point knows it by."""
    is_group = isinstance(module, ModelGroup)
    return {name: name.partition(".")[2] if is_group else name for name, _ in module.named_modules()}


def names_matching(pattern: str, known_as: Mapping[str, str]) -> list[str]:
    """The full names of the layers that a plan's pattern means. In it, `*` matches within one component."""
    return [n for n, own in known_as.items() if own.count(".") == pattern.count(".") and fnmatchcase(own, pattern)]


def repeated_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """By name, the outermost layers with weights that stand in a list beside another of their class."""
    children = {f"{prefix}{name}": child for name, child in module.named_children() if size_of(child)}
    kinds = Counter(class_of(child) for child in children.values())
    blocks = {}
    for name, child in children.items():
        callable_ = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, _CONTAINERS) and kinds[class_of(child)] > 1 and callable_:
            blocks[name] = child
        else:
            blocks |= repeated_blocks(child, f"{name}.")
    return blocks


def size_of(layer: nn.Module) -> int:
    return sum(shape_of(parameter).numel() for parameter in layer.parameters() if not nn.parameter.is_lazy(parameter))


def class_of(layer: nn.Module) -> type[nn.Module]:
    """The class that the layer was built with, which `fully_shard` replaces with a subclass."""
    kind = type(layer)
    return kind.__bases__[1] if kind.__bases__[0].__name__ == "FSDPModule" else kind


def holders_of(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Each parameter's layers and its name in them. A tied weight has several."""
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append((layer, name))
    return holders


def sparse_weights(module: nn.Module) -> dict[str, Tensor]:
    layers = module.named_modules()
    return {
        name: layer.weight
        for name, layer in layers
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }


def is_cache(argument: object) -> bool:
    """Whether a block's argument is a transformers cache of keys and values."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(argument).__mro__)
