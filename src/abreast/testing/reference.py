"""The reference: a plain PyTorch loop in one process, which uses nothing of the Trainer."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast.testing.tasks import Regression


@dataclass
class Result:
    weights: dict[str, Tensor]
    steps: int
    # The last epoch's mean training loss, and the validation figures.
    metrics: dict[str, float]
    predictions: list[Tensor]


def interleaved(loaders: list[Iterable[Any]]) -> list[tuple[int, Any] | None]:
    """The loaders' numbered batches in turn, with `None` in the places of a loader that has run out."""
    return [item for items in itertools.zip_longest(*map(enumerate, loaders)) for item in items]


def plain_run(
    task: Regression, train: list[Any], validation: list[Any], epochs: int, update_size: int, clip: float | None
) -> Result:
    """`train` and `validation` hold one loader each, or one for each rank if the user splits the data."""
    configured = task.configure_optimizers()
    optimizer, scheduler = configured["optimizer"], configured["lr_scheduler"]["scheduler"]
    steps = 0
    for epoch in range(epochs):
        for loader in train:
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
        sequence = interleaved(train)
        loss_sum = weight_sum = 0.0
        for start in range(0, len(sequence), update_size):
            batches = [item for item in sequence[start : start + update_size] if item is not None]
            if not batches:
                continue
            losses = [(float(task.batch_weight(batch)), task.loss(batch, index)) for index, batch in batches]
            kept = [(weight, loss) for weight, loss in losses if loss is not None]
            optimizer.zero_grad()
            if kept:
                weight = sum(weight for weight, _ in kept)
                mean = torch.stack([w * loss for w, loss in kept]).sum() / weight
                mean.backward()
                if torch.nn.utils.clip_grad_norm_(task.parameters(), clip or torch.inf).isfinite():
                    optimizer.step()
                    loss_sum, weight_sum = loss_sum + mean.item() * weight, weight_sum + weight
            scheduler.step()
            steps += 1
    metrics, predictions = _evaluate(task, [item[1] for item in interleaved(validation) if item is not None])
    return Result(task.state_dict(), steps, {"loss": loss_sum / weight_sum, **metrics}, predictions)


@torch.no_grad()
def _evaluate(task: Regression, batches: list[Any]) -> tuple[dict[str, float], list[Tensor]]:
    task.eval()
    outputs = [task(batch[0]) for batch in batches]
    weights = [float(task.batch_weight(batch)) for batch in batches]
    losses = [task.criterion(output, batch).item() for output, batch in zip(outputs, batches, strict=True)]
    rows = torch.cat([batch[2] for batch in batches])
    mean = sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) / sum(weights)
    return {"val_loss": mean, "rows": len(rows), "last_row": rows.max().item()}, outputs
