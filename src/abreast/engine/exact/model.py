"""What an exact run asks of the model."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.dtensor import is_distributed, local
from abreast._compat.modules import BatchNorm, NormBase, buffer_table, non_persistent_buffers
from abreast._compat.tensors import version_of
from abreast.engine.padding import buffers_kept
from abreast.engine.running_statistics import layers_with_statistics
from abreast.errors import inexact, listed
from abreast.utils import generators
from abreast.utils.patching import Patches

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
# A moving average may start as a copy, which its first update leaves as it is.
_UPDATES_COMPARED = 3
# A larger one, such as a quantised weight, is judged by its version alone.
_LARGEST_COPIED_BUFFER = 1 << 16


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
    """Refuses a step that changes a weight, a buffer or a layer's generator, which would then depend on the rank.

    Running statistics are exempt, since they are replayed in order, and so are caches that no checkpoint holds.
    """

    def __init__(self, module: nn.Module, *, watches_weights: bool) -> None:
        named = module.named_parameters() if watches_weights else ()
        self._weights = {name: weight for name, weight in named if not nn.parameter.is_lazy(weight)}
        self._weight_marks: list[tuple[int, float]] = []
        self._updates = 0
        self._layers = [
            (path, layer)
            for path, layer in module.named_modules()
            if buffer_table(layer).keys() - non_persistent_buffers(layer)
        ]
        self._seen: dict[str, tuple[Tensor, int, Tensor | None]] = {}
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
        self._generator_states, self._weight_marks = self._states_of_generators(), self._marks_of_weights()
        for name, buffer in self._buffers():
            if torch.is_grad_enabled() not in self._compared or self._may_have_changed(name, buffer):
                self._seen[name] = (
                    buffer,
                    version_of(buffer),
                    buffer.detach().clone() if buffer.nbytes <= _LARGEST_COPIED_BUFFER else None,
                )

    def after_passes(self) -> None:
        marks = zip(self._weights, self._weight_marks, self._marks_of_weights(), strict=True)
        self._updates += torch.is_grad_enabled()
        if written := [name for name, before, now in marks if before != now]:
            raise inexact(
                f"a step or a batch hook that writes to the weight {listed(written, 3)}",
                "each rank would write once for each of its own micro-batches",
                "Change it in on_update_end, which all ranks run",
            )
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
                "Change it in on_update_end, which all ranks run. A mere cache can have persistent=False",
            )

    def _marks_of_weights(self) -> list[tuple[int, float]]:
        """A write through `.data` shows only in the values. A GPU's are read just once, since that waits for it."""
        marks = []
        for weight in self._weights.values():
            reads = torch.is_grad_enabled() and self._updates < (_UPDATES_COMPARED if weight.is_cpu else 1)
            marks.append((version_of(weight), _checksum(weight) if reads else 0.0))
        return marks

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
        if name not in self._seen or (before := self._seen[name][2]) is None:
            return not self._may_have_changed(name, buffer)
        return before.shape == buffer.shape and bool(((before == buffer) | (before.isnan() & buffer.isnan())).all())


def _checksum(weight: Tensor) -> float:
    values = local(weight).detach()
    # A quantised weight may not support a sum.
    return float(values.sum().abs().nan_to_num()) if type(values) is Tensor and not values.is_meta else 0.0
