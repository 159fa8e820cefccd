"""Copying batches to a GPU on a side stream."""

from typing import Any

import torch
from torch import Tensor

from abreast.utils.nested import map_leaves


class DevicePrefetcher:
    """The host runs ahead of the device, so the next batch's copy overlaps with the previous batch's step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def __call__(self, batch: Any) -> Any:
        main = torch.cuda.current_stream(self._device)

        def upload(leaf: Any) -> Any:
            if type(leaf) is not Tensor or not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested:
                return leaf
            # From memory that is not pinned, a copy would block.
            pinned = leaf if leaf.is_pinned() else torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            there = pinned.to(self._device, non_blocking=True)
            there.record_stream(main)
            return there

        with torch.cuda.stream(self._stream):
            batch = map_leaves(upload, batch)
        main.wait_stream(self._stream)
        return batch
