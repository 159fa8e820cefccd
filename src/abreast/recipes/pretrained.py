"""Loading a pretrained model such that a sharding strategy never has a full copy of it."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abreast._compat.modules import parameter_table
from abreast.checkpoint.format.checksum import checksum_of
from abreast.errors import ConfigurationError
from abreast.parallel.blocks import holders_of
from abreast.recipes import quantised
from abreast.session.checkpointing.base_weights import Checksums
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


def load_model(auto_class: str, name: str, *, hub_kernels: bool = False, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack. By default, the others are only mapped from them."""
    import transformers

    options = {"dtype": "auto", "output_loading_info": True, "ignore_mismatched_sizes": True} | options
    loader = getattr(transformers, auto_class).from_pretrained
    # Some layers fetch a kernel as they are built, whatever `use_kernels` says.
    with environment({} if hub_kernels else {"USE_HUB_KERNELS": "NO"}):
        net, report = load("weights", loader, name, use_kernels=hub_kernels, **options)
    quantised.keep_weights_unchanged(net)
    return net, sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})


def source_of(name: str) -> dict[str, str | None]:
    """What finds the same files again: a folder's full path, or a name on the hub and its commit."""
    if os.path.isdir(name):
        return {"name": os.path.abspath(name), "revision": None}
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json")
    return {"name": name, "revision": Path(cached).parent.name if isinstance(cached, str) else None}


def frozen_checksums(net: nn.Module, fresh: Container[Tensor], rounding: torch.dtype | None) -> dict[str, Checksums]:
    """Of the frozen weights that came from the model's files, and of their scales if they are quantised."""
    buffers, found = set(net.buffers()), dict[Tensor, Checksums]()
    state = {
        name: value
        for name, value in net.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
        and not (value.requires_grad or value.is_meta or value in buffers or value in fresh)
    }
    for value in dict.fromkeys(state.values()):
        loaded = checksum_of(value)
        is_rounded = rounding not in (None, value.dtype) and value.is_floating_point()
        found[value] = Checksums(loaded, checksum_of(value.detach().to(rounding)) if is_rounded else loaded)
        _forget_pages(value)
    return {name: found[value] for name, value in state.items()}


def take_over_weights(net: nn.Module, *, keep_frozen_dtype: bool) -> None:
    """Copy the weights, which are still mapped from their files, one at a time. Call it in `configure_model`."""
    holders = holders_of(net)
    # A quantised weight is in memory already.
    for mapped in [parameter for parameter in holders if type(parameter) is nn.Parameter]:
        is_cast = mapped.is_floating_point() and (mapped.requires_grad or not keep_frozen_dtype)
        dtype = torch.get_default_dtype() if is_cast else mapped.dtype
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
