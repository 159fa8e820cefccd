"""A `DataLoader`'s iterator and workers, and the socket through which the workers pass tensors."""

import traceback
from collections.abc import Callable
from multiprocessing import resource_sharer
from types import TracebackType
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from abreast._compat import Wrap


def has_stock_iterator(kind: type[DataLoader[Any]]) -> bool:
    """False for a subclass that makes an iterator of its own."""
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def has_fixed_sample_count(sampler: RandomSampler) -> bool:
    """Whether it was given `num_samples`. The public property falls back to the dataset's length."""
    return sampler._num_samples is not None


def forget_iterator(loader: DataLoader[Any]) -> None:
    """Have a loader with persistent workers start new ones."""
    loader._iterator = None


def workers_of(iterator: Any) -> list[Any]:
    """The worker processes of a loader's iterator. Empty for any other object."""
    return list(iterator._workers) if hasattr(iterator, "_shutdown_workers") else []


def shut_down_workers(iterator: Any) -> None:
    """Tell the workers to exit, `join` each one, and send SIGTERM to those that are left."""
    iterator._shutdown_workers()


def feeder_threads(iterator: Any) -> list[Any]:
    """This process's threads that write to the workers' queues."""
    queues = (*iterator._index_queues, iterator._worker_result_queue)
    return [queue._thread for queue in queues if queue._thread is not None]


def iterators_waited_on(trace: TracebackType | None) -> list[Any]:
    """The loader iterators that were fetching a batch when the exception was raised."""
    frames = (frame for frame, _ in traceback.walk_tb(trace))
    return [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "_next_data"]


def wrap_socket_creation(wrap: Wrap, around: Callable[..., None]) -> None:
    """Wrap the method in which multiprocessing opens the socket that passes file descriptors."""
    wrap(vars(resource_sharer)["_resource_sharer"], "_start", around)
