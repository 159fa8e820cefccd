"""What an optimizer needs to see in order to step as it would in one process.

Unless it is known to work element by element, an optimizer gets full parameters. Whether each rank may step only some
of them is found by a probe: a copy of the optimizer is run on small parameters, with all of them and with each
alone, and the results are compared.
"""

import contextlib
import copy
import inspect
import io
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._compat.dtensor import is_distributed
from abreast._compat.optimizers import is_hook_table, is_schedulers_wrapper, runs_step_hooks
from abreast.distributed.communicator import Communicator
from abreast.errors import ConfigurationError
from abreast.parallel.optimizers.references import reachable, replace_tensors
from abreast.parallel.zero3 import shape_of
from abreast.utils.generators import get_state, is_generator
from abreast.utils.optimizers import inner_optimizers, parameters_of, split_state_dict
from abreast.utils.randomness import RandomState, preserved_random_state, seed_torch

_ELEMENTWISE = {
    "torch": {"SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam", "DeepSpeedCPUAdagrad", "FusedLion", "DeepSpeedCPULion"},
}
# Enough for what optimizers do only now and then, as Lookahead does every 5 or 6 steps and SOAP every 10.
_STEPS = 12
# Large gradients show clipping by a global norm, and small gradients show the behaviour below that limit.
_SCALES = (1.0, 100.0, 0.01)
_LONGEST_SIDE = 8
_MOST_PARAMETERS = 12


@dataclass(frozen=True)
class Traits:
    # Whether a shard of a parameter moves as it would within the full one.
    elementwise: bool = False
    # Why one rank must step all parameters together, if it must. It completes "The optimizer ...".
    coupling: str | None = None
    # The optimizer's public methods, other than `step`, that write to the weights.
    writers: tuple[str, ...] = ()
    # Whether it reads or writes parameters that have no gradient.
    uses_idle_parameters: bool = False
    # False if the probe could not run it, so that nothing is known.
    is_probed: bool = True


def traits_of(optimizer: Optimizer, comm: Communicator) -> Traits:
    """Probe the optimizer. A collective, unless its class is known to be elementwise."""
    declared = getattr(optimizer, "is_elementwise", None)
    if declared is not False and _is_known_elementwise(type(optimizer)):
        return Traits(elementwise=True)
    if declared and inner_optimizers(optimizer):
        raise ConfigurationError(
            f"{type(optimizer).__name__} holds another optimizer, whose state cannot be saved in shards. Leave "
            "is_elementwise out."
        )
    # On every rank, in case the optimizer makes collectives of its own.
    with preserved_random_state(comm.device), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            with torch.compiler.set_stance("force_eager"):
                traits = _probe(optimizer, comm.device)
        except Exception as error:
            reason = (
                str(error) if isinstance(error, _CannotProbeError) else f"fails on small parameters ({error!r:.120})"
            )
            traits = Traits(coupling=reason, is_probed=False)
    traits = comm.broadcast_object(traits)
    if declared:
        return Traits(True, _writes_outside_step(traits.writers), traits.writers)
    if declared is False and not traits.coupling:
        return replace(traits, coupling="has is_elementwise = False", uses_idle_parameters=True)
    return traits


def _is_known_elementwise(kind: type) -> bool:
    """A subclass counts if it adds no method but `__init__`."""
    for cls in kind.__mro__:
        if cls.__name__ in _ELEMENTWISE.get(cls.__module__.partition(".")[0], ()):
            return True
        if any(callable(value) and name != "__init__" for name, value in vars(cls).items()):
            return False
    return False


class _CannotProbeError(Exception):
    pass


def _probe(optimizer: Optimizer, device: torch.device) -> Traits:
    chosen = _sample(optimizer)
    try:
        together = _Trial(optimizer, chosen, device)
    except (AttributeError, KeyError, TypeError):
        # The optimizer assumes that every parameter has a gradient.
        together = _Trial(optimizer, [i for i, p in enumerate(parameters_of(optimizer)) if p.requires_grad], device)
    if not together.has_moved:
        raise _CannotProbeError("moves none of the parameters in its groups")
    if together.drew_noise:
        coupling = "draws random numbers for one parameter after another"
    elif inner_optimizers(optimizer):
        coupling = "holds another optimizer"
    elif split_state_dict(together.optimizer) is None:
        coupling = "has a state_dict that is not by parameter"
    elif not runs_step_hooks(optimizer):
        coupling = "is not built on torch's Optimizer"
    else:
        coupling = None
    # First with the other parameters intact, and then emptied, as on a rank that does not own them.
    try:
        beside = _Trial(optimizer, chosen[:1], device)
        alone = _Trial(optimizer, chosen[:1], device, hides_others=True)
        uses_idle = beside.has_touched_others or not alone.agrees_with(beside)
        parts = (_Trial(optimizer, part, device, hides_others=True) for part in [[], *([each] for each in chosen)])
        is_separable = not coupling and not uses_idle and all(part.agrees_with(together) for part in parts)
    except Exception:
        uses_idle, is_separable = True, False
    coupling = coupling or (None if is_separable else "looks across parameters")
    writers = together.find_writers()
    return Traits(False, coupling or _writes_outside_step(writers), writers, uses_idle)


def _writes_outside_step(writers: tuple[str, ...]) -> str | None:
    return f"sets weights outside step(), in {writers[0]}()" if writers else None


def _sample(optimizer: Optimizer) -> list[int]:
    """The places of a few parameters: neighbours, and two of each group and number of dimensions."""
    places = {parameter: place for place, parameter in enumerate(parameters_of(optimizer))}
    kinds: dict[tuple[Any, ...], list[int]] = {}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter.is_floating_point() or parameter.is_complex():
                kind = not parameter.requires_grad, len(shape_of(parameter)), number
                kinds.setdefault(kind, []).append(places[parameter])
    # Frozen parameters come last.
    by_kind = [place for kind in sorted(kinds) for place in kinds[kind][:2]]
    neighbours = sorted(place for kind in kinds if not kind[0] for place in kinds[kind])[:3]
    return list(dict.fromkeys(neighbours + by_kind))[:_MOST_PARAMETERS]


class _Trial:
    """A few steps of a copy of the optimizer, in which only the parameters at `places` get gradients."""

    def __init__(
        self, original: Optimizer, places: Collection[int], device: torch.device, *, hides_others: bool = False
    ) -> None:
        self.optimizer = _small_copy(original, device)
        self._parameters = parameters_of(self.optimizer)
        self._places = places
        others = [p for place, p in enumerate(self._parameters) if place not in places]
        for parameter in others if hides_others else ():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
            drop_state_tensors(self.optimizer, parameter)
        watched = others[:_MOST_PARAMETERS] + others[-_MOST_PARAMETERS:]
        before = self._describe(watched)
        self._run(device)
        self.has_touched_others = self._describe(watched) != before

    def agrees_with(self, other: "_Trial") -> bool:
        """On this trial's parameters and their state, and on all that belongs to no parameter."""
        return self.state_at(self._places) == other.state_at(self._places)

    def state_at(self, places: Collection[int]) -> tuple[Any, Any]:
        return self._describe([self._parameters[place] for place in places]), self._shared_state()

    def find_writers(self) -> tuple[str, ...]:
        methods = [name for name in dir(type(self.optimizer)) if _is_extra_method(self.optimizer, name)]
        writers, failures = set(), Counter[str]()
        # Twice, since one method may undo what another has done, and do nothing or fail before that.
        for name in methods * 2:
            self._give_gradients(0)
            before = self._weights()
            try:
                result = getattr(self.optimizer, name)()
                with result if isinstance(result, contextlib.AbstractContextManager) else contextlib.nullcontext():
                    writers |= {name} if self._weights() != before else set()
            except NotImplementedError:
                pass
            except Exception:
                failures[name] += 1
                writers |= {name} if self._weights() != before or failures[name] == 2 else set()
        return tuple(sorted(writers))

    def _run(self, device: torch.device) -> None:
        optimizer, start = self.optimizer, self._weights()
        for each in optimizer, *inner_optimizers(optimizer):
            for group in each.param_groups:
                # A warm-up has set it to 0, which would hide everything.
                if "lr" in group and not group["lr"]:
                    group["lr"] = group.get("initial_lr") or 0.01
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()  # type: ignore[attr-defined]
        takes_closure = "closure" in inspect.signature(optimizer.step).parameters
        seed_torch(0, device)
        random_state = RandomState(device)
        for step in range(_STEPS):
            self._give_gradients(step)
            closure: list[Any] = [partial(self._give_gradients, step)] if takes_closure else []
            optimizer.step(*closure)
        self.drew_noise = random_state.has_been_drawn_from(device)
        self.has_moved = self._weights() != start

    def _give_gradients(self, step: int) -> Tensor:
        for place in self._places:
            parameter = self._parameters[place]
            # Mostly one direction, which is what makes Prodigy and its like change their estimates.
            gradient = _noise(parameter, place + 1) + 0.3 * _noise(parameter, (place + 1) * 1000 + step)
            parameter.grad = gradient * _SCALES[step % len(_SCALES)]
        return torch.tensor(1.0 / (1 + step))

    def _weights(self) -> list[Any]:
        return [_values(self._parameters[place]) for place in self._places]

    def _describe(self, parameters: list[Tensor]) -> list[Any]:
        return [(_values(p), _values(self.optimizer.state.get(p) or {})) for p in parameters]

    def _shared_state(self) -> Any:
        optimizer = self.optimizer
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
        rest = {name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")}
        return _values([groups, state, rest], {id(p): place for place, p in enumerate(self._parameters)})


def drop_state_tensors(optimizer: Optimizer, parameter: Tensor) -> None:
    """For a parameter that another rank steps. Flags stay, which the optimizer may read for every parameter."""
    state = optimizer.state.pop(parameter, {})
    if flags := {key: value for key, value in state.items() if not isinstance(value, Tensor)}:
        optimizer.state[parameter] = flags


def _is_extra_method(optimizer: Optimizer, name: str) -> bool:
    """Public, not one of torch's, and callable with no arguments."""
    if name.startswith("_") or hasattr(Optimizer, name):
        return False
    if not inspect.isfunction(inspect.getattr_static(type(optimizer), name)):
        return False
    try:
        inspect.signature(getattr(optimizer, name)).bind()
    except TypeError:
        return False
    return True


def _small_copy(optimizer: Optimizer, device: torch.device) -> Optimizer:
    """Not `deepcopy` alone: torch's `__getstate__` drops a subclass's attributes."""
    nodes, parameters = list(reachable(optimizer)), parameters_of(optimizer)
    for node in nodes:
        # A copy would go on using the real model or the real optimizer.
        if isinstance(node, nn.Module):
            raise _CannotProbeError("holds the model itself")
        if inspect.isfunction(node) and not is_schedulers_wrapper(node):
            # A decorator's own closure, as that of `torch.compile`, holds nothing of the optimizer.
            inner = inspect.unwrap(node)
            cells = [cell.cell_contents for cell in inner.__closure__ or ()] if inspect.isfunction(inner) else [inner]
            if not all(isinstance(each, int | float | str | None) for each in cells):
                raise _CannotProbeError(f"keeps state in the function {node.__name__}")
    memo: dict[int, Any] = {id(node): _small(node, device, 0) for node in nodes if isinstance(node, Tensor)}
    for place, parameter in enumerate(parameters):
        small = nn.Parameter(_small(parameter, device, place + 1), parameter.requires_grad)
        vars(small).update({name: v for name, v in vars(parameter).items() if isinstance(v, int | float | str | dict)})
        memo[id(parameter)] = small
    smalls = {id(parameter): memo[id(parameter)] for parameter in parameters}
    originals = [optimizer, *inner_optimizers(optimizer)]
    memo |= {id(each): object.__new__(type(each)) for each in originals}
    for each in originals:
        for name, value in vars(each).items():
            if not (name == "step" and is_schedulers_wrapper(value)):
                vars(memo[id(each)])[name] = type(value)() if is_hook_table(name) else copy.deepcopy(value, memo)
    twin: Optimizer = memo[id(optimizer)]
    replace_tensors(twin, smalls)
    return twin


def _small(tensor: Tensor, device: torch.device, seed: int) -> Tensor:
    """A small version of the tensor: random with a seed, and else its corner, or all ones if this rank lacks the
    values.
    """
    shape = [min(size, _LONGEST_SIDE) for size in shape_of(tensor)]
    blank = torch.ones(shape, dtype=tensor.dtype, device=device if tensor.is_meta else tensor.device)
    if seed and (blank.is_floating_point() or blank.is_complex()):
        return _noise(blank, -seed)
    if seed or tensor.is_meta or is_distributed(tensor):
        return blank
    return blank.copy_(tensor.detach()[tuple(slice(size) for size in shape)])


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _values(node: Any, places: Mapping[int, int] | None = None, depth: int = 8) -> Any:
    """What two copies have in common if they are in the same state. `places` numbers the parameters by `id`."""
    places = places or {}
    if id(node) in places or (type(node) is int and node in places):
        return "parameter", places.get(id(node)) if isinstance(node, Tensor) else places[node]
    if isinstance(node, Tensor):
        return repr(node.detach().tolist()) if type(node) in (Tensor, nn.Parameter) else type(node)
    if isinstance(node, int | float | str | None) or hasattr(node, "dtype"):
        return repr(node)
    if is_generator(node):
        return _values(get_state(node))
    if not depth or callable(node):
        return type(node)
    items = (
        node.items()
        if isinstance(node, dict)
        else node
        if hasattr(node, "__len__")
        else getattr(node, "__dict__", {}).items()
    )
    values = [_values(item, places, depth - 1) for item in items]
    return sorted(values, key=repr) if isinstance(node, set) else values
