"""A transformers model's own loss, from each rank's part of the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from abreast._compat.huggingface import replace_loss_function
from abreast.distributed.communicator import Communicator
from abreast.parallel.context.split import Split, SplitTensor, part_of
from abreast.utils.patching import Patches


def split_causal_loss(module: nn.Module, comm: Communicator, patches: Patches) -> None:
    """Where a call has `labels`, the head runs on this rank's tokens. Its logits are gathered only if they are used."""
    models: list[Any] = [layer for layer in module.modules() if hasattr(type(layer), "get_output_embeddings")]
    for model in models:
        head = model.get_output_embeddings()
        if head is not None and getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss":
            patches.wrap(model, "forward", partial(_forward, head, comm))
            replace_loss_function(patches.set, model, partial(_loss, model.loss_function))


def _forward(head: nn.Module, comm: Communicator, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    labels = kwargs.get("labels")
    if labels is None or labels.shape[-1] < comm.topology.world_size:
        return forward(*args, **kwargs)
    split, is_cut = Split(comm, labels.shape[-1]), False

    def cut(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_cut
        is_cut = inputs[0].shape[:-1] == labels.shape
        return (part_of(inputs[0], split, -2), *inputs[1:]) if is_cut else inputs

    def join(_: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        return SplitTensor.of(logits, split, -2) if is_cut else logits

    with head.register_forward_pre_hook(cut, prepend=True), head.register_forward_hook(join):
        return forward(*args, **kwargs)


def _loss(original: Callable[..., Tensor], logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(logits, SplitTensor) or logits.gathered is not None or len(args) > 1:
        return original(logits, labels, *args, **kwargs)
    (split, _), ignored = logits.split_as, kwargs.get("ignore_index", -100)
    if (targets := kwargs.get("shift_labels")) is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    if kwargs.get("num_items_in_batch") is None:
        kwargs["num_items_in_batch"] = (targets != ignored).sum()
    own = original(logits.part, None, *args, **kwargs | {"shift_labels": split.own_part(targets, -1).contiguous()})
    return Split(split.comm, len(split.sizes)).gather(own.reshape(1), 0).sum()
