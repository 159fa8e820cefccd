"""A LoRA checkpoint together with the base model's weights that it refers to."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.format import tree
from abreast.checkpoint.format.checksum import checksum_of
from abreast.checkpoint.reader import Checkpoint
from abreast.checkpoint.shards import LocalShards
from abreast.errors import ConfigurationError, listed
from abreast.recipes import pretrained, quantised
from abreast.session.checkpointing.base_weights import other_base
from abreast.utils.randomness import CPU


class WithBase(Checkpoint):
    """Reads as a checkpoint that holds all its weights. The base's are found by checksum, whatever peft named them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        entries, manifest = checkpoint.base_weights, dict(checkpoint.manifest)
        found = {(checksum_of(value), tuple(value.shape)): value for value in _base_tensors(checkpoint)}
        wanted = {name: (entry["checksum"], tuple(entry["shape"])) for name, entry in entries.items()}
        if lacking := [name for name, identity in wanted.items() if identity not in found]:
            raise other_base(checkpoint, f"that model no longer has the values of {listed(lacking, 2)}")
        self._values = {f"base/{name}": found[identity] for name, identity in wanted.items()}
        del manifest["base"]
        manifest["tensors"] = manifest["tensors"] | {f"base/{name}": entry for name, entry in entries.items()}
        manifest["model"] = manifest["model"] | {name: {tree.TAG: "tensor", "key": f"base/{name}"} for name in entries}
        super().__init__(checkpoint.folder, manifest)

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, LocalShards]) -> None:
        super().read_into({key: target for key, target in targets.items() if key not in self._values})
        for key in targets.keys() & self._values.keys():
            for shard in targets[key].shards:
                shard.values.copy_(self._values[key][shard.region])


def _base_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    pretrained.require_libraries()
    import transformers

    source = checkpoint.manifest["base"]["source"]
    if not source["class"].startswith("AutoModel") or not hasattr(transformers, source["class"]):
        raise other_base(checkpoint, f"transformers has no {source['class']} to load it with")
    options: dict[str, Any] = {"revision": source["revision"] or "main"}
    try:
        config = pretrained.load("configuration", transformers.AutoConfig.from_pretrained, source["name"], **options)
        if source["quantise"] or quantised.is_saved_in_4_bits(config):
            options |= quantised.loading_options(source["class"], config, source["quantise"], CPU)
        net, _ = pretrained.load_model(source["class"], source["name"], **options)
    except ConfigurationError as error:
        raise other_base(checkpoint, f"it cannot be loaded ({error})") from error
    return [value.as_subclass(Tensor) for value in net.state_dict().values()]
