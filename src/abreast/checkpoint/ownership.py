"""Telling a checkpoint's files from a user's files of the same names, before a folder is saved over."""

import contextlib
import itertools
import json
import re
from collections.abc import Mapping

from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format.manifest import MANIFEST, PARTIAL_MANIFEST, UNFINISHED, is_ours, read_manifest
from abreast.checkpoint.format.schema import FORMAT, TENSOR_FILE
from abreast.errors import CheckpointError, listed
from abreast.utils.bounded_json import check_depth

_HEAD_BYTES = 1 << 16
# How the files begin: the manifest without its white space, and a tensor file after its header's length.
_MANIFEST_START = f'{{"format":"{FORMAT}"'.encode()
_HEADER_START = b'{"__metadata__":{"format":"pt","DCP_SHARDING_INFO"'


def replaceable_files(folder: Folder, sizes: Mapping[str, int]) -> set[str]:
    """The files that an earlier save wrote, judged by their content. Raises if the folder is not a checkpoint's.

    Other files may lie beside a checkpoint, and stay. A manifest that is damaged beyond recognition is not returned,
    and needs `keep_copy_of_manifest`.
    """
    heads = {name: _head(folder, name) for name in sizes if is_ours(name)}
    own = {name for name, head in heads.items() if head is not None and _is_recognised(name, head)}
    if any(TENSOR_FILE.fullmatch(name) for name in heads.keys() - own) and MANIFEST in own:
        with contextlib.suppress(CheckpointError):
            own |= heads.keys() & read_manifest(folder)["files"].keys()
    # A crash leaves an empty marker file and files that are truncated, perhaps too short to recognise.
    if heads.get(UNFINISHED) == b"" and (own or heads.keys() == sizes.keys()):
        own.add(UNFINISHED)
    if own:
        own |= {name for name, head in heads.items() if head is not None and _is_cut_short(name, head)}
    taken = [name for name in (UNFINISHED, PARTIAL_MANIFEST, MANIFEST) if name in sizes and name not in own]
    if taken == [MANIFEST] and any(map(TENSOR_FILE.fullmatch, own)) and _may_be_damaged(heads[MANIFEST]):
        return own
    if taken or (sizes and not own):
        others = listed(taken or sizes, 3)
        raise CheckpointError(f"{folder} holds other files ({others}), and a checkpoint needs a folder of its own.")
    return own


def keep_copy_of_manifest(folder: Folder) -> None:
    """Back up a file that is probably a damaged manifest, but could be the user's own."""
    names = folder.sizes()
    copies = (f"{MANIFEST}.damaged-{number}" for number in itertools.count(1))
    folder.write(next(name for name in copies if name not in names), [folder.read(MANIFEST)], exclusive=True)


def _head(folder: Folder, name: str) -> bytes | None:
    try:
        with folder.open(name) as file:
            return file.read(_HEAD_BYTES)
    except IsADirectoryError:
        return None


def _is_recognised(name: str, head: bytes) -> bool:
    if TENSOR_FILE.fullmatch(name):
        return head[8:].startswith(_HEADER_START)
    return name != UNFINISHED and _compact(head).startswith(_MANIFEST_START)


def _is_cut_short(name: str, head: bytes) -> bool:
    if TENSOR_FILE.fullmatch(name):
        return not head or (len(head) > 8 and _HEADER_START.startswith(head[8:]))
    return name != UNFINISHED and _MANIFEST_START.startswith(_compact(head))


def _may_be_damaged(head: bytes | None) -> bool:
    """False for a folder, and for a file that starts with a JSON record which is plainly not a manifest."""
    if head is None:
        return False
    with contextlib.suppress(ValueError):
        check_depth(text := head.decode("utf-8-sig").lstrip())
        record, _ = json.JSONDecoder().raw_decode(text)
        return not (isinstance(record, dict | list) and record) or "kept_for" in record
    return True


def _compact(head: bytes) -> bytes:
    """An editor may have indented the manifest, and added a byte order mark."""
    return re.sub(rb"^\xef\xbb\xbf|\s", b"", head)
