"""What an exact run asks of the model."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.dtensor import is_distributed
from abreast._compat.modules import BatchNorm, NormBase, buffer_table, non_persistent_buffers
from abreast._compat.tensors import version_of
from abreast.engine.padding import buffers_kept
from abreast.engine.running_statistics import layers_with_statistics
from abreast.errors import inexact, listed
from abreast.utils import generators
from abreast.utils.patching import Patches

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}


def refuse_inexact_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            raise inexact(
                f"{name}, a SyncBatchNorm",
                "it joins the micro-batches that run side by side, and those depend on the number of ranks",
                "Use plain BatchNorm",
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise inexact(
                f"max_norm in {name}",
                "each rank would rescale the rows of its own micro-batches",
                "Normalise the weight in on_update_end, which all ranks run",
            )


def make_weights_contiguous(module: nn.Module) -> None:
    """FSDP does, and a kernel's order of summation depends on the strides."""
    for parameter in module.parameters():
        if is_distributed(parameter) or nn.parameter.is_lazy(parameter):
            continue
        # Not `is_contiguous`, which ignores the strides of dimensions of size 1. A convolution does not.
        if parameter.stride() != torch.empty(parameter.shape, device="meta").stride():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def keep_instance_statistics(module: nn.Module, patches: Patches) -> None:
    """In eval mode, InstanceNorm writes back the mean of a copy of its statistics for each sample, which may round."""

    def forward(layer: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if layer.training else buffers_kept(layer, exempt=()):
            return method(*args, **kwargs)

    for layer in layers_with_statistics(module):
        if not isinstance(layer, BatchNorm):
            patches.wrap(layer, "forward", partial(forward, layer))


class StateWatch:
    """Refuses a step that changes a buffer or a layer's own generator, which would follow each rank's micro-batches.

    Running statistics are exempt, since they are replayed in order, and so are caches that no checkpoint holds.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = [
            (path, layer)
            for path, layer in module.named_modules()
            if buffer_table(layer).keys() - non_persistent_buffers(layer)
        ]
        self._seen: dict[str, tuple[Tensor, int, Tensor]] = {}
        self._compared: set[bool] = set()
        self._generators = {
            f"{path}.{name}".removeprefix("."): value
            for path, layer in module.named_modules()
            for name, value in vars(layer).items()
            if generators.is_generator(value)
        }
        self._generator_states: dict[str, bytes] = {}

    def before_passes(self) -> None:
        """A hook that all ranks run may have changed a buffer, and that is allowed."""
        self._generator_states = self._states_of_generators()
        for name, buffer in self._buffers():
            if torch.is_grad_enabled() not in self._compared or self._may_have_changed(name, buffer):
                self._seen[name] = buffer, version_of(buffer), buffer.detach().clone()

    def after_passes(self) -> None:
        if drawn := [name for name, now in self._states_of_generators().items() if now != self._generator_states[name]]:
            raise inexact(
                f"a step that draws from the generator {listed(drawn)}",
                "each rank's generator would follow that rank's micro-batches",
                "Draw from the global generators, which are seeded for each micro-batch",
            )
        # A write through `.data` leaves the version alone, so the first passes of each kind compare all values.
        is_first = (kind := torch.is_grad_enabled()) not in self._compared
        self._compared.add(kind)
        suspects = [
            (name, buffer) for name, buffer in self._buffers() if is_first or self._may_have_changed(name, buffer)
        ]
        if changed := [name for name, buffer in suspects if not self._is_as_seen(name, buffer)]:
            raise inexact(
                f"a step that changes the buffer {listed(changed)}",
                "each rank's buffer would follow that rank's micro-batches",
                "Change it in on_update_end, which all ranks run, or register a cache with persistent=False",
            )

    def _states_of_generators(self) -> dict[str, bytes]:
        states = {name: generators.get_state(each) for name, each in self._generators.items()}
        return {name: pickle.dumps(each.numpy() if isinstance(each, Tensor) else each) for name, each in states.items()}

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self._layers:
            exempt = non_persistent_buffers(layer) | (_STATISTICS if isinstance(layer, NormBase) else set())
            for name, buffer in buffer_table(layer).items():
                if buffer is not None and name not in exempt and buffer.layout == torch.strided:
                    yield f"{path}.{name}".removeprefix("."), buffer

    def _may_have_changed(self, name: str, buffer: Tensor) -> bool:
        seen = self._seen.get(name)
        return seen is None or seen[0] is not buffer or seen[1] != version_of(buffer)

    def _is_as_seen(self, name: str, buffer: Tensor) -> bool:
        if name not in self._seen or (before := self._seen[name][2]).shape != buffer.shape:
            return False
        return bool(((before == buffer) | (before.isnan() & buffer.isnan())).all())
