"""Building a model that never exists in full on any rank.

`configure_model` runs as it would in one process, on real tensors and with the same random draws, so the weights are
the same for any strategy and rank count. But only the parameters that were touched last stay on every rank. Each older
parameter is left with a single owner, and is fetched from there if the code touches it again.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from abreast._compat.tensors import DisableTorchFunction
from abreast.distributed.communicator import Communicator
from abreast.errors import TrainingError
from abreast.utils.malloc import return_freed_memory
from abreast.utils.nested import leaves

RESIDENT_BYTES = 32 << 20
# Smaller tensors are not worth a message.
_SMALLEST_PAGED_BYTES = 1 << 16
_PLAIN = (Tensor, nn.Parameter)
# These functions read no values. Any other function fetches its arguments first.
_READS_NO_VALUES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "is_contiguous", "is_floating_point"}
    | {"is_complex", "requires_grad_", "detach", "__hash__", "__len__", "__get__", "__set__"}
)


@dataclass
class _Page:
    number: int
    storage: weakref.ref[torch.UntypedStorage]
    size: int
    # None while every rank has the values.
    owner: int | None = None


class _Pager(TorchFunctionMode):
    """Decides from the sequence of calls alone, never from when a tensor is freed, so all ranks decide alike."""

    def __init__(self, comm: Communicator, budget: int, existing: set[int]) -> None:
        super().__init__()
        self._comm = comm
        self._budget = budget
        self._existing = existing
        self._pages: list[_Page] = []
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, _Page] = weakref.WeakKeyDictionary()
        self._resident: OrderedDict[int, _Page] = OrderedDict()
        self._resident_bytes = 0
        self._loads = [0] * comm.topology.world_size

    def track(self, layer: nn.Module, name: str, parameter: Tensor | None) -> None:
        with DisableTorchFunction():
            storage = _storage_of(parameter)
            if storage is None or storage in self._by_storage or id(storage) in self._existing:
                return
            if storage.nbytes() >= _SMALLEST_PAGED_BYTES:
                self._pages.append(page := _Page(len(self._pages), weakref.ref(storage), storage.nbytes()))
                self._by_storage[storage] = page
                self._touch([page])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._pages and getattr(func, "__name__", "") not in _READS_NO_VALUES:
            storages = (_storage_of(leaf) for leaf in leaves([args, kwargs]))
            self._touch([self._by_storage[s] for s in storages if s is not None and s in self._by_storage])
        return func(*args, **kwargs)

    def release(self, tensor: Tensor) -> None:
        with DisableTorchFunction():
            storage = _storage_of(tensor)
            if storage is not None and (page := self._by_storage.pop(storage, None)) is not None:
                self._touch([page])
                self._resident_bytes -= self._resident.pop(page.number).size

    def finish(self) -> None:
        """Fetch what sharding has not replaced."""
        self.agree_on(-1)
        away = [page for page in self._pages if page.owner is not None]
        if away:
            gc.collect()
            alive = self._comm.reduce_values([page.storage() is not None for page in away], "min")
            for page, everywhere in zip(away, alive, strict=True):
                if everywhere:
                    self._fetch(page)

    def abandon(self) -> None:
        """After an error, leave NaN where values are missing, and not tensors that would crash the process."""
        for page in self._pages:
            storage = page.storage()
            if storage is not None and not storage.nbytes():
                storage.resize_(page.size)
                _as_bytes(storage).fill_(0xFF)

    def _touch(self, pages: list[_Page]) -> None:
        for page in pages:
            if page.owner is not None:
                self.agree_on(page.number)
                self._fetch(page)
            if page.number not in self._resident:
                self._resident[page.number] = page
                self._resident_bytes += page.size
            self._resident.move_to_end(page.number)
        while pages and self._resident_bytes > self._budget and len(self._resident) > len(pages):
            self._evict(self._resident.popitem(last=False)[1])

    def _evict(self, page: _Page) -> None:
        if not any(self._loads):
            return_freed_memory()
        self._resident_bytes -= page.size
        page.owner = min(range(len(self._loads)), key=self._loads.__getitem__)
        self._loads[page.owner] += page.size
        storage = page.storage()
        # A storage that is mapped from a file, or shared with NumPy, has to stay.
        if storage is not None and storage.resizable() and page.owner != self._comm.topology.rank:
            storage.resize_(0)

    def _fetch(self, page: _Page) -> None:
        storage = page.storage()
        assert storage is not None and page.owner is not None
        self._loads[page.owner] -= page.size
        if storage.resizable():
            storage.resize_(page.size)
            self._comm.broadcast(_as_bytes(storage), page.owner)
        page.owner = None

    def agree_on(self, number: int) -> None:
        most, least = self._comm.reduce_values([number, -number], "max")
        if most != -least:
            raise TrainingError(
                "The ranks touch different weights in configure_model. While a sharded model is built, each rank "
                "holds only some of them, so all must run the same code: look for `if self.global_rank == 0`."
            )


_pagers: list[_Pager] = []


def release(parameter: Tensor) -> None:
    """Give all ranks its values and stop paging it, so that from here on they may treat it differently."""
    for pager in _pagers:
        pager.release(parameter)


def require_same_touches() -> None:
    """Catch ranks that are still fetching weights, before they would hang behind another collective."""
    for pager in _pagers:
        pager.agree_on(-1)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_of(value: object) -> torch.UntypedStorage | None:
    if isinstance(value, Tensor) and type(value) in _PLAIN and value.layout == torch.strided and not value.is_meta:
        return value.untyped_storage()
    return None


@contextmanager
def sharded_init(module: nn.Module, comm: Communicator, budget: int = RESIDENT_BYTES) -> Iterator[None]:
    """Keep about `budget` bytes of the parameters that are made in here on every rank, and the rest on one each."""
    existing = [storage for parameter in module.parameters() if (storage := _storage_of(parameter)) is not None]
    pager = _Pager(comm, budget, {id(storage) for storage in existing})
    del existing
    handle = register_module_parameter_registration_hook(pager.track)
    _pagers.append(pager)
    try:
        with pager:
            yield
        pager.finish()
    except BaseException:
        pager.abandon()
        raise
    finally:
        _pagers.remove(pager)
        handle.remove()
