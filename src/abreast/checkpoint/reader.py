"""A checkpoint that has been checked, and can be read from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.folder import Folder, reason
from abreast.checkpoint.format import shard_files, tree
from abreast.checkpoint.format.manifest import DamagedError, Manifest, damage_in, read_manifest
from abreast.checkpoint.format.tensor_file import dtype_named
from abreast.checkpoint.shards import LocalShards
from abreast.distributed.communicator import Communicator
from abreast.errors import CheckpointError, listed
from abreast.utils.heartbeat import heartbeat
from abreast.utils.spans import span


class Checkpoint:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest

    @property
    def base_weights(self) -> dict[str, Any]:
        """The `dtype`, `shape` and `checksum` of each weight that it refers to and does not hold, by name."""
        return dict(self.manifest.get("base", {}).get("weights", {}))

    def kind_of(self, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        entry = self.manifest["tensors"][key]
        return dtype_named(entry["dtype"]), tuple(entry["shape"])

    def read_into(self, targets: Mapping[str, LocalShards]) -> None:
        try:
            with heartbeat.busy("loading a checkpoint"):
                shard_files.read_into(self.folder, self.manifest, targets)
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.folder}: {reason(error)}.") from None

    def decode(self, node: Any, given: Mapping[str, tuple[Tensor, LocalShards]] | None = None) -> Any:
        """Rebuild a stored tree.

        Its tensors are loaded in full on the CPU, unless `given` has a destination for their keys.
        """
        places = dict(given or {})
        for key in tree.keys_in(node):
            if key not in places:
                dtype, shape = self.kind_of(key)
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                places[key] = tensor, LocalShards.full(tensor)
        self.read_into({key: local_shards for key, (_, local_shards) in places.items()})
        try:
            return tree.decode(node, {key: tensor for key, (tensor, _) in places.items()})
        except CheckpointError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            # What only the values show, such as a sparse tensor's indices that are out of range.
            raise DamagedError(f"{self.folder} holds a value that cannot be rebuilt: {error}") from None


@span("purpose", "a checkpoint")
def open_checkpoint(folder: Folder, comm: Communicator) -> Checkpoint:
    """The ranks share the work of checking every file, and all raise the same error."""
    manifest = comm.on_first_rank(lambda: read_manifest(folder))
    problems: list[str] | str
    try:
        with heartbeat.busy("checking a checkpoint"):
            problems = damage_in(folder, manifest, slice(comm.topology.rank, None, comm.topology.world_size))
    except OSError as error:
        problems = f"Cannot read {folder}: {reason(error)}."
    findings = comm.all_gather_object(problems)
    for finding in findings:
        # A file that cannot be reached now may be sound, so this is no reason to fall back to an older one.
        if isinstance(finding, str):
            raise CheckpointError(finding)
    if damage := [problem.removesuffix(".") for finding in findings for problem in finding]:
        raise DamagedError(f"{listed(damage, 4)}.")
    return Checkpoint(folder, manifest)
