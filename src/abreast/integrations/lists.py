"""The lists in which steps collect their outputs for the end of an epoch, made whole on every rank."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.errors import warn
from abreast.launch.payload import obstacle_to
from abreast.utils.nested import map_leaves

# The owner's place, the attribute's name and, if that is a dict of lists, the key.
Path = tuple[Any, ...]


class GrowingLists:
    """Watches the attributes of `owners` around each batch, and joins what was appended in the batches' order."""

    def __init__(self, owners: Callable[[], Sequence[object]], comm: Communicator) -> None:
        self._owners, self._comm = owners, comm
        self._before: dict[Path, tuple[list[Any], int]] = {}
        self._numbers: dict[Path, Any] = {}
        # For each list: how many items each of this rank's batches has added.
        self._added: dict[Path, list[tuple[Any, int]]] = {}
        # Whether a batch has changed a number, which is then this rank's own, and cannot be joined.
        self.has_counters = False

    def start_batch(self) -> None:
        self._numbers = {}
        self._before = {path: (items, len(items)) for path, items in self._lists(self._numbers)}

    def end_batch(self, place: Any, *, counts: bool = True) -> None:
        """`place` orders the batch among all ranks'. If it does not count, what it has appended is removed."""
        numbers: dict[Path, Any] = {}
        for path, items in self._lists(numbers):
            earlier, length = self._before.get(path, (items, 0))
            if earlier is not items or len(items) < length:
                # The steps manage this list themselves, as a window of recent values.
                self._added[path] = [(place, -1)]
            elif len(items) > length and not counts:
                del items[length:]
            elif len(items) > length:
                self._added.setdefault(path, []).append((place, len(items) - length))
        self.has_counters |= any(value is not self._numbers.get(path) for path, value in numbers.items())

    def join(self) -> list[object]:
        """A collective. Gives the owners whose lists now hold all ranks' items."""
        owners, lists, own = self._owners(), dict(self._lists({})), {}
        for path, added in self._added.items():
            own[path] = _split(lists.get(path, []), added)
            if own[path] is not None and (obstacle := obstacle_to(own[path])) is not None:
                warn(f"{type(owners[path[0]]).__name__}.{path[1]} holds only this rank's batches: {obstacle}.")
                own[path] = None
        self._added = {}
        sent = own if self._comm.topology.reports else {}
        everyones = self._comm.all_gather_object((map_leaves(_detached, sent), self.has_counters))
        self.has_counters = any(has_counters for _, has_counters in everyones)
        joined = []
        for path in dict.fromkeys(path for shares, _ in everyones for path in shares):
            shares = [each.get(path, []) for each, _ in everyones]
            if all(share is not None for share in shares):
                items = lists[path] if path in lists else _new_list(owners[path[0]], path)
                del items[len(items) - sum(len(batch) for _, batch in own.get(path) or ()) :]
                batches = sorted(chain.from_iterable(shares), key=lambda each: each[0])
                items += [item for _, batch in batches for item in batch]
                joined.append(owners[path[0]])
        return joined

    def _lists(self, numbers: dict[Path, Any]) -> Iterator[tuple[Path, list[Any]]]:
        for place, owner in enumerate(self._owners()):
            for name, value in vars(owner).items():
                if type(value) is list:
                    yield (place, name), value
                elif type(value) in (int, float, Tensor):
                    numbers[place, name] = value
                elif isinstance(value, dict) and type(next(iter(value.values()), None)) is list:
                    yield from (((place, name, key), each) for key, each in value.items() if type(each) is list)


def _split(items: list[Any], added: list[tuple[Any, int]]) -> list[tuple[Any, list[Any]]] | None:
    """The list's last items, by batch. None if it has been changed in another way."""
    start, batches = len(items) - sum(count for _, count in added), []
    if start < 0 or any(count < 0 for _, count in added):
        return None
    for place, count in added:
        batches.append((place, items[start : start + count]))
        start += count
    return batches


def _detached(leaf: Any) -> Any:
    # A copy, since a view would be sent with all of its storage.
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _new_list(owner: object, path: Path) -> list[Any]:
    """On a rank whose batches never made it."""
    holder = vars(owner) if len(path) == 2 else vars(owner).setdefault(path[1], {})
    items: list[Any] = holder.setdefault(path[-1], [])
    return items
