"""The figures that TRL's trainers note beside the loss, such as the reward margin or the token accuracy."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from abreast._compat.huggingface_trainer import Trainer, TRLInternals

# This list holds one running total, where the others hold a value for each batch.
_TOTAL = "num_tokens"


class SideMetrics:
    """Each batch's are kept apart, and then all ranks add all batches' in order. For other trainers it does nothing."""

    def __init__(self, trainer: Trainer) -> None:
        self._trl = TRLInternals(trainer)
        self._has_any = isinstance(getattr(self._trl, "metrics", None), dict) and "train" in self._trl.metrics
        self._counts_tokens = hasattr(self._trl, "token_count")
        # Called with a micro-batch's index before its step.
        self.before_batch: Callable[[int], None] = lambda index: None

    @contextmanager
    def of_batch(self, index: int | None = None) -> Iterator[dict[str, Any]]:
        """The dict is filled when the block ends."""
        noted: dict[str, Any] = {}
        if not self._has_any:
            yield noted
            return
        if index is not None:
            self.before_batch(index)
        trl, kept, tokens = self._trl, self._trl.metrics, self._token_count
        trl.metrics = {mode: defaultdict(list) for mode in kept}
        try:
            yield noted
        finally:
            noted |= {"lists": {mode: dict(lists) for mode, lists in trl.metrics.items()}}
            noted["tokens"], trl.metrics, self._token_count = self._token_count - tokens, kept, tokens

    def add(self, noted: dict[str, Any]) -> None:
        if not noted:
            return
        self._token_count += noted["tokens"]
        for mode, lists in noted["lists"].items():
            for name, values in lists.items():
                if name == _TOTAL:
                    self._trl.metrics[mode][name] = [self._token_count] if noted["tokens"] else values
                else:
                    self._trl.metrics[mode][name] += values

    def state_dict(self) -> dict[str, Any]:
        if not self._has_any:
            return {}
        lists = {name: list(map(float, values)) for name, values in self._trl.metrics["train"].items()}
        return {"lists": {"train": lists}, "tokens": self._token_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._has_any:
            self._trl.metrics["train"].clear()
            self._token_count = 0
            self.add(state)

    @property
    def _token_count(self) -> int:
        return int(self._trl.token_count) if self._counts_tokens else 0

    @_token_count.setter
    def _token_count(self, value: int) -> None:
        if self._counts_tokens:
            self._trl.token_count = value
