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
from abreast.checkpoint.format.manifest import LIGHTNING_COPY, MANIFEST
from abreast.checkpoint.reader import Checkpoint
from abreast.distributed.local import LocalCommunicator
from abreast.errors import CheckpointError
from abreast.lightning.ckpt_export import HYPERPARAMETERS, model_part, training_part, weights_of
from abreast.lightning.hyperparameters import LEFT_OUT
from abreast.lightning.references import reference_to, resolved
from abreast.utils.nested import leaves, map_leaves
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

    # The class or function that it stands for.
    name = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def followed(path: Location) -> Location:
    """The checkpoint's folder, given one of ModelCheckpoint's links or the copy that is in it for Lightning."""
    real = os.path.realpath(path) if os.path.islink(path) else path
    folder, name = os.path.split(real)
    return folder if name == LIGHTNING_COPY and os.path.isfile(os.path.join(folder, MANIFEST)) else real


def is_lightnings(path: Location) -> bool:
    if "://" not in str(path):
        return os.path.isfile(followed(path)) and not str(path).endswith((".json", ".safetensors"))
    system, inner = fsspec.core.url_to_fs(str(path))
    return bool(inner.endswith(".ckpt") and system.isfile(inner))


def read_checkpoint(path: Location, weights_only: bool | None = None) -> dict[str, Any]:
    """Read a checkpoint as the dict that `torch.load` gives for Lightning's, without running any code from it.

    Args:
        path: One of Abreast's checkpoint folders, or one of Lightning's files.
        weights_only: False trusts the checkpoint, which may then name any code to run.

    Returns:
        Lightning's keys, such as "state_dict" and "optimizer_states", and your own, with tensors on the CPU.
    """
    if is_lightnings(path):
        return _read_file(path, trusted=weights_only is False)
    checkpoint = _open(path)
    return model_part(checkpoint, weights_of(checkpoint), trusted=weights_only is False) | training_part(checkpoint)


def read_model(path: Location, weights_only: bool | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same without a folder's optimizers, and a folder's weights as they were before any hook."""
    if is_lightnings(path):
        return read_checkpoint(path, weights_only), {}
    weights = weights_of(checkpoint := _open(path))
    return model_part(checkpoint, weights, trusted=weights_only is False), weights


def _open(path: Location) -> Checkpoint:
    return open_meant(followed(path), Folder.at("."), None, LocalCommunicator(CPU), lambda _: True)


def _read_file(path: Location, *, trusted: bool) -> dict[str, Any]:
    try:
        with (
            fsspec.open(str(path)) if "://" in str(path) else open(path, "rb") as file,
            contextlib.nullcontext() if trusted else _with_placeholder_classes(file),
        ):
            content = torch.load(file, CPU, weights_only=not trusted)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {reason(error)}.") from None
    except (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, EOFError) as error:
        raise CheckpointError(
            f"{path} is damaged, or cannot be read without running code that it names. If you trust it, pass "
            "weights_only=False."
        ) from error
    if not isinstance(content, dict) or "state_dict" not in content:
        raise CheckpointError(f"{path} is not a Lightning checkpoint, since it has no 'state_dict'. Use torch.load.")
    for key in HYPERPARAMETERS:
        saved = content.get(key, {})
        values = (
            {"all of them": saved}
            if _is_object(saved)
            else vars(saved)
            if isinstance(saved, argparse.Namespace)
            else saved
        )
        objects = [name for name, value in values.items() if any(map(_is_object, leaves(value)))]
        content[key] = {name: map_leaves(_looked_up, value) for name, value in values.items() if name not in objects}
        if objects:
            content[key.replace("hyper_parameters", LEFT_OUT)] = objects
    return content


def _is_object(value: Any) -> bool:
    return isinstance(value, _Unread)


def _looked_up(value: Any) -> Any:
    is_name = isinstance(value, type) and issubclass(value, _Unread)
    return resolved(reference_to(value.name), trusted=False) if is_name else value


def _placeholder(name: str) -> type:
    return type("Unread", (_Unread,), {"name": ":".join(name.rsplit(".", 1))})


@contextlib.contextmanager
def _with_placeholder_classes(file: IO[bytes]) -> Iterator[None]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    # A class for each name, since torch keeps them in a set.
    kinds = [_HARMLESS.get(name.rpartition(".")[2]) or _placeholder(name) for name in names]
    with torch.serialization.safe_globals(list(zip(kinds, names, strict=True))):
        yield
