"""A checkpoint whose manifest and tensors came out of another library's file."""

from collections.abc import Mapping
from typing import Any

import torch

from abreast.checkpoint.folder import Folder, Location
from abreast.checkpoint.format import tree
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards


class InMemoryCheckpoint(Checkpoint):
    """`path` is for messages. `encode` adds a value, and gives the node that stands for it in a manifest."""

    def __init__(self, path: Location, manifest: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(Folder.at(path), dict(manifest))
        self._encoder = tree.Encoder()
        self._encoder.tensors |= {key: LocalShards.full(tensor) for key, tensor in tensors.items()}
        self.encode = self._encoder.encode

    @staticmethod
    def of_weights(path: Location, weights: Mapping[str, Any]) -> "InMemoryCheckpoint":
        checkpoint = InMemoryCheckpoint(path, {}, {})
        checkpoint.manifest["model"] = checkpoint.encode(dict(weights), "model")
        return checkpoint

    def kind_of(self, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return self._encoder.tensors[key].dtype, self._encoder.tensors[key].shape

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, LocalShards]) -> None:
        for key, target in targets.items():
            full = self._encoder.tensors[key].shards[0].values
            for shard in target.shards:
                shard.values.copy_(full[shard.region])
