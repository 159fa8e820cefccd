"""A checkpoint's folder: its manifest, and the mark of one that is unfinished."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.tensor_file import SLAB_BYTES
from abreast.checkpoint.tree import key_of
from abreast.core.errors import CheckpointError

FORMAT = "abreast-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
# In the folder from before its first file until its last is durable, and again while it is being removed.
UNFINISHED = "UNFINISHED"
TENSOR_FILE = re.compile(r"shard-\d+-\d+(-v\d+)?\.safetensors")

AVERAGES = "averaged_weights"
Manifest = dict[str, Any]


class DamagedError(CheckpointError):
    """A file is missing, cut short or altered."""


def is_ours(name: str) -> bool:
    return name in (MANIFEST, UNFINISHED, f".{MANIFEST}.partial") or TENSOR_FILE.fullmatch(name) is not None


def counts(names: Iterable[str]) -> bool:
    """Whether a folder with these entries was once a whole checkpoint."""
    present = list(names)
    return UNFINISHED not in present and any(map(is_ours, present))


def encode_manifest(content: Mapping[str, Any]) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    return json.dumps(manifest | {"sha256": _checksum(manifest)}, allow_nan=False).encode() + b"\n"


def read_manifest(folder: Folder) -> Manifest:
    try:
        names = folder.sizes()
        if not counts(names):
            state = (
                "was never finished" if UNFINISHED in names else "is not a checkpoint" if names else "does not exist"
            )
            raise CheckpointError(f"{folder} {state}. A checkpoint is a folder with a {MANIFEST} in it.")
        if MANIFEST not in names:
            raise DamagedError(f"{folder}/{MANIFEST} is missing.")
        manifest = json.loads(folder.read(MANIFEST))
    except NotADirectoryError:
        raise CheckpointError(f"{folder} is a file. A checkpoint is a folder with a {MANIFEST} in it.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {reason(error)}.") from None
    except ValueError:
        raise DamagedError(f"{folder}/{MANIFEST} is cut short or altered: it is not valid JSON.") from None
    if not isinstance(manifest, dict):
        raise DamagedError(f"{folder}/{MANIFEST} is altered: it is not a JSON object.")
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
    read_from = {chunk["file"] for entry in manifest["tensors"].values() for chunk in entry["chunks"]}
    if not read_from <= set(manifest["files"]) or not all(map(TENSOR_FILE.fullmatch, manifest["files"])):
        raise DamagedError(f"{folder}/{MANIFEST} names files that are not a checkpoint's.")
    return manifest


def damage_in(folder: Folder, manifest: Manifest, share: slice = slice(None)) -> list[str]:
    """What is wrong with each of a share of the tensor files."""
    sizes, problems = folder.sizes(), []
    for name, expected in list(manifest["files"].items())[share]:
        if name not in sizes:
            problems.append(f"{folder}/{name} is missing.")
        elif sizes[name] != expected["bytes"]:
            state = "truncated" if sizes[name] < expected["bytes"] else "altered"
            problems.append(f"{folder}/{name} is {state}: it has {sizes[name]} bytes of {expected['bytes']}.")
        elif _file_checksum(folder, name) != expected["sha256"]:
            problems.append(f"{folder}/{name} is altered: its checksum does not match.")
    return problems


def remove_checkpoint(folder: Folder) -> None:
    """A crash on the way leaves one that is unfinished, not one that is damaged. Other people's files stay."""
    names = [name for name in folder.sizes() if is_ours(name)]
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
    averages: dict[str, Any] = next((state[AVERAGES] for state in states if AVERAGES in state and state["count"]), {})
    # By key, since a tied weight's average has only one of its names.
    by_key = {key_of(model[name]): node for name, node in averages.items()}
    return {name: by_key.get(key_of(node), node) for name, node in model.items()}
