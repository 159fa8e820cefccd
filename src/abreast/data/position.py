"""What decides a loader's order apart from the run's seed: generators, `state_dict`s and other attributes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from abreast._compat.huggingface import has_shuffle_buffer
from abreast.utils.attributes import Attributes, is_small_and_plain
from abreast.utils.generators import get_state, is_generator, is_packed, set_state
from abreast.utils.randomness import Seeds

# An attribute with more values than this is not put in checkpoints.
_MOST_VALUES = 10_000


def is_stateful(source: Any) -> bool:
    if not (callable(getattr(source, "state_dict", None)) and callable(getattr(source, "load_state_dict", None))):
        return False
    if has_shuffle_buffer(source):
        return False
    # A wrapper such as Accelerate's has both methods, whether or not the loader inside it has.
    return source.__class__ is type(source) or hasattr(source.__class__, "state_dict")


def has_set_epoch(part: object) -> bool:
    return callable(getattr(part, "set_epoch", None))


def set_epoch(part: Any, epoch: int, seeds: Seeds) -> None:
    """Seeded, so that what it draws is the same on all ranks, in all workers and after a resume."""
    seeds.apply("set_epoch", epoch)
    part.set_epoch(epoch)


def sampler_state(parts: Sequence[Any]) -> dict[str, Any]:
    """`parts` are a loader and its samplers."""
    state = {}
    for place, part in enumerate(parts):
        if place and is_stateful(part):
            state[f"{place}"] = copy.deepcopy(part.state_dict())
        state |= {f"{place}.{name}": get_state(generator) for name, generator in _generators_of(part).items()}
    return state


def restore_samplers(parts: Sequence[Any], state: Mapping[str, Any]) -> None:
    for place, part in enumerate(parts):
        if f"{place}" in state and is_stateful(part):
            part.load_state_dict(state[f"{place}"])
        for name, generator in _generators_of(part).items():
            if (saved := state.get(f"{place}.{name}")) is not None:
                set_state(generator, saved)


def may_have_hidden_state(sampler: object) -> bool:
    """Whether its order may depend on how often it has been run through, in a way that no `state_dict` tells."""
    return not (type(sampler).__module__.startswith(("torch.", "builtins", "numpy")) or is_stateful(sampler))


def _generators_of(part: object) -> dict[str, Any]:
    return {name: value for name, value in getattr(part, "__dict__", {}).items() if is_generator(value)}


class StreamState:
    """What a stream with no `state_dict` carries from one epoch to the next.

    Counters, generators and short lists are saved. Anything else that reading changes, such as an iterator that
    stays open, can be had again only by reading the earlier epochs.
    """

    def __init__(self, stream: object) -> None:
        self._attributes = Attributes(stream)
        # A generator has no attributes, and goes on where a limit has left it.
        self._is_one_pass = isinstance(stream, Iterator) and not hasattr(stream, "__dict__")
        self._at_epoch_start: dict[str, Any] | None = None
        self._signatures: Mapping[str, Any] = {}
        self._iterators: dict[str, Any] = {}
        self._reading_changes_it = self._keeps_an_iterator = self._is_incomplete = False

    @property
    def needs_replay(self) -> bool:
        return self._is_one_pass or self._keeps_an_iterator or (self._is_incomplete and self._reading_changes_it)

    def start_epoch(self) -> None:
        self._at_epoch_start = self._copy_changes()
        self._signatures, self._iterators = self._attributes.signatures(), self._open_iterators()

    def note_first_batch(self, epoch: int) -> None:
        """An iterator that `__iter__` has replaced holds nothing of the last epoch. The first epoch's may yet stay."""
        now = self._open_iterators()
        stayed = [self._iterators[path] is each for path, each in now.items() if path in self._iterators]
        self._keeps_an_iterator = any(stayed) or (len(stayed) < len(now) and epoch == 0)
        self._iterators = {}

    def end_epoch(self) -> None:
        self._reading_changes_it |= self._attributes.signatures() != self._signatures
        self._at_epoch_start = None

    def state_dict(self) -> dict[str, Any]:
        """As of the epoch's start, from which a resumed run reads on."""
        values = self._copy_changes() if self._at_epoch_start is None else self._at_epoch_start
        return {"attributes": values, "replay": self.needs_replay}

    def restore(self, values: Mapping[str, Any]) -> None:
        self._attributes.restore(copy.deepcopy(values))

    def _copy_changes(self) -> dict[str, Any]:
        iterators = tuple(self._open_iterators())
        changed = {
            path: value
            for path, value in self._attributes.changed().items()
            if not any(f"{path}.".startswith(f"{iterator}.") for iterator in iterators)
        }
        self._is_incomplete = not all(
            is_packed(value) or is_small_and_plain(value, _MOST_VALUES) for value in changed.values()
        )
        # A flag that says "loaded" must not come back without what was loaded.
        return copy.deepcopy(self._attributes.generators() | ({} if self._is_incomplete else changed))

    def _open_iterators(self) -> dict[str, Any]:
        values = {path: field.value for path, field in self._attributes.fields().items()}
        # A dataset that is its own iterator starts again in `__iter__`, and has attributes like any other.
        found = {p: v for p, v in values.items() if isinstance(v, Iterator) and not isinstance(v, IterableDataset)}
        return {path: each for path, each in found.items() if not any(path.startswith(f"{p}.") for p in found)}
