"""The safetensors layout, as a stream.

The library's own writer builds the entire file in memory, and its reader needs a local file.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from abreast.errors import CheckpointError
from abreast.utils.bounded_json import parse_json

DTYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
SLAB_BYTES = 32 << 20
# The library's own limit.
_MAX_HEADER_BYTES = 100_000_000


def dtype_name(dtype: torch.dtype, key: str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_CODES:
        raise CheckpointError(f"A checkpoint cannot hold {key}: the safetensors format has no {name}.")
    return name


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def in_file_order(kinds: Mapping[str, tuple[torch.dtype, Sequence[int]]]) -> list[str]:
    """Wider types first, so that every tensor is aligned."""
    return sorted(kinds, key=lambda key: -kinds[key][0].itemsize)


def header(kinds: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for key in in_file_order(kinds):
        dtype, shape = kinds[key]
        stop = start + math.prod(shape) * dtype.itemsize
        entries[key] = {
            "dtype": DTYPE_CODES[dtype_name(dtype, key)],
            "shape": list(shape),
            "data_offsets": [start, stop],
        }
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def slabs_of(tensor: Tensor) -> Iterator[memoryview]:
    """The bytes of a contiguous CPU tensor, with no copy."""
    content = tensor.reshape(-1).view(torch.uint8).numpy().data
    for start in range(0, len(content), SLAB_BYTES):
        yield content[start : start + SLAB_BYTES]


def row_ranges(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The first row and the number of rows of each slab."""
    step = max(1, SLAB_BYTES // max(1, row_bytes))
    return ((start, min(step, rows - start)) for start in range(0, rows, step))


def header_problem(file: IO[bytes], size: int, chunks: Mapping[str, tuple[str, list[int], list[int]]]) -> str | None:
    """How the header differs from that of a file of `size` bytes with these tensors' dtypes, offsets and sizes."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        return "its header is longer than the file"
    try:
        entries = parse_json(file.read(length))
        places = parse_json(entries.pop("__metadata__")["DCP_SHARDING_INFO"])
        if entries.keys() != chunks.keys():
            return "it holds other tensors than the manifest says"
        end = 0
        for key in sorted(chunks, key=lambda key: entries[key]["data_offsets"]):
            (dtype, offsets, sizes), entry = chunks[key], entries[key]
            start, end = end, end + math.prod(sizes) * dtype_named(dtype).itemsize
            found = [entry["dtype"], entry["shape"], entry["data_offsets"], places[key]["saved_offsets"]]
            # As text, since 1.0 and True are equal to 1 but are no sizes.
            if str(found) != str([DTYPE_CODES[dtype], sizes, [start, end], offsets]):
                return f"its entry for {key!r} does not match the manifest's"
    except (ValueError, TypeError, LookupError, AttributeError):
        return "its header is malformed"
    return None if 8 + length + end == size else "its tensors do not fill it"


class TensorFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        length = int.from_bytes(file.read(8), "little")
        self._entries = json.loads(file.read(length))
        self._start = 8 + length

    def copy_shard(self, key: str, dtype: torch.dtype, offsets: Sequence[int], target: Tensor) -> None:
        """Fill `target` with the part of a stored tensor that starts at `offsets`, a slab at a time."""
        shape = self._entries[key]["shape"]
        if not shape:
            shape, offsets, target = [1], [0], target.unsqueeze(0)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        for first, count in row_ranges(len(target), row_bytes):
            self._file.seek(self._start + self._entries[key]["data_offsets"][0] + (offsets[0] + first) * row_bytes)
            rows = torch.frombuffer(bytearray(self._file.read(count * row_bytes)), dtype=dtype).view(count, *shape[1:])
            for dim in range(1, len(shape)):
                rows = rows.narrow(dim, offsets[dim], target.shape[dim])
            target.narrow(0, first, count).copy_(rows)
