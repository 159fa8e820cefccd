"""Running `configure_model`: giving values to layers on the meta device, and keeping trained layers safe."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.autograd import has_gradient_hooks
from abreast._compat.dtensor import is_distributed, local
from abreast._compat.modules import child_table, initializer_of, parameter_table, set_child_table, set_parameter_table
from abreast.distributed.communicator import Communicator
from abreast.engine.spec import builds_layers, is_trained, spec_of
from abreast.errors import ConfigurationError, listed
from abreast.parallel.blocks import holders_of
from abreast.parallel.layout import layout_of, refuse_borrowed_layers
from abreast.parallel.placement import how_spread
from abreast.parallel.sharded_init import require_same_touches

_VALUES_WATCHED = 16


def configure(module: nn.Module, comm: Communicator) -> None:
    layout = layout_of(module)
    if layout is not None:
        layout.rest()
    guard = _Guard(module) if builds_layers(module) and (is_trained(module) or layout is not None) else None
    if (build := spec_of(module).build) is not None:
        build()
    require_same_touches()
    refuse_borrowed_layers(module)
    if guard is not None:
        guard.check(comm)
    if how_spread(module) is None:
        _materialise(module, set(layout.owner_of) if layout else set())


class _Guard:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tables = [(layer, dict(child_table(layer)), dict(parameter_table(layer))) for layer in module.modules()]
        self._weights = {name: (p, _some_values(p)) for name, p in module.named_parameters() if not is_lazy(p)}

    def check(self, comm: Communicator) -> None:
        now = dict(self._module.named_parameters(remove_duplicate=False))
        present = set(now.values())
        replaced, rewritten = [], []
        for name, (parameter, values) in self._weights.items():
            # Sharding a layer replaces its parameters too, but keeps their values.
            newly_sharded = name in now and is_distributed(now[name]) and not is_distributed(parameter)
            if parameter not in present and not (newly_sharded and self._is_same_layer(name)):
                replaced.append(name)
            elif parameter in present and is_trained(self._module) and not _same(values, _some_values(parameter)):
                rewritten.append(name)
        advice = "It runs at the start of every Trainer call, so make it return early once the layers exist."
        if replaced:
            for layer, modules, parameters in self._tables:
                set_child_table(layer, modules)
                set_parameter_table(layer, parameters)
            raise ConfigurationError(
                f"configure_model is not idempotent: it would replace layers that are already trained or "
                f"sharded ({listed(replaced, 4)}). They have been put back. {advice}"
            )
        if comm.reduce_values([len(rewritten)])[0]:
            names = listed(rewritten, 4) or "shards on another rank"
            raise ConfigurationError(
                f"configure_model is not idempotent: it overwrote trained weights ({names}). {advice}"
            )

    def _is_same_layer(self, parameter_name: str) -> bool:
        layer = self._module.get_submodule(parameter_name.rpartition(".")[0])
        return any(layer is known for known, *_ in self._tables)


def _some_values(parameter: Tensor) -> Tensor:
    values = local(parameter).detach()
    if values.is_meta:
        return torch.zeros(0)
    last = values.reshape(-1)[max(0, values.numel() - _VALUES_WATCHED) :]
    total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).reshape(1)
    return torch.cat([last.to(total.dtype), total]).cpu()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _materialise(module: nn.Module, elsewhere: set[Tensor]) -> None:
    """Initialise layers that were built on the meta device, one at a time and in the order that built them."""
    holders = holders_of(module)
    for path, layer in _inner_first(module):
        empty = [p for p in layer.parameters(recurse=False) if p.is_meta and p not in elsewhere]
        buffers = [name for name, buffer in layer.named_buffers(recurse=False) if buffer.is_meta]
        if not empty and not buffers:
            continue
        reset = initializer_of(layer)
        if reset is None or any(map(is_distributed, empty)):
            raise ConfigurationError(
                f"{path or 'The Module'} is on the meta device, and is sharded or has no reset_parameters() to "
                "give it values. Build it in configure_model in the ordinary way: sharded strategies keep it "
                "from ever being whole."
            )
        for parameter in empty:
            real = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
            for holder, name in holders[parameter]:
                setattr(holder, name, real)
        for name in buffers:
            setattr(layer, name, torch.zeros_like(layer.get_buffer(name), device="cpu"))
        reset()


def _inner_first(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _inner_first(child, f"{path}.{name}".lstrip("."))
    yield path, module


@contextmanager
def gradient_hooks_kept(module: nn.Module) -> Iterator[None]:
    hooked = {name: p for name, p in module.named_parameters() if has_gradient_hooks(p)}
    yield
    now = dict(module.named_parameters())
    if lost := [name for name, parameter in hooked.items() if now[name] is not parameter and not now[name].is_meta]:
        raise ConfigurationError(
            f"This strategy replaces parameters, and so would lose the gradient hooks on {listed(lost, 4)}. Change "
            "their gradients in on_before_optimizer_step instead."
        )
