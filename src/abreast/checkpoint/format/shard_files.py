"""Writing a rank's shards to a file, and reading any shards back from the files of all ranks.

The files have the layout of torch's `HuggingFaceStorageWriter`, so torch's Distributed Checkpoint opens them too.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tensor_file
from abreast.checkpoint.format.manifest import Manifest
from abreast.checkpoint.shards import LocalShards, Shard


class Overlap(NamedTuple):
    """The elements that a stored chunk and a shard have in common."""

    # The chunk's index in the manifest's list.
    chunk: int
    # Where those elements start in the chunk.
    offsets: list[int]
    # The view of the shard that they go to.
    target: Tensor


def write_file(folder: Folder, name: str, tensors: Mapping[str, LocalShards]) -> dict[str, Any]:
    """Each tensor has one shard, contiguous and on the CPU. Returns the file's size and checksum."""
    shards = {key: tensor.shards[0] for key, tensor in tensors.items()}
    kinds = {key: (shard.values.dtype, shard.values.shape) for key, shard in shards.items()}
    places = {key: {"saved_offsets": list(shard.offsets)} for key, shard in shards.items()}
    header = tensor_file.header(kinds, {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0"})
    checksum = hashlib.sha256(header)

    def parts() -> Iterator[bytes | memoryview]:
        yield header
        for key in tensor_file.in_file_order(kinds):
            for slab in tensor_file.slabs_of(shards[key].values):
                checksum.update(slab)
                yield slab

    folder.write(name, parts())
    size = len(header) + sum(shard.values.nbytes for shard in shards.values())
    return {"bytes": size, "sha256": checksum.hexdigest()}


@torch.no_grad()
def read_into(folder: Folder, manifest: Manifest, targets: Mapping[str, LocalShards]) -> None:
    """Fill the targets' shards, however the stored tensors were sharded. Each file is opened once."""
    by_file: dict[str, list[tuple[str, Overlap]]] = {}
    for key, target in targets.items():
        chunks = manifest["tensors"][key]["chunks"]
        for overlap in find_overlaps(chunks, target.shards):
            by_file.setdefault(chunks[overlap.chunk]["file"], []).append((key, overlap))
    for name, reads in by_file.items():
        with folder.open(name) as handle:
            file = tensor_file.TensorFile(handle)
            for key, overlap in reads:
                dtype = tensor_file.dtype_named(manifest["tensors"][key]["dtype"])
                file.copy_shard(key, dtype, overlap.offsets, overlap.target)


def find_overlaps(chunks: Sequence[Mapping[str, Any]], shards: Sequence[Shard]) -> Iterator[Overlap]:
    """Intersect each shard with each chunk. A rank has few shards of a tensor, but there may be thousands of chunks."""
    if not chunks:
        return
    starts = np.array([chunk["offsets"] for chunk in chunks], dtype=np.int64)
    stops = starts + np.array([chunk["sizes"] for chunk in chunks], dtype=np.int64)
    for shard in shards:
        origin = np.array(shard.offsets, dtype=np.int64)
        lows = np.maximum(starts, origin)
        sizes = np.minimum(stops, origin + np.array(shard.values.shape, dtype=np.int64)) - lows
        for index in np.flatnonzero((sizes > 0).all(axis=1)).tolist():
            target = shard.values
            for dim, (start, size) in enumerate(zip(lows[index] - origin, sizes[index], strict=True)):
                target = target.narrow(dim, int(start), int(size))
            yield Overlap(index, (lows[index] - starts[index]).tolist(), target)
