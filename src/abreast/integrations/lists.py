"""The lists in which steps collect their outputs for the end of an epoch, made whole on every rank."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from abreast.distributed.communicator import Communicator
from abreast.errors import warn
from abreast.integrations.own_values import gathers_by_itself, summaries, warn_of_own_values
from abreast.launch.payload import obstacle_to
from abreast.utils.nested import map_leaves, moved, on_host

# The owner's place, the attribute's name and, if that holds lists, the keys or the index.
Path = tuple[Any, ...]
# A longer list of lists is one that steps append to, and not one with a list for each loader.
_MOST_INNER_LISTS = 64


class GrowingLists:
    """Watches the attributes of `owners` around each batch, and joins what was appended in the batches' order.

    `hook` names the method in which the owners read them.
    """

    def __init__(self, owners: Callable[[], Sequence[object]], hook: str, comm: Communicator) -> None:
        self._owners, self._hook, self._comm = owners, hook, comm
        self._first_summaries: dict[str, str] | None = None
        self._before: dict[Path, tuple[list[Any], int]] = {}
        self._numbers: dict[Path, Any] = {}
        # For each list: how many items each of this rank's batches has added.
        self._added: dict[Path, list[tuple[Any, int]]] = {}
        # Whether a batch has changed a number, which is then this rank's own, and cannot be joined.
        self.has_counters = False

    def start_batch(self) -> None:
        if self._first_summaries is None and self._comm.topology.world_size > 1:
            self._first_summaries = summaries(self._owners(), self._hook)
        self._numbers = {}
        self._before = {path: (items, len(items)) for path, items in self._lists(self._numbers)}

    def end_batch(self, place: Any, *, counts: bool = True) -> None:
        """`place` orders the batch among all ranks'. If it does not count, what it has appended is removed."""
        numbers: dict[Path, Any] = {}
        for path, items in self._lists(numbers):
            if path not in self._before and path[:2] in self._before:
                # It is one of the items that were appended.
                continue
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
        if self._comm.topology.world_size == 1:
            self._added = {}
            return []
        owners, lists, own = self._owners(), dict(self._lists({})), {}
        for path, added in self._added.items():
            if gathers_by_itself(owners[path[0]], self._hook):
                continue
            own[path] = _split(lists.get(path, []), added)
            if own[path] is not None and (obstacle := obstacle_to(own[path])) is not None:
                warn(f"{type(owners[path[0]]).__name__}.{path[1]} holds only this rank's batches: {obstacle}.")
                own[path] = None
        self._added = {}
        sent = own if self._comm.topology.reports else {}
        everyones = self._comm.all_gather_object((map_leaves(_detached, sent), self.has_counters))
        joined = []
        for path in dict.fromkeys(path for shares, _ in everyones for path in shares):
            shares = [each.get(path, []) for each, _ in everyones]
            if all(share is not None for share in shares):
                items = lists[path] if path in lists else _new_list(owners[path[0]], path)
                del items[len(items) - sum(len(batch) for _, batch in own.get(path) or ()) :]
                items += _in_order(shares)
                joined.append(owners[path[0]])
        now = summaries(owners, self._hook)
        first, self._first_summaries = self._first_summaries or now, None
        has_own = warn_of_own_values(self._comm.all_gather_object((first, now)), self._hook)
        self.has_counters = has_own or any(has_counters for _, has_counters in everyones)
        return joined

    def state_dict(self) -> dict[Path, list[Any] | None]:
        """A collective. On rank 0, all ranks' items so far. None stands for those that a checkpoint cannot hold."""
        owners, lists, own = self._owners(), dict(self._lists({})), {}
        for path, added in self._added.items() if self._comm.topology.reports else ():
            if (batches := _split(lists.get(path, []), added)) is not None:
                named = path[0], type(owners[path[0]]).__name__, *path[1:]
                own[named] = on_host(map_leaves(_detached, batches)) if _is_plain(batches) else None
        everyones = self._comm.gather_object(own)
        state: dict[Path, list[Any] | None] = {}
        for path in dict.fromkeys(path for shares in everyones for path in shares):
            shares = [each.get(path, []) for each in everyones]
            state[path] = None if None in shares else _in_order(shares)
        return state

    def load_state_dict(self, state: Mapping[Path, list[Any] | None]) -> None:
        """As if rank 0's first batch had appended them. A list that the script has restored itself is left alone."""
        owners, lists = self._owners(), dict(self._lists({}))
        for (place, owner, *rest), items in state.items():
            path = place, *rest
            if place >= len(owners) or type(owners[place]).__name__ != owner or lists.get(path):
                continue
            if items is None:
                warn(f"{owner}.{rest[0]} holds objects, so it lacks the items from before the checkpoint.")
            elif self._comm.topology.rank == 0:
                (lists[path] if path in lists else _new_list(owners[place], path)).extend(
                    moved(items, self._comm.device)
                )
                self._added[path] = [(-1, len(items))]

    def _lists(self, numbers: dict[Path, Any]) -> Iterator[tuple[Path, list[Any]]]:
        for place, owner in enumerate(self._owners()):
            for name, value in vars(owner).items():
                if type(value) is list:
                    yield (place, name), value
                    if 0 < len(value) <= _MOST_INNER_LISTS and type(value[0]) is list:
                        yield from (((place, name, n), each) for n, each in enumerate(value) if type(each) is list)
                elif type(value) in (int, float, Tensor):
                    numbers[place, name] = value
                elif isinstance(value, dict):
                    yield from _lists_in(value, (place, name))


def _lists_in(holder: dict[Any, Any], path: Path) -> Iterator[tuple[Path, list[Any]]]:
    """In a dict of lists, or in a small dict of those."""
    first = next(iter(holder.values()), None)
    if type(first) is list:
        yield from (((*path, key), each) for key, each in holder.items() if type(each) is list)
    elif isinstance(first, dict) and len(path) == 2 and len(holder) <= _MOST_INNER_LISTS:
        for key, inner in holder.items():
            yield from _lists_in(inner, (*path, key)) if isinstance(inner, dict) else ()


def _split(items: list[Any], added: list[tuple[Any, int]]) -> list[tuple[Any, list[Any]]] | None:
    """The list's last items, by batch. None if it has been changed in another way."""
    start, batches = len(items) - sum(count for _, count in added), []
    if start < 0 or any(count < 0 for _, count in added):
        return None
    for place, count in added:
        batches.append((place, items[start : start + count]))
        start += count
    return batches


def _in_order(shares: Sequence[Any]) -> list[Any]:
    return [item for _, batch in sorted(chain.from_iterable(shares), key=lambda each: each[0]) for item in batch]


def _is_plain(value: Any) -> bool:
    """Whether `torch.load` reads it with `weights_only=True`."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (Tensor, bool, int, float, str)


def _detached(leaf: Any) -> Any:
    # A copy, since a view would be sent with all of its storage.
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _new_list(owner: object, path: Path) -> list[Any]:
    """On a rank whose batches never made it."""
    holder = vars(owner)
    for key in path[1:-1]:
        holder = holder[key] if isinstance(holder, defaultdict) else holder.setdefault(key, {})
    items: list[Any] = holder.setdefault(path[-1], [])
    return items
