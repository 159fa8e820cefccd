"""Loading a pretrained model such that a sharding strategy never has a full copy of it."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.modules import parameter_table
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import holders_of
from abreast.utils.environment import environment

# The import names of the packages in the `transformers` extra.
_NEEDED = ("transformers", "datasets", "peft", "sacrebleu", "rouge_score", "torchmetrics", "chardet")


def require_libraries() -> None:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise ConfigurationError(
            f"Fine-tuning needs {', '.join(missing)}. In Abreast's repository, run: pip install '.[transformers]'"
        )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and reports, which every rank would print."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def load(what: str, loader: Callable[..., Any], name: str, **options: Any) -> Any:
    try:
        # With threads, transformers would read far ahead of the weights that have been copied.
        with quietly(), environment({"HF_DEACTIVATE_ASYNC_LOAD": 1}):
            return loader(name, **options)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ConfigurationError(
            f"Cannot load the {what} of {name!r}, as a folder or as a name on the Hugging Face hub: {cause}"
        ) from error


def take_over_weights(net: nn.Module) -> None:
    """Copy the weights, which are still mapped from their files, one at a time. Call it in `configure_model`."""
    holders = holders_of(net)
    for mapped in list(holders):
        dtype = torch.get_default_dtype() if mapped.is_floating_point() else mapped.dtype
        own = nn.Parameter(mapped.detach().to(dtype, copy=True), mapped.requires_grad)
        _forget_pages(mapped)
        # ZeRO-3 shards a parameter when the layer that holds it has been built.
        nn.ParameterList([own])
        for layer, name in holders.pop(mapped):
            parameter_table(layer)[name] = own


def _forget_pages(tensor: Tensor) -> None:
    """A file's pages count as this process's memory until all of it is unmapped."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous() and _is_of_a_file(tensor):
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _is_of_a_file(tensor: Tensor) -> bool:
    # Dropping any other memory would turn it to zeros.
    with open("/proc/self/maps", encoding="utf-8", errors="replace") as maps:
        spans = [line.partition(" ")[0].split("-") for line in maps if " /" in line and "/dev/zero" not in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)
