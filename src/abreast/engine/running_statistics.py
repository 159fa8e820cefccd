"""The running statistics of BatchNorm and InstanceNorm, as one process would have them.

One process updates them with every micro-batch in turn, and a rank sees only its own. But each update is linear: a pass
keeps a known fraction of the statistics, and adds a term of its own. So every pass here starts from the same values,
and its change is recorded. The ranks then sum the changes, each reduced by what the later passes would have taken off.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._compat.modules import BatchNorm, NormBase
from abreast._compat.tensors import foreach_copy_
from abreast.distributed.communicator import Communicator
from abreast.distributed.ordered_sum import RoundSum
from abreast.utils.patching import Patches
from abreast.utils.spans import span


def layers_with_statistics(module: nn.Module) -> list[Any]:
    layers = (layer for layer in module.modules() if isinstance(layer, NormBase))
    return [layer for layer in layers if layer.running_mean is not None and not is_lazy(layer.running_mean)]


@span("purpose", "BatchNorm's running statistics")
class StatisticsReplay:
    """An engine calls `start` before an update's passes, `next_pass` before each, and `finish` after the last.

    Args:
        layers: Layers that keep running statistics.
        comm: The ranks that run other micro-batches through them.
        patches: Takes back what is put on the layers.
        ordered: Make the sums' rounding independent of the number of ranks too.
    """

    def __init__(self, layers: list[Any], comm: Communicator, patches: Patches, *, ordered: bool) -> None:
        self._layers, self._comm, self._ordered = layers, comm, ordered
        # For each value of the flat statistics, the number of its layer.
        sizes = torch.tensor([2 * layer.num_features for layer in layers], device="cpu")
        self._layer_of = torch.repeat_interleave(sizes).to(comm.device)
        self._momenta: list[float | None] = []
        self._rounds = 0
        # The statistics and the counts of batches before the passes. None outside an update.
        self._start: tuple[Tensor, Tensor] | None = None
        self._changes: list[tuple[Tensor, Tensor]] = []
        self._is_in_pass = False
        # InstanceNorm does not count its batches.
        self._own_counts = {
            layer: torch.zeros((), dtype=torch.int64, device=comm.device)
            for layer in layers
            if not isinstance(layer, BatchNorm)
        }
        self._counts_calls = True
        for layer in self._own_counts:
            patches.wrap(layer, "forward", partial(self._count_call, layer))

    def start(self, rounds: int) -> None:
        self._start, self._rounds, self._changes, self._is_in_pass = self._read(), rounds, [], False

    def next_pass(self) -> None:
        if self._start is not None:
            self._record(*self._start)
            self._is_in_pass = True

    @torch.no_grad()
    def finish(self) -> None:
        """A collective."""
        assert self._start is not None
        (values, counts), self._start = self._start, None
        self._record(values, counts)
        rank, ranks = self._comm.topology.rank, self._comm.topology.world_size
        table = counts.new_zeros(2, self._rounds, ranks, len(self._layers))
        counted, calls = table
        for turn, (change, own_count) in enumerate(self._changes):
            # A subclass that calls `batch_norm` itself may change the statistics and not count that.
            is_changed = torch.zeros_like(counts).index_add_(0, self._layer_of, (change != 0).long()) > 0
            counted[turn, rank], calls[turn, rank] = own_count, own_count.clamp(min=1) * is_changed
        self._comm.all_reduce(table)
        so_far = calls.flatten(0, 1).cumsum(0).view(calls.shape)
        new_counts, total = counts + counted.sum((0, 1)), RoundSum(self._comm, values, ordered=self._ordered)
        kept, is_cumulative = self._decay()
        for turn in range(self._rounds):
            term = None
            if turn < len(self._changes):
                change, own_count = self._changes[turn]
                of_average = (counts + own_count).double() / new_counts.clamp(min=1)
                weights = torch.where(is_cumulative, of_average, kept ** (so_far[-1, -1] - so_far[turn, rank]))
                term = change * weights.to(change.dtype)[self._layer_of]
            total.add(term)
        self._write(values + total.total(), new_counts)
        self._changes = []

    @contextmanager
    def calls_uncounted(self) -> Iterator[None]:
        """For a pass whose changes to the buffers are taken back."""
        self._counts_calls = False
        try:
            yield
        finally:
            self._counts_calls = True

    def _record(self, values: Tensor, counts: Tensor) -> None:
        if self._is_in_pass:
            now, counts_now = self._read()
            self._changes.append((now - values, counts_now - counts))
            self._write(values, counts)

    def _buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        # Through `.data`, so that a graph which has saved a buffer stays usable.
        statistics = [each.data for layer in self._layers for each in (layer.running_mean, layer.running_var)]
        return statistics, [self._own_counts.get(layer, layer.num_batches_tracked).data for layer in self._layers]

    def _read(self) -> tuple[Tensor, Tensor]:
        statistics, counts = self._buffers()
        flat = torch.cat(statistics)
        return flat.to(torch.promote_types(flat.dtype, torch.float32)), torch.stack(counts)

    def _write(self, values: Tensor, counts: Tensor) -> None:
        statistics, counters = self._buffers()
        foreach_copy_(statistics, values.split([len(each) for each in statistics]))
        foreach_copy_(counters, counts.unbind())

    def _decay(self) -> tuple[Tensor, Tensor]:
        """For each layer: the fraction of its statistics that a call keeps, and whether it keeps a plain average."""
        momenta = [layer.momentum if isinstance(layer, BatchNorm) else layer.momentum or 0.0 for layer in self._layers]
        if momenta != self._momenta:
            rows = [[1 - (momentum or 0) for momentum in momenta], [momentum is None for momentum in momenta]]
            self._momenta, self._table = momenta, torch.tensor(rows, dtype=torch.float64, device=self._comm.device)
        return self._table[0], self._table[1].bool()

    def _count_call(self, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if layer.training and self._counts_calls:
            self._own_counts[layer].add_(1)
        return forward(*args, **kwargs)
