"""Writing a tuned model in transformers' own layout."""

import copy
import shutil
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from abreast.errors import CheckpointError
from abreast.recipes import lora
from abreast.recipes.pretrained import quietly
from abreast.recipes.quantised import PackedWeights
from abreast.utils.heartbeat import heartbeat


class TunedModel(Protocol):
    """What an export reads of a task."""

    net: Any
    auto_class: ClassVar[str]
    lora_rank: int | None

    @property
    def tokenizer(self) -> Any: ...


def export_model(
    task: TunedModel, weights: dict[str, Tensor], folder: Path, *, adapter: bool, dtype: torch.dtype | None
) -> None:
    if folder.exists() and any(folder.iterdir()) and not any(folder.glob("*config.json")):
        raise CheckpointError(f"{folder} holds other files than a model's, and would be replaced. Choose another.")
    unfinished, old = (folder.with_name(f".{folder.name}.{word}") for word in ("unfinished", "old"))
    with heartbeat.busy("saving"), quietly():
        packed = PackedWeights(weights)
        net = _plain_copy(task)
        net.load_state_dict(weights, assign=True, strict=not packed)
        weights.clear()
        net = lora.merged(net, packed.pop, dtype) if task.lora_rank and not adapter else net
        net = net if dtype is None else net.to(dtype)
        try:
            for leftover in unfinished, old:
                shutil.rmtree(leftover, ignore_errors=True)
            net.save_pretrained(unfinished, **({"save_embedding_layers": False} if adapter else {}))
            task.tokenizer.save_pretrained(unfinished)
            if folder.exists():
                folder.rename(old)
            unfinished.rename(folder)
        except Exception as error:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise CheckpointError(
                f"Cannot write the model to {folder}: {error}. The checkpoints are unharmed."
            ) from error
        shutil.rmtree(old, ignore_errors=True)


def _plain_copy(task: TunedModel) -> Any:
    """The task's own model may be sharded or placed. This one is on the meta device, to take its weights."""
    import transformers

    trained = task.net.get_base_model() if task.lora_rank else task.net
    config = copy.deepcopy(trained.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        net = getattr(transformers, task.auto_class).from_config(config)
        if net.can_generate():
            net.generation_config = trained.generation_config
        if task.lora_rank:
            import peft

            settings = copy.deepcopy(task.net.peft_config["default"])
            settings.fan_in_fan_out = lora.has_transposed_weights(net)
            net = peft.get_peft_model(net, settings)
    return net
