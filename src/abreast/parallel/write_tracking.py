"""Noticing that the user's code has written to a weight, where an engine keeps other copies of it.

An in-place operation raises a tensor's version. A write through `.data` does not, so for the length of a call that
attribute is replaced on the classes of the watched tensors. For all other tensors it does what it always did.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from abreast._compat.frames import caller
from abreast._compat.tensors import DATA_DESCRIPTOR, version_of
from abreast.distributed.communicator import Communicator
from abreast.errors import listed, warn

# What these do to a weight is the engine's own work.
_ENGINES = (
    "deepspeed.",
    "torch.distributed.",
    "abreast.engine.",
    "abreast.parallel.",
    "abreast.backends.",
    "abreast._compat.",
)
Assign = Callable[[Tensor, Tensor], None]


def assign_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, unnoticed."""
    DATA_DESCRIPTOR.__set__(tensor, value)


@dataclass(slots=True)
class _Record:
    tensor: Tensor
    assign: Assign
    # The version at the last report, minus the later writes that do not raise the version.
    reported: int
    # What `.data` has given out. Each has a version of its own.
    aliases: list[Tensor] = field(default_factory=list)


_records: dict[int, _Record] = {}


def _get_data(tensor: Tensor) -> Tensor:
    alias: Tensor = DATA_DESCRIPTOR.__get__(tensor)
    if (record := _records.get(id(tensor))) is not None and _is_called_by_user():
        record.aliases.append(alias)
    return alias


def _set_data(tensor: Tensor, value: Tensor) -> None:
    if (record := _records.get(id(tensor))) is None or not _is_called_by_user():
        assign_data(tensor, value)
    else:
        record.assign(tensor, value)
        record.reported -= 1


def _is_called_by_user() -> bool:
    return not caller(2).f_globals.get("__name__", "").startswith(_ENGINES)


class WriteWatch:
    def __init__(self) -> None:
        self._watched: list[int] = []
        self._classes: set[type] = set()

    def watch(self, tensor: Tensor, assign: Assign = assign_data) -> None:
        """`assign` is what `tensor.data = value` is to do."""
        if "data" not in vars(kind := type(tensor)) and kind is not Tensor:
            kind.data = property(_get_data, _set_data)  # type: ignore[assignment]
            self._classes.add(kind)
        _records[id(tensor)] = _Record(tensor, assign, version_of(tensor))
        self._watched.append(id(tensor))

    def new_writes(self, tensor: Tensor) -> int:
        """How often it has been written to since this was last asked."""
        record = _records[id(tensor)]
        count = (version := version_of(tensor)) - record.reported
        record.reported = version
        while record.aliases:
            count += version_of(record.aliases.pop())
        return count

    def written(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if self.new_writes(tensor)]

    def close(self) -> None:
        while self._watched:
            _records.pop(self._watched.pop(), None)
        while self._classes:
            del self._classes.pop().data  # type: ignore[attr-defined]


def share_writes(
    written: Mapping[int, Tensor], names: Sequence[str], comm: Communicator
) -> Iterator[tuple[int, Tensor]]:
    """Gives every rank each full weight that any rank has written, by its place in `names`. A collective.

    Ranks that wrote different values get the first one's, with a warning, as replicas do under DDP.
    """
    own = {place: (values.shape, values.dtype, _checksum(values)) for place, values in written.items()}
    everyones = comm.all_gather_object(own)
    writers = {place: rank for rank, each in reversed(list(enumerate(everyones))) for place in each}
    unlike = sorted({place for each in everyones for place in each if each[place] != everyones[writers[place]][place]})
    if unlike:
        warn(
            f"Steps write different values to these weights on different ranks, and the first rank's are kept: "
            f"{listed(names[place] for place in unlike)}. Each rank runs other batches (an Embedding's max_norm "
            "depends on them). Move that to on_update_end, which all ranks run."
        )
    for place, writer in sorted(writers.items()):
        shape, dtype, _ = everyones[writer][place]
        values = torch.empty(shape, dtype=dtype, device=comm.device)
        if writer == comm.topology.rank:
            values.copy_(written[place].detach())
        comm.broadcast(values.view(-1).view(torch.uint8), writer)
        yield place, values


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
