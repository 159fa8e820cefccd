"""Expert parallelism: each rank holds some of a mixture's experts, and the tokens travel to them.

A call of an expert is a negotiated collective, so a rank that is idle or elsewhere in the model still runs its experts
for the others. An owner keeps nothing between the passes: backward sends it the inputs again.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast._compat.autograd import will_execute_node
from abreast._compat.modules import parameter_table
from abreast.distributed.communicator import Communicator
from abreast.distributed.tensor_messages import exchange
from abreast.errors import ConfigurationError, TrainingError, suggestion
from abreast.parallel.blocks import class_of, holders_of, names_in_plans, names_matching
from abreast.parallel.negotiator import CollectiveNegotiator
from abreast.parallel.pipeline.side_outputs import AttributeWatch
from abreast.parallel.requests import Decision, Kind, Request
from abreast.utils.nested import leaves, map_leaves
from abreast.utils.patching import Patches, method_of
from abreast.utils.randomness import RandomState, preserved_random_state
from abreast.utils.spans import span


class Experts(NamedTuple):
    """A model's experts, by their layers' names."""

    # transformers' layers, each of which has the weights of all its experts, stacked along their first axis.
    stacked: tuple[str, ...] = ()
    # The members of the lists that the user has named, each with the rank that owns it.
    listed: tuple[tuple[str, int], ...] = ()

    @property
    def names(self) -> list[str]:
        return [*self.stacked, *(name for name, _ in self.listed)]


def find_experts(module: nn.Module, patterns: Sequence[str], ranks: int) -> Experts:
    layers, known_as, listed = dict(module.named_modules()), names_in_plans(module), []
    for pattern in patterns:
        names = names_matching(pattern, known_as)
        if not names:
            raise ConfigurationError(f"experts={pattern!r} matches no layer. {suggestion(pattern, known_as.values())}")
        for name in (name for name in names if not _is_stacked(layers[name])):
            if not isinstance(layers[name], nn.ModuleList | nn.ModuleDict):
                raise ConfigurationError(f"experts names {name}, which is not an nn.ModuleList or nn.ModuleDict.")
            members = [f"{name}.{key}" for key, _ in layers[name].named_children()]
            listed += [(member, place * ranks // len(members)) for place, member in enumerate(members)]
    found = Experts(tuple(name for name, layer in layers.items() if _is_stacked(layer)), tuple(listed))
    if not found.names:
        raise ConfigurationError(
            f"{type(module).__name__} holds no mixture of experts whose layer takes tokens, their experts and weights, "
            "as most of transformers' do. Name your own lists, as in ExpertParallelStrategy('net.blocks.*.experts'), "
            "or use 'fsdp'."
        )
    if adapted := [name for name in found.stacked if name.endswith(".base_layer")]:
        raise ConfigurationError(
            f"{adapted[0]} has LoRA adapters on its experts' weights, which are to be spread over ranks. Adapt only "
            "other layers, as with lora_targets=['q_proj', 'v_proj'], or use 'fsdp'."
        )
    holders = holders_of(module)
    for name in found.names:
        inside = set(layers[name].modules())
        is_shared = any(layer not in inside for p in layers[name].parameters() for layer, _ in holders[p])
        if is_shared or any(True for _ in layers[name].buffers()):
            problem = "shares a weight with another layer" if is_shared else "has buffers, as BatchNorm has"
            raise ConfigurationError(f"The expert {name} {problem}, so it cannot be kept on one rank. Use 'fsdp'.")
    return found


def _is_stacked(layer: nn.Module) -> bool:
    """Going by its weights and by its arguments, which are the tokens, their experts and those experts' weights."""
    own, count = list(layer.parameters(recurse=False)), getattr(layer, "num_experts", None)
    has_stacks = any(p.ndim == 3 for p in own) and all(p.shape[:1] == (count,) for p in own)
    if not has_stacks or len(own) != len(list(layer.parameters())):
        return False
    return len(inspect.signature(class_of(layer).forward).parameters) == 4


def shard_stacks(layer: nn.Module, mesh: Any, device: torch.device) -> None:
    """Keep this rank's experts. `mesh` ends with the axis that they are spread along."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    for name, full in list(layer.named_parameters(recurse=False)):
        own = distribute_tensor(full.detach().to(device), mesh, placements, src_data_rank=None).clone()
        parameter_table(layer)[name] = nn.Parameter(own, full.requires_grad)


class _Job(NamedTuple):
    """What one rank asks of an owner."""

    arguments: Any
    autocast: torch.dtype | None
    # So that dropout in an expert draws what it would in one process.
    random_state: RandomState | None
    wants_gradient: list[bool]
    # In backward, one for each tensor of the output, or None where it has none.
    output_gradients: list[Tensor | None] | None = None


@span("purpose", "expert parallelism")
class ExpertCalls:
    def __init__(
        self,
        module: nn.Module,
        experts: Experts,
        comm: Communicator,
        negotiator: CollectiveNegotiator,
        patches: Patches,
    ) -> None:
        """`comm` joins the ranks that have one copy of the experts between them."""
        self._comm, self._negotiator, self._names = comm, negotiator, experts.names
        self._layers = [module.get_submodule(name) for name in self._names]
        self._forwards = [method_of(layer, "forward") for layer in self._layers]
        self._stacked = len(experts.stacked)
        self._unwatched = set(range(len(self._names)))
        owners = dict(experts.listed)
        for number, name in enumerate(self._names):
            call = partial(self._call_one, number, owners[name]) if name in owners else partial(self._route, number)
            patches.wrap(self._layers[number], "forward", torch.compiler.disable(call))
        negotiator.servers[Kind.EXPERTS_FORWARD] = negotiator.servers[Kind.EXPERTS_BACKWARD] = self._serve

    def _route(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        """Each pair of a token and one of its experts goes to that expert's owner, as a token with one expert."""
        layer: Any = self._layers[number]
        _, tokens, chosen, weights = inspect.signature(class_of(layer).forward).bind(layer, *args, **kwargs).args
        share = math.ceil(layer.num_experts / self._comm.topology.world_size)
        experts, order = chosen.flatten().sort(stable=True)
        rows = order // chosen.shape[-1]
        counts = torch.bincount(experts // share, minlength=self._comm.topology.world_size).tolist()
        columns = tokens[rows], experts[:, None] % share, weights.flatten()[order, None]
        parts = zip(*(column.split(counts) for column in columns), strict=True)
        outputs = self._call(number, [(part, {}) if len(part[0]) else None for part in parts])
        joined = torch.cat([tokens[:0], *(each.to(tokens.dtype) for each in outputs if each is not None)])
        return torch.zeros_like(tokens).index_add(0, rows, joined)

    def _call_one(self, number: int, owner: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ranks = range(self._comm.topology.world_size)
        return self._call(number, [(args, kwargs) if rank == owner else None for rank in ranks])[owner]

    def _call(self, number: int, arguments: list[Any]) -> list[Any]:
        """The outputs of each rank's experts, for each rank's arguments."""
        device, draws = self._comm.device, number >= self._stacked
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        jobs = [
            each
            and _Job(each, autocast, RandomState(device) if draws else None, [t.requires_grad for t in _tensors(each)])
            for each in arguments
        ]
        with torch.no_grad():
            answers = self._ask(Request(Kind.EXPERTS_FORWARD, subject=number), jobs)
        outputs = [answer and answer[0] for answer in answers]
        for answer in answers if draws else ():
            if answer:
                answer[1].restore(device)
        is_trained = any(parameter.requires_grad for parameter in self._layers[number].parameters())
        if not torch.is_grad_enabled() or not (is_trained or any(t.requires_grad for t in _tensors(arguments))):
            return outputs
        # It makes backward come here even if no input needs a gradient.
        anchor = torch.zeros((), device="cpu", requires_grad=True).clone()
        request = Request(Kind.EXPERTS_BACKWARD, len(self._names) - number, number)
        backward = partial(self._backward, request, _without_tensors(jobs), _without_tensors(outputs), anchor)
        return _with_tensors(outputs, _tie(backward, _tensors(outputs), anchor, *_tensors(jobs)))  # type: ignore[no-any-return]

    def _backward(
        self, request: Request, jobs: Any, outputs: Any, anchor: Tensor, inputs: list[Tensor], gradients: list[Any]
    ) -> list[Tensor | None]:
        assert anchor.grad_fn is not None
        if torch.is_grad_enabled() or not will_execute_node(anchor.grad_fn):
            raise TrainingError(
                f"The step takes a gradient of its own through {self._names[request.subject]}, as a gradient penalty "
                "does. Expert parallelism has only the loss's. Use strategy='fsdp'."
            )
        jobs, remaining = _with_tensors(jobs, inputs), iter(gradients)
        for rank, job in enumerate(jobs):
            if job is not None:
                own = [next(remaining) for leaf in leaves(outputs[rank]) if leaf is Ellipsis]
                jobs[rank] = job._replace(output_gradients=own)
        return [gradient for answer in self._ask(request, jobs) for gradient in answer or ()]

    def _ask(self, request: Request, jobs: list[Any]) -> list[Any]:
        self._negotiator.negotiate(request)
        return self._exchange(request.subject, jobs)

    def _serve(self, decision: Decision) -> None:
        self._exchange(decision.request.subject, [None] * self._comm.topology.world_size)

    def _exchange(self, number: int, jobs: list[Any]) -> list[Any]:
        return exchange([job and self._run(number, job) for job in exchange(jobs, self._comm)], self._comm)

    def _run(self, number: int, job: _Job) -> Any:
        """On the owner: the output and the generators' state after it, or in backward the inputs' gradients."""
        layer, device, inputs = self._layers[number], self._comm.device, _tensors(job.arguments)
        is_backward = job.output_gradients is not None
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(is_backward))
            # This rank may be inside an activation checkpoint of its own, which must not count these tensors.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            if job.random_state is not None:
                stack.enter_context(preserved_random_state(device))
                job.random_state.restore(device)
            if number < self._stacked:
                _show_own_stacks(layer, stack)
            for tensor, wanted in zip(inputs, job.wants_gradient, strict=True):
                tensor.requires_grad_(wanted and is_backward)
            args, kwargs = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, job.arguments)
            with torch.autocast(device.type, job.autocast, enabled=job.autocast is not None, cache_enabled=False):
                output = self._forward(number, args, kwargs)
            if job.output_gradients is None:
                return output, job.random_state and RandomState(device)
            pairs: Any = zip(_tensors(output), job.output_gradients, strict=True)
            if roots := [pair for pair in pairs if pair[0].requires_grad and pair[1] is not None]:
                with torch.autocast(device.type, enabled=False):
                    torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        return [tensor.grad for tensor in inputs]

    def _forward(self, number: int, args: Any, kwargs: Any) -> Any:
        watch = AttributeWatch(self._names[number], self._layers[number]) if number in self._unwatched else None
        self._unwatched.discard(number)
        output = self._forwards[number](*args, **kwargs)
        for kept in watch.side_outputs() if watch else ():
            raise TrainingError(
                f"{kept.layer} keeps a tensor in {kept.attribute}, where only its owner would see it. Return it from "
                "the expert, or use strategy='fsdp'."
            )
        return output


def _show_own_stacks(layer: Any, stack: ExitStack) -> None:
    """Make it a plain layer with only this rank's experts."""
    table = parameter_table(layer)
    sharded: dict[str, Any] = {name: parameter for name, parameter in table.items() if parameter is not None}
    stack.callback(table.update, sharded)
    table.update({name: parameter.to_local() for name, parameter in sharded.items()})
    stack.enter_context(closing(Patches())).set(layer, "num_experts", len(next(layer.parameters())))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _without_tensors(tree: Any) -> Any:
    return map_leaves(lambda leaf: ... if isinstance(leaf, Tensor) else leaf, tree)


def _with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(lambda leaf: next(remaining) if leaf is ... or isinstance(leaf, Tensor) else leaf, tree)


class _Tie(torch.autograd.Function):
    """Gives outputs that other ranks have computed a place in this rank's graph."""

    @staticmethod
    def forward(ctx: Any, backward: Any, outputs: list[Tensor], anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = backward
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.run(list(ctx.saved_tensors), list(gradients))


_tie: Callable[..., tuple[Tensor, ...]] = _Tie.apply
