"""A backward pass in two parts: the inputs' gradients, for which the stage before waits, and then the weights'."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge


def backward_to_inputs(roots: Sequence[Tensor], seeds: Sequence[Any], inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Fill the inputs' `.grad`, and return the function that does the rest. A graph that cannot be split runs whole."""
    if not inputs:
        return partial(torch.autograd.backward, roots, seeds)
    forks = _forks([get_gradient_edge(root).node for root in roots], {get_gradient_edge(x).node for x in inputs})
    if forks is None:
        torch.autograd.backward(roots, seeds)
        return lambda: None
    arrived: dict[Node, tuple[Tensor | None, ...]] = {}
    handles = [node.register_prehook(partial(arrived.__setitem__, node)) for node in forks]
    torch.autograd.backward(roots, seeds, retain_graph=True, inputs=inputs)
    for handle in handles:
        handle.remove()
    return partial(_backward_to_weights, forks, arrived)


def _backward_to_weights(forks: dict[Node, list[GradientEdge]], arrived: dict[Node, Any]) -> None:
    """Run each fork again for its other branches alone, and then all that lies beyond those."""
    edges, gradients = [], []
    while arrived:
        node, given = arrived.popitem()
        if not (starts := [(GradientEdge(node, n), each) for n, each in enumerate(given) if each is not None]):
            continue
        # A tensor's hooks have changed these gradients once already.
        with node.register_prehook(partial(lambda given, _: given, given)):
            found = torch.autograd.grad(
                [edge for edge, _ in starts], forks[node], [each for _, each in starts], True, allow_unused=True
            )
        edges += [edge for edge, each in zip(forks[node], found, strict=True) if each is not None]
        gradients += [each for each in found if each is not None]
    if edges:
        torch.autograd.backward(edges, gradients)


def _forks(roots: list[Node], inputs: set[Node]) -> dict[Node, list[GradientEdge]] | None:
    """The nodes on the way to the inputs that also lead to weights, each with its edges towards those."""
    leads_to_input, parents, pending = dict[Node, bool](), Counter[Node](), list(roots)
    while pending:
        children = [child for child, _ in pending[-1].next_functions if child is not None]
        if unseen := [child for child in children if child not in leads_to_input]:
            pending += unseen
        elif (node := pending.pop()) not in leads_to_input:
            leads_to_input[node] = node in inputs or any(leads_to_input[child] for child in children)
            parents.update(children)
    forks = {
        node: edges
        for node, is_on_the_way in leads_to_input.items()
        if is_on_the_way
        and (edges := [GradientEdge(c, n) for c, n in node.next_functions if c is not None and not leads_to_input[c]])
    }
    # A Function in Python computes all its gradients at once, and a weight with two uses would get one of them twice.
    is_opaque = any(isinstance(node, FunctionCtx) for node in forks)
    is_shared = any(parents[edge.node] > 1 for edges in forks.values() for edge in edges)
    is_hidden = any("Checkpoint" in type(node).__name__ for node in leads_to_input)
    return None if is_opaque or is_shared or is_hidden or not all(map(leads_to_input.get, roots)) else forks
