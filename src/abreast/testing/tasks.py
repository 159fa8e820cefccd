"""The small models of the conformance suite."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from abreast.trainer.module import Module

FEATURES = 6
WIDTH = 8
VOCABULARY = 12
PADDING = -100
TENSOR_PLAN = {"net.blocks.*.up": "colwise", "net.blocks.*.down": "rowwise"}
# Four stages, for two ranks.
INTERLEAVED_SPLITS = ("net.blocks.0", "net.blocks.1", "net.head")


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = hidden + self.dropout(self.down(torch.tanh(self.up(hidden))))
        return output


class Network(nn.Module):
    def __init__(self, entry: nn.Module, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.entry(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        output: Tensor = self.head(hidden)
        return output


class Regression(Module):
    """Batches are (inputs, targets, row numbers). `loss` is all that the plain loop needs to know of a step."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.net = Network(nn.Linear(FEATURES, WIDTH), 2, dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.net(inputs)
        return output

    def criterion(self, output: Tensor, batch: Any) -> Tensor:
        return functional.mse_loss(output, batch[1])

    def loss(self, batch: Any, batch_idx: int) -> Tensor | None:
        return self.criterion(self(batch[0]), batch)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        loss = self.loss(batch, batch_idx)
        if loss is not None:
            self.log("loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.criterion(self(batch[0]), batch))
        self.log("rows", len(batch[2]), reduce_fx="sum")
        self.log("last_row", batch[2].max(), reduce_fx="max")

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        output: Tensor = self(batch[0])
        return output

    def configure_optimizers(self) -> Any:
        # Momentum and decay move a parameter that is given a zero gradient, so they show up a wrong one.
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trainable, lr=0.05, momentum=0.9, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Language(Regression):
    """Batches are (tokens, padded targets, row numbers), and the loss is a mean over tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.net = Network(nn.Embedding(VOCABULARY, WIDTH), VOCABULARY)

    def criterion(self, output: Tensor, batch: Any) -> Tensor:
        return functional.cross_entropy(output.flatten(0, 1), batch[1].flatten(), ignore_index=PADDING)

    def batch_weight(self, batch: Any) -> Tensor:
        count: Tensor = (batch[1] != PADDING).sum()
        return count


class TiedAndFrozen(Language):
    def __init__(self) -> None:
        super().__init__()
        self.net.head.weight = self.net.entry.get_parameter("weight")
        self.net.blocks[0].get_submodule("up").requires_grad_(False)


class Branching(Regression):
    """Has experts that only some micro-batches use. One expert is unused in most updates, and another in all."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))

    def loss(self, batch: Any, batch_idx: int) -> Tensor | None:
        expert = self.experts[2 if batch_idx == 5 else batch_idx % 2]
        return self.criterion(expert(self(batch[0])), batch)


class Skipping(Regression):
    """Skips one micro-batch before its forward pass, one after it, and all those of the third update."""

    def loss(self, batch: Any, batch_idx: int) -> Tensor | None:
        if batch_idx == 1 or batch_idx >= 8:
            return None
        loss = super().loss(batch, batch_idx)
        return None if batch_idx == 7 else loss
