"""A table of the model's layers."""

from __future__ import annotations

from torch import nn
from torch.nn.parameter import is_lazy

from abreast.errors import inform, require_count
from abreast.parallel.blocks import class_of, size_of
from abreast.parallel.zero3 import shape_of
from abreast.trainer.callback import Callback
from abreast.trainer.module import Module
from abreast.trainer.trainer import Trainer


class ModelSummary(Callback):
    """Shows a table of the layers and their parameter counts when a fit starts.

    The counts are those of the full model, even if it is sharded.

    Args:
        max_depth: How many levels of layers to list. -1 lists all.

    Examples:
        >>> summary = abreast.callbacks.ModelSummary(max_depth=2)
        >>> trainer = abreast.Trainer(max_steps=1, callbacks=[summary], enable_progress_bar=False)
        >>> trainer.fit(Regression(), loader)  # The table goes to standard error.
    """

    def __init__(self, max_depth: int = 1) -> None:
        require_count("max_depth, unless it is -1,", None if max_depth == -1 else max_depth)
        self.max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, module: Module) -> None:
        layers = module.named_modules()
        shown = [(n, layer) for n, layer in layers if n and (self.max_depth == -1 or n.count(".") < self.max_depth)]
        rows = [("layer", "class", "parameters", "trainable"), *(_row(*each) for each in [*shown, ("in all", module)])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        form = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>", widths, strict=True))
        inform("\n".join(form.format(*row) for row in rows))


def _row(name: str, layer: nn.Module) -> tuple[str, str, str, str]:
    trainable = sum(shape_of(p).numel() for p in layer.parameters() if p.requires_grad and not is_lazy(p))
    return name, class_of(layer).__name__, f"{size_of(layer):,}", f"{trainable:,}"
