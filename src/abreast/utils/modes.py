"""Train and eval modes: set where a run needs them, and otherwise left as the user chose."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from abreast._compat.modules import Dropout, Loss
from abreast.errors import inform, listed


def enter_training(module: nn.Module) -> None:
    """Put a model that is entirely in eval mode, as `from_pretrained` leaves it, in train mode."""
    layers = {name: layer for name, layer in module.named_modules() if _shows_intent(layer, module)}
    if not any(layer.training for layer in layers.values()):
        # A part that is entirely frozen, such as a teacher, is there to be evaluated.
        frozen = [name for name, part in module.named_children() if module.training and _is_frozen(part)]
        module.train()
        for name in frozen:
            module.get_submodule(name).eval()
        if frozen:
            inform(f"Kept in eval mode, because they are frozen: {listed(frozen, 3)}.")
        return
    asleep = [name for name, layer in layers.items() if not layer.training and _is_trainable(layer)]
    if asleep:
        inform(f"Kept in eval mode, as they arrived: {listed((name or 'the Module' for name in asleep), 3)}.")


def _shows_intent(layer: nn.Module, root: nn.Module) -> bool:
    # The Module that holds a pretrained model is in train mode only because it is new. So are its losses.
    if isinstance(layer, Loss):
        return False
    has_buffers = layer is not root and any(True for _ in layer.buffers(recurse=False))
    return has_buffers or isinstance(layer, Dropout) or any(True for _ in layer.parameters(recurse=False))


def _is_frozen(part: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in part.parameters()} == {False}


def _is_trainable(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        # Through `train`, which a layer may override. Parents come first, so their children end up right.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)
