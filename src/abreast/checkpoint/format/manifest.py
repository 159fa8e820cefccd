"""A checkpoint's manifest, and the marker file of an unfinished checkpoint."""

import hashlib
import json
from collections.abc import Container, Iterable, Mapping
from typing import Any

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format.schema import AVERAGES as AVERAGES
from abreast.checkpoint.format.schema import FORMAT, TENSOR_FILE, SchemaError, check_manifest
from abreast.checkpoint.format.tensor_file import SLAB_BYTES, header_problem
from abreast.checkpoint.format.tree import key_of
from abreast.errors import CheckpointError
from abreast.utils.bounded_json import TooDeepError, check_depth, parse_json

VERSION = 2
MANIFEST = "manifest.json"
PARTIAL_MANIFEST = f".{MANIFEST}.partial"
# In the folder from before its first file until its last is durable, and again while it is being removed.
UNFINISHED = "UNFINISHED"
# A copy for Lightning to open, which `abreast.lightning` may add to a finished checkpoint. Abreast never reads it.
LIGHTNING_COPY = "lightning.ckpt"
# A longer one is not read into memory.
_MAX_BYTES = 1 << 30

Manifest = dict[str, Any]


class DamagedError(CheckpointError):
    """A file is missing, truncated or altered."""


def is_ours(name: str) -> bool:
    """Whether a checkpoint's file may have this name."""
    return name in (MANIFEST, UNFINISHED, PARTIAL_MANIFEST, LIGHTNING_COPY) or TENSOR_FILE.fullmatch(name) is not None


def counts(names: Iterable[str]) -> bool:
    """Whether a folder with these entries was once a complete checkpoint."""
    present = list(names)
    return UNFINISHED not in present and any(map(is_ours, present))


def encode_manifest(content: Mapping[str, Any]) -> bytes:
    # The lowest version that can hold it, so that older releases open all that they can.
    manifest = {"format": FORMAT, "version": 2 if "base" in content else 1, **content}
    text = json.dumps(manifest | {"sha256": _checksum(manifest)}, allow_nan=False) + "\n"
    # Better an error now than a checkpoint that cannot be opened.
    try:
        check_depth(text)
    except TooDeepError as error:
        raise CheckpointError(f"its state cannot be stored, since {error}") from None
    if len(text) > _MAX_BYTES:
        raise CheckpointError("its state has more than 1 GiB outside tensors and arrays")
    return text.encode()


def read_manifest(folder: Folder) -> Manifest:
    try:
        manifest = _read_json(folder)
        _check_checksum(folder, manifest)
        check_manifest(manifest)
    except SchemaError as error:
        raise DamagedError(f"{folder}/{MANIFEST} is altered: {error}.") from None
    return manifest


def _read_json(folder: Folder) -> Manifest:
    try:
        names = folder.sizes()
        if not counts(names):
            state = (
                "was never finished" if UNFINISHED in names else "is not a checkpoint" if names else "does not exist"
            )
            raise CheckpointError(f"{folder} {state}. A checkpoint is a folder with a {MANIFEST} in it.")
        if MANIFEST not in names:
            raise DamagedError(f"{folder}/{MANIFEST} is missing.")
        if names[MANIFEST] > _MAX_BYTES:
            raise SchemaError(f"has {names[MANIFEST]} bytes")
        manifest = parse_json(folder.read(MANIFEST))
    except IsADirectoryError:
        raise SchemaError("is a folder") from None
    except TooDeepError as error:
        raise DamagedError(f"{folder}/{MANIFEST} is altered: {error}.") from None
    except NotADirectoryError:
        raise CheckpointError(f"{folder} is a file. A checkpoint is a folder with a {MANIFEST} in it.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {reason(error)}.") from None
    except ValueError:
        raise DamagedError(f"{folder}/{MANIFEST} is cut short or altered: it is not valid JSON.") from None
    if not isinstance(manifest, dict):
        raise SchemaError("is not a JSON object")
    return manifest


def _check_checksum(folder: Folder, manifest: Manifest) -> None:
    stated = manifest.pop("sha256", None)
    version, intact = manifest.get("version"), stated == _checksum(manifest)
    # Before the checksum, which a later format may take in another way.
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this release of Abreast reads up to {VERSION}. "
            "Upgrade Abreast."
        )
    if not intact or manifest.get("format") != FORMAT:
        raise DamagedError(f"{folder}/{MANIFEST} is altered: its checksum does not match.")


def damage_in(folder: Folder, manifest: Manifest, share: slice = slice(None)) -> list[str]:
    """What is wrong with each of a share of the tensor files."""
    sizes, problems = folder.sizes(), []
    chunks: dict[str, dict[str, Any]] = {name: {} for name in list(manifest["files"])[share]}
    for key, entry in manifest["tensors"].items():
        for chunk in entry["chunks"]:
            if chunk["file"] in chunks:
                chunks[chunk["file"]][key] = entry["dtype"], chunk["offsets"], chunk["sizes"]
    for name in chunks:
        expected = manifest["files"][name]
        if name not in sizes:
            problems.append(f"{folder}/{name} is missing.")
        elif sizes[name] != expected["bytes"]:
            state = "truncated" if sizes[name] < expected["bytes"] else "altered"
            problems.append(f"{folder}/{name} is {state}: it has {sizes[name]} bytes of {expected['bytes']}.")
        elif _file_checksum(folder, name) != expected["sha256"]:
            problems.append(f"{folder}/{name} is altered: its checksum does not match.")
        else:
            with folder.open(name) as file:
                if (problem := header_problem(file, sizes[name], chunks[name])) is not None:
                    problems.append(f"{folder}/{name} is altered: {problem}.")
    return problems


def remove_checkpoint(folder: Folder, own: Container[str] | None = None) -> None:
    """Remove a checkpoint so that a crash part-way leaves it marked as unfinished, and not damaged.

    Only the files in `own` are removed. If that is None, all files that are named as a checkpoint's are.
    """
    names = [name for name in folder.sizes() if (is_ours(name) if own is None else name in own)]
    if names and UNFINISHED not in names:
        folder.write(UNFINISHED, [])
    folder.remove(*(name for name in names if name != UNFINISHED))
    folder.remove(UNFINISHED)
    folder.remove_if_empty()


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the content and not of the text, so that a copy with other line ends or indentation is still intact."""
    return hashlib.sha256(json.dumps(manifest, separators=(",", ":")).encode()).hexdigest()


def _file_checksum(folder: Folder, name: str) -> str:
    checksum = hashlib.sha256()
    with folder.open(name) as file:
        while slab := file.read(SLAB_BYTES):
            checksum.update(slab)
    return checksum.hexdigest()


def weights_for_use(manifest: Manifest) -> dict[str, Any]:
    """The model's entries, with the running average in place of the weights where a run has validated that."""
    model = manifest["model"]
    states = (state for state in manifest.get("callbacks", {}).values() if isinstance(state, dict))
    averages: dict[str, Any] = next(
        (state[AVERAGES] for state in states if AVERAGES in state and state.get("count")), {}
    )
    # By key, since a tied weight's average has only one of its names.
    by_key = {key_of(model[name]): node for name, node in averages.items()}
    return {name: by_key.get(key_of(node), node) for name, node in model.items()}
