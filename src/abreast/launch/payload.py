"""Sending objects to other processes, such that the reply refers to the originals and not to copies of them.

Without that, a class from a notebook's cell would come back with its methods bound to a copy of the notebook's globals.
"""

import io
import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch

File = str | os.PathLike[str] | IO[bytes]

_originals: ContextVar[list[Any]] = ContextVar("originals")


class Payload:
    def __init__(self, content: Any, stays: Callable[[object], bool]) -> None:
        """Of the objects for which `stays` is true, and of classes and functions, a reply holds only references."""
        self._content = content
        self._stays = stays
        self._originals: list[Any] = []

    def write(self, file: File) -> None:
        originals, stays = self._originals, self._stays
        originals.clear()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                reduced = super().reducer_override(value)
                if (reduced is not NotImplemented and isinstance(value, type | FunctionType)) or stays(value):
                    originals.append(value)
                return reduced

        # The list is full by the time its turn comes, and arrives holding the copies.
        _save((self._content, originals), file, Pickler)

    def read_reply(self, file: File) -> Any:
        token = _originals.set(self._originals)
        try:
            return _load(file)
        finally:
            _originals.reset(token)


class Received:
    def __init__(self, file: File) -> None:
        self.content, self._copies = _load(file)
        places = {id(copy): place for place, copy in enumerate(self._copies)}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if id(value) in places:
                    return _original, (places[id(value)],)
                if type(value).__name__ == "DTensor":
                    raise TypeError("it is sharded")
                return super().reducer_override(value)

        self._pickler = Pickler

    def reply(self, value: Any, file: File) -> None:
        _save(value, file, self._pickler)

    def obstacle_to(self, value: Any) -> str | None:
        return obstacle_to(value, self._pickler)


def obstacle_to(value: Any, pickler: Any = cloudpickle.Pickler) -> str | None:
    """Why it cannot be sent, if it cannot. Copies no tensor."""

    class Trial(pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            return 0 if torch.is_storage(value) else None

    try:
        Trial(io.BytesIO()).dump(value)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _original(place: int) -> Any:
    return _originals.get()[place]


def _save(value: Any, file: File, pickler: type) -> None:
    # Unlike plain pickling, this writes memory that several tensors share once.
    module = SimpleNamespace(Pickler=pickler, __name__="cloudpickle")
    torch.save(value, file, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)


def _load(file: File) -> Any:
    # Mapped, so that the ranks of a machine share one copy of the data.
    return torch.load(file, map_location="cpu", weights_only=False, mmap=isinstance(file, str | os.PathLike))
