"""Splitting a model's chain of layers among a pipeline's stages."""

import itertools
from collections.abc import Sequence

from torch import nn

from abreast.errors import ConfigurationError, suggestion
from abreast.parallel.blocks import names_in_plans, size_of


def divide(module: nn.Module, stages: int, split_points: Sequence[str] | None) -> dict[str, int]:
    """The stage of each layer in the chain, in order. A split point is the first layer of a later stage."""
    layers = dict(module.named_modules())
    if split_points is None:
        chain = _longest_chain(layers, stages)
        split_points = [chain[place] for place in balance([size_of(layers[name]) for name in chain], stages)]
    else:
        # Of several models with such a layer, the first is split.
        full_names = {own: name for name, own in reversed(names_in_plans(module).items())}
        split_points = [full_names.get(name, name) for name in split_points]
        for name in split_points:
            if not name or name not in layers:
                raise ConfigurationError(
                    f"The split point {name!r} is not a layer. {suggestion(name, filter(None, layers))}"
                )
        parents = {name.rpartition(".")[0] for name in split_points}
        chain = [name for name in layers if name and name.rpartition(".")[0] in parents]
        # Where one list of layers lies in another, its own layers stand in the chain.
        chain = [name for name in chain if not any(f"{parent}.".startswith(f"{name}.") for parent in parents)]
    places = [chain.index(name) if name in chain else 0 for name in split_points]
    if any(first >= second for first, second in itertools.pairwise([0, *places])):
        raise ConfigurationError(
            f"The split points {list(split_points)} leave a stage empty. Name the first layer of each stage after "
            "the first, in the model's order."
        )
    return {name: sum(place >= split for split in places) for place, name in enumerate(chain)}


def balance(sizes: list[int], stages: int) -> list[int]:
    """The places at which to split, so that the largest stage is as small as it can be."""

    def splits(limit: int) -> list[int]:
        places: list[int] = []
        load = 0
        for place, size in enumerate(sizes):
            # Each of the stages to come needs a layer too.
            if place and (load + size > limit or len(sizes) - place < stages - len(places)):
                places.append(place)
                load = 0
            load += size
        return places

    low, high = max(sizes), sum(sizes)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(splits(middle)) < stages else (middle + 1, high)
    return splits(low)


def _longest_chain(layers: dict[str, nn.Module], stages: int) -> list[str]:
    lists = {
        name: layer
        for name, layer in layers.items()
        if isinstance(layer, nn.ModuleList | nn.Sequential) and len(list(layer.children())) >= stages
    }
    if not lists:
        raise ConfigurationError(
            f"A pipeline of {stages} stages needs an nn.ModuleList or nn.Sequential of at least {stages} layers to "
            "divide, and the model has none. Use fewer stages, or name split_points."
        )

    # Choose the list whose split takes the most parameters off the largest stage.
    def saving(name: str) -> int:
        sizes = [size_of(child) for child in lists[name].children()]
        bounds = itertools.pairwise([0, *balance(sizes, stages), len(sizes)])
        return sum(sizes) - max(sum(sizes[start:stop]) for start, stop in bounds)

    best = max(lists, key=saving)
    return [f"{best}.{name}".lstrip(".") for name, _ in lists[best].named_children()]
