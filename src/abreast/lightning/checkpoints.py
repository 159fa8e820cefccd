"""Lightning's `.ckpt` files and Abreast's folders, both as the dict that Lightning's users know."""

import argparse
import collections
import contextlib
import os
import pathlib
import pickle
from collections.abc import Iterator
from typing import IO, Any

import fsspec
import torch

from abreast.checkpoint.choice import open_meant
from abreast.checkpoint.folder import Folder, Location, reason
from abreast.checkpoint.format.manifest import weights_for_use
from abreast.distributed.local import LocalCommunicator
from abreast.errors import CheckpointError, listed, warn
from abreast.utils.nested import leaves
from abreast.utils.randomness import CPU

# These are safe to unpickle: constructing them runs no code from the file.
_HARMLESS: dict[str, type] = {
    "AttributeDict": collections.OrderedDict,
    "Namespace": argparse.Namespace,
    "PosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
}


class _Unread:
    """A placeholder for an object of an unknown class. It ignores the object's content."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def followed(path: Location) -> Location:
    """Resolve one of ModelCheckpoint's links to the checkpoint's folder."""
    return os.path.realpath(path) if os.path.islink(path) else path


def is_lightnings(path: Location) -> bool:
    if "://" not in str(path):
        return os.path.isfile(path) and not str(path).endswith((".json", ".safetensors"))
    system, inner = fsspec.core.url_to_fs(str(path))
    return bool(inner.endswith(".ckpt") and system.isfile(inner))


def read_checkpoint(path: Location) -> dict[str, Any]:
    """Read a checkpoint as the dict that `torch.load` gives for Lightning's, without running any code from it.

    Args:
        path: One of Abreast's checkpoint folders, or one of Lightning's files.

    Returns:
        "state_dict", "hyper_parameters", "epoch", "global_step" and your own keys, with tensors on the CPU.
    """
    if is_lightnings(path):
        return _read_file(path)
    checkpoint = open_meant(followed(path), Folder.at("."), None, LocalCommunicator(CPU), lambda _: True)
    parts = {name: checkpoint.decode(checkpoint.manifest.get(name, {})) for name in ("user", "arguments")}
    data = {"datamodule": checkpoint.decode(state)} if (state := checkpoint.manifest.get("datamodule")) else {}
    return {
        **parts["user"],
        **parts["arguments"],
        **data,
        "state_dict": checkpoint.decode(weights_for_use(checkpoint.manifest)),
    }


def _read_file(path: Location) -> dict[str, Any]:
    try:
        with (
            fsspec.open(str(path)) if "://" in str(path) else open(path, "rb") as file,
            _with_placeholder_classes(file),
        ):
            content = torch.load(file, CPU, weights_only=True)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {reason(error)}.") from None
    except (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, EOFError) as error:
        raise CheckpointError(
            f"{path} is damaged, or cannot be read without running code that it names. If you trust it, "
            "torch.load it, and torch.save it again with plain values in place of its objects."
        ) from error
    if not isinstance(content, dict) or "state_dict" not in content:
        raise CheckpointError(f"{path} is not a Lightning checkpoint, since it has no 'state_dict'. Use torch.load.")
    for key in "hyper_parameters", "datamodule_hyper_parameters":
        saved = content.get(key, {})
        values = vars(saved) if isinstance(saved, argparse.Namespace) else saved
        content[key] = (
            {n: v for n, v in values.items() if not any(map(_is_unread, leaves(v)))} if not _is_unread(saved) else {}
        )
        if lost := ["all of them"] if _is_unread(saved) else sorted(values.keys() - content[key].keys()):
            warn(f"These hyperparameters in {path} are objects, and are left out: {listed(lost)}. Pass them yourself.")
    return content


def _is_unread(value: Any) -> bool:
    return isinstance(value, _Unread) or (isinstance(value, type) and issubclass(value, _Unread))


@contextlib.contextmanager
def _with_placeholder_classes(file: IO[bytes]) -> Iterator[None]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    # A class for each name, since torch keeps them in a set.
    kinds = [_HARMLESS.get(name.rpartition(".")[2]) or type("Unread", (_Unread,), {}) for name in names]
    with torch.serialization.safe_globals(list(zip(kinds, names, strict=True))):
        yield
