"""Putting rows of different lengths together with little padding."""

import heapq
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from abreast.data.direct import DrawnSampler
from abreast.recipes.token_store import Example, TokenStore

IGNORED = -100
_BATCHES_SORTED_TOGETHER = 50
_OPEN_PACKS = 16
_NO_LIMIT = 1 << 30
# The largest share of a batch's places that its packs may have.
_WORTH_PACKING = 0.9


def pad(examples: Sequence[Example], pad_id: int, multiple: int = 1) -> dict[str, Tensor]:
    """Pad on the right. Packs get no attention mask, which would stop their positions from separating the rows."""
    batch = {}
    for name in examples[0]:
        width = max(len(example[name]) for example in examples)
        width += -width % multiple if name != "label" else 0
        filler = {"input_ids": pad_id, "labels": IGNORED}.get(name, 0)
        batch[name] = torch.tensor([[*each[name], *[filler] * (width - len(each[name]))] for each in examples])
    if "position_ids" not in batch:
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
    return batch


def without_padding(batch: dict[str, Tensor], config: Any) -> dict[str, Tensor]:
    """The rows of a batch from `pad` as fewer packs, if that saves work. Any other batch is returned as it is."""
    if batch.keys() != {"input_ids", "labels", "attention_mask"} or batch["attention_mask"].ndim != 2:
        return batch
    mask = batch["attention_mask"].cpu()
    lengths, places = mask.sum(1), torch.arange(mask.shape[1], device="cpu")
    # Attention's share of the work grows with a pack's width, and is small up to about the model's own width.
    width = min(getattr(config, "hidden_size", 0), getattr(config, "max_position_embeddings", None) or _NO_LIMIT)
    packs = share_out(lengths.tolist(), max(mask.shape[1], width))
    width = max(sum(int(lengths[row]) for row in pack) for pack in packs)
    is_padded_on_the_right = torch.equal(mask.long(), (places < lengths[:, None]).long())
    # Chunked attention counts from the start of the pack.
    fits_a_chunk = width <= (getattr(config, "attention_chunk_size", None) or _NO_LIMIT)
    if not (is_padded_on_the_right and fits_a_chunk and len(packs) * width < _WORTH_PACKING * mask.numel()):
        return batch
    # For each place in the packs, the place in the batch that it takes. What is left over repeats the first token.
    taken = torch.zeros(len(packs), width, dtype=torch.long, device="cpu")
    for number, pack in enumerate(packs):
        own = torch.cat([row * len(places) + places[: lengths[row]] for row in pack])
        taken[number, : len(own)] = own
    taken = taken.to(batch["input_ids"].device)
    positions = taken % len(places)
    labels = batch["labels"].flatten()[taken].masked_fill(positions == 0, IGNORED)
    return {"input_ids": batch["input_ids"].flatten()[taken], "labels": labels, "position_ids": positions}


def share_out(lengths: list[int], capacity: int) -> list[list[int]]:
    """The rows' numbers in few packs that are about equally full. No row may be longer than `capacity`."""
    longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    count = max(1, math.ceil(sum(lengths) / capacity))
    while True:
        packs: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
        for row in longest_first:
            used, rows = packs[0]
            heapq.heapreplace(packs, (used + lengths[row], [*rows, row]))
        if max(packs)[0] <= capacity:
            return [rows for _, rows in sorted(packs) if rows]
        count += 1 + count // 16


class LengthGroupedSampler(DrawnSampler):
    """A shuffle in which neighbours are about as long, so the batches of one update are too, on any number of ranks."""

    def __init__(self, lengths: Any, batch_size: int) -> None:
        self._lengths = torch.from_numpy(lengths)
        self._span = batch_size * _BATCHES_SORTED_TOGETHER

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        order = self.draw()
        for start in range(0, len(self), self._span):
            yield from order[start : start + self._span].tolist()

    def draw(self) -> "_SortedSpans":
        return _SortedSpans(torch.randperm(len(self), dtype=torch.int32).split(self._span), self._lengths)


class _SortedSpans:
    """Spans of shuffled rows, each sorted by length when it is read. No batch crosses from one span to the next."""

    def __init__(self, spans: Sequence[Tensor], lengths: Tensor) -> None:
        self._spans, self._lengths = spans, lengths

    def __getitem__(self, places: slice) -> Tensor:
        number, start = divmod(places.start, len(self._spans[0]))
        rows: Tensor = self._spans[number]
        # The longest come first, so that a batch which does not fit in memory is met at once.
        order = self._lengths[rows].argsort(descending=number % 2 == 0, stable=True)
        return rows[order[start : start + places.stop - places.start]]


class Packs(Dataset[Example]):
    """Whole rows, joined up to a length. Each starts its positions afresh, so none attends to another."""

    def __init__(self, store: TokenStore, length: int) -> None:
        self._store = store
        self._rows, self._ends = array("i"), array("q", [0])
        unfilled: list[tuple[int, list[int]]] = []
        for row, size in enumerate(map(int, store.lengths())):
            place = next((place for place, (used, _) in enumerate(unfilled) if used + size <= length), None)
            used, rows = (0, []) if place is None else unfilled.pop(place)
            unfilled = sorted([*unfilled, (used + size, [*rows, row])], reverse=True)
            if len(unfilled) > _OPEN_PACKS:
                self._close(unfilled.pop(0)[1])
        for _, rows in unfilled:
            self._close(rows)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Example:
        pack: dict[str, list[int]] = {"input_ids": [], "labels": [], "position_ids": []}
        for row in self._rows[self._ends[number] : self._ends[number + 1]]:
            example = self._store[row]
            pack["input_ids"] += example["input_ids"]
            pack["labels"] += [IGNORED, *example["labels"][1:]]
            pack["position_ids"] += range(len(example["input_ids"]))
        return pack

    def _close(self, rows: list[int]) -> None:
        self._rows.extend(rows)
        self._ends.append(len(self._rows))
