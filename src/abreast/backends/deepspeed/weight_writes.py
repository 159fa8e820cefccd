"""What steps and batch hooks write to the weights, which ZeRO's next step would undo."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from abreast.backends.deepspeed.state import ZeroState
from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError, listed
from abreast.parallel.write_tracking import WriteWatch, share_writes
from abreast.parallel.zero3 import is_partitioned


class WeightWrites:
    def __init__(self, module: nn.Module, state: ZeroState, comm: Communicator) -> None:
        self._state, self._comm = state, comm
        named = {p: name for name, p in module.named_parameters() if p in state.masters or is_partitioned(p)}
        self._places: dict[Tensor, int] = {parameter: place for place, parameter in enumerate(named)}
        self._names = list(named.values())
        self._written: dict[int, Tensor] = {}
        self._watch = WriteWatch()
        for parameter in named:
            self._watch.watch(parameter)

    def are_pending(self) -> bool:
        written = self._watch.written(self._places)
        if lost := [self._names[self._places[parameter]] for parameter in filter(is_partitioned, written)]:
            raise TrainingError(
                f"A step or a batch hook writes to {listed(lost)}, but at stage 3 DeepSpeed drops that with its "
                "gathered copy. Move it to on_update_end, which all ranks run, or use stage 2 or strategy='fsdp'."
            )
        self._written |= {self._places[parameter]: parameter for parameter in written}
        return bool(self._written)

    @torch.no_grad()
    def share(self) -> None:
        """A collective."""
        parameters, written, self._written = list(self._places), self._written, {}
        for place, values in share_writes(written, self._names, self._comm):
            parameters[place].data.copy_(values)
        self._state.absorb_edits()

    def flush(self) -> None:
        """A collective."""
        if self._comm.reduce_values([self.are_pending()])[0]:
            self.share()

    @contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """What is written in here needs no sharing."""
        self.are_pending()
        yield
        self._watch.written(self._places)

    def close(self) -> None:
        self._watch.close()
