"""Writing and reading tensors through torch's Distributed Checkpoint.

Each rank makes its own call, with no collective in it: ranks agree through the run's communicator, which need not
be torch's. The files have the layout of torch's `HuggingFaceStorageWriter`, so its reader opens them too.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from abreast.checkpoint.folder import Folder
from abreast.checkpoint.format import tensor_file
from abreast.checkpoint.format.manifest import Manifest
from abreast.checkpoint.shards import LocalShards, Shard


def write_file(folder: Folder, name: str, tensors: Mapping[str, LocalShards]) -> dict[str, Any]:
    """Each tensor has one box, contiguous and on the CPU. Returns the file's size and checksum."""
    writer = _Writer(folder, name)
    with _own_errors():
        dcp.save(dict(tensors), storage_writer=writer, planner=_SavePlanner(), no_dist=True)
    return {"bytes": writer.size, "sha256": writer.checksum.hexdigest()}


def read_into(folder: Folder, manifest: Manifest, targets: Mapping[str, LocalShards]) -> None:
    """Fill the targets' boxes, however the stored tensors were divided."""
    if targets:
        with _own_errors(), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            reader = _Reader(folder, {key: manifest["tensors"][key] for key in targets})
            dcp.load(dict(targets), storage_reader=reader, planner=_LoadPlanner(), no_dist=True)


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


def _chunk(shard: Shard) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(shard.offsets), shard.values.shape)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _unchanged(self: object, plan: Any) -> Any:
    return plan


def _nothing(self: object, *args: Any, **kwargs: Any) -> Any:
    pass


class _SavePlanner(dcp.SavePlanner):
    finish_plan = _unchanged  # type: ignore[assignment]

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self._tensors: Mapping[str, LocalShards] = state_dict

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, held in self._tensors.items():
            data = TensorWriteData(_chunk(held.shards[0]), TensorProperties(dtype=held.dtype), torch.Size(held.shape))
            items.append(dcp.WriteItem(MetadataIndex(key, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        # The manifest takes the place of torch's pickled metadata.
        return all_plans, dcp.Metadata({})

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._tensors[write_item.index.fqn].shards[0].values


class _Writer(dcp.StorageWriter):
    reset = set_up_storage_writer = finish = validate_checkpoint_id = _nothing
    prepare_local_plan = prepare_global_plan = _unchanged  # type: ignore[assignment]

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self.size, self.checksum = 0, hashlib.sha256()

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[Any]:
        tensors = {item.index.fqn: planner.resolve_data(item) for item in plan.items}
        kinds = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
        places = {item.index.fqn: {"saved_offsets": list(item.index.offset or ())} for item in plan.items}

        def parts() -> Iterator[bytes | memoryview]:
            yield tensor_file.header(kinds, {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0"})
            for key in tensor_file.in_file_order(kinds):
                yield from tensor_file.slabs_of(tensors[key])

        self._folder.write(self._name, map(self._counted, parts()))
        return _done([])

    def _counted(self, part: bytes | memoryview) -> bytes | memoryview:
        self.size += len(part)
        self.checksum.update(part)
        return part


class _LoadPlanner(dcp.LoadPlanner):
    create_global_plan = finish_plan = _unchanged  # type: ignore[assignment]
    load_bytes = commit_tensor = _nothing

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self._targets: Mapping[str, LocalShards] = state_dict
        self._stored = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        plans = (
            create_read_items_for_chunk_list(key, self._stored[key], [*map(_chunk, held.shards)])
            for key, held in self._targets.items()
        )
        return dcp.LoadPlan([item for plan in plans for item in plan if all(item.lengths)])

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        values = self._targets[read_item.dest_index.fqn].shards[read_item.dest_index.index or 0].values
        for dim, (offset, length) in enumerate(zip(read_item.dest_offsets, read_item.lengths, strict=True)):
            values = values.narrow(dim, offset, length)
        return values


class _Reader(dcp.StorageReader):
    reset = set_up_storage_reader = validate_checkpoint_id = _nothing
    prepare_local_plan = prepare_global_plan = _unchanged  # type: ignore[assignment]

    def __init__(self, folder: Folder, entries: Mapping[str, Any]) -> None:
        self._folder, self._entries = folder, entries

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        stored: dict[str, Any] = {}
        for key, entry in self._entries.items():
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(c["offsets"]), torch.Size(c["sizes"])) for c in entry["chunks"]
            ]
            properties = TensorProperties(dtype=tensor_file.dtype_named(entry["dtype"]))
            stored[key] = dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
        return dcp.Metadata(stored)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            chunks = self._entries[item.storage_index.fqn]["chunks"]
            by_file.setdefault(chunks[item.storage_index.index or 0]["file"], []).append(item)
        for name, items in by_file.items():
            with self._folder.open(name) as handle:
                file = tensor_file.TensorFile(handle)
                for item in items:
                    key = item.storage_index.fqn
                    dtype = tensor_file.dtype_named(self._entries[key]["dtype"])
                    file.copy_shard(key, dtype, item.storage_offsets, planner.resolve_tensor(item))
        return _done(None)
