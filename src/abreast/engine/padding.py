"""Padding batches, which keep an idle rank in step with the others, and snapshots that undo changes to buffers."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.modules import NormBase, buffer_table, non_persistent_buffers
from abreast._compat.tensors import foreach_copy_
from abreast.data.batch import GlobalBatch, MicroBatch
from abreast.distributed.communicator import Communicator
from abreast.utils import generators
from abreast.utils.nested import on_host


def filled(update: GlobalBatch, comm: Communicator) -> list[MicroBatch]:
    """A micro-batch for every slot.

    An empty slot gets a padding batch, copied from this rank or from the donor rank.
    """
    own = update.micro_batches
    model = own[0] if own else None
    if update.donor_rank is not None:
        offer = None
        if model is not None and comm.topology.rank == update.donor_rank:
            offer = dataclasses.replace(model, batch=on_host(model.batch))
        donated = comm.broadcast_object(offer, update.donor_rank)
        model = model or donated
    assert model is not None
    return [micro or dataclasses.replace(model, weight=0.0, is_padding=True) for micro in update.slots]


class BufferSnapshot:
    """The values of some buffers, to go back to."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        self._buffers = [
            buffer
            for buffer in buffers
            if not is_lazy(buffer) and (buffer.layout != torch.strided or 0 not in buffer.stride())
        ]
        self._values = [buffer.detach().clone() for buffer in self._buffers]

    def retake(self) -> None:
        if self._buffers:
            with torch.no_grad():
                foreach_copy_(self._values, self._buffers)

    def restore(self) -> None:
        for buffer, value in zip(self._buffers, self._values, strict=True):
            # Through `.data`, so that a graph which saved the buffer stays usable.
            buffer.data.copy_(value)

    def restore_if(self, condition: Tensor) -> None:
        """Decided on the device."""
        for buffer, value in zip(self._buffers, self._values, strict=True):
            torch.where(condition, value, buffer.data, out=buffer.data)


def running_statistics(module: nn.Module) -> list[Tensor]:
    layers = (layer for layer in module.modules() if isinstance(layer, NormBase))
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


class ModuleSnapshot:
    """What a forward pass may change in a model: its buffers, and on request the generators that its layers hold.

    A buffer of more than `most_bytes` is not copied, so a write to it is not undone.
    """

    def __init__(
        self,
        module: nn.Module,
        exempt: Iterable[nn.Module] = (),
        *,
        with_generators: bool = False,
        most_bytes: float = math.inf,
    ) -> None:
        layers = set(module.modules()).difference(exempt)
        # Caches stay as the pass leaves them: their layers track their sizes in plain attributes.
        self._buffers = [
            (layer, name, buffer)
            for layer in layers
            for name, buffer in buffer_table(layer).items()
            if buffer is not None and name not in non_persistent_buffers(layer)
        ]
        self._values = BufferSnapshot(
            buffer
            for *_, buffer in self._buffers
            if not is_lazy(buffer) and buffer.numel() * buffer.element_size() <= most_bytes
        )
        attributes = (value for layer in layers for value in vars(layer).values()) if with_generators else ()
        self._generators = [(each, generators.get_state(each)) for each in filter(generators.is_generator, attributes)]

    def restore(self) -> None:
        self._values.restore()
        for layer, name, buffer in self._buffers:
            buffer_table(layer)[name] = buffer
        for generator, state in self._generators:
            generators.set_state(generator, state)


@contextmanager
def buffers_kept(module: nn.Module, exempt: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what the block writes or assigns to buffers, for a padding batch or a recomputed forward pass."""
    snapshot = ModuleSnapshot(module, exempt)
    try:
        yield
    finally:
        snapshot.restore()
