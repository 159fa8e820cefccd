"""An object that makes a run's loaders."""

from collections.abc import Iterable
from typing import Any


class DataModule:
    """Define the loaders that you have. The Trainer asks for them once its ranks are connected and seeded."""

    def prepare_data(self) -> None:
        """Download or convert files. Runs on one rank of each machine while the others wait, so keep no state."""

    def setup(self, stage: str) -> None:
        """Runs on every rank before the loaders are asked for. `stage` is the name of the Trainer's call."""

    def train_dataloader(self) -> Iterable[Any] | None:
        return None

    def val_dataloader(self) -> Iterable[Any] | None:
        return None

    def test_dataloader(self) -> Iterable[Any] | None:
        return None

    def predict_dataloader(self) -> Iterable[Any] | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints are to hold of this object."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Called when a fit resumes, after the loaders have been made."""
