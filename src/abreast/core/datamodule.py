"""An object that makes a run's loaders."""

from collections.abc import Iterable
from typing import Any


class DataModule:
    """Define the loaders that you have. The Trainer asks for them once its ranks are connected and seeded."""

    def train_dataloader(self) -> Iterable[Any] | None:
        return None

    def val_dataloader(self) -> Iterable[Any] | None:
        return None

    def test_dataloader(self) -> Iterable[Any] | None:
        return None

    def predict_dataloader(self) -> Iterable[Any] | None:
        return None
