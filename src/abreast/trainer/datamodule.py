"""An object that makes a run's loaders."""

from collections.abc import Iterable
from typing import Any


class DataModule:
    """Makes a run's loaders. Pass it to the Trainer in their place.

    Define only the loaders that you have. The Trainer asks for them once its ranks are connected and seeded.

    Examples:
        >>> class Data(abreast.DataModule):
        ...     def setup(self, stage):
        ...         self.train, self.val = torch.utils.data.random_split(dataset, [48, 16])
        ...     def train_dataloader(self):
        ...         return DataLoader(self.train, batch_size=8, shuffle=True)
        ...     def val_dataloader(self):
        ...         return DataLoader(self.val, batch_size=8)
        >>> trainer = abreast.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(Regression(), Data())
        >>> trainer.global_step
        6
    """

    def prepare_data(self) -> None:
        """Download or convert files. Runs on one rank of each machine while the others wait, so keep no state."""

    def setup(self, stage: str) -> None:
        """Runs on every rank before the loaders are asked for. `stage` is the name of the Trainer's call."""

    def train_dataloader(self) -> Iterable[Any] | None:
        """Return the loader that `fit` trains on."""
        return None

    def val_dataloader(self) -> Iterable[Any] | None:
        """Return the loader that `fit` and `validate` validate on, or None for no validation."""
        return None

    def test_dataloader(self) -> Iterable[Any] | None:
        """Return the loader for `test`."""
        return None

    def predict_dataloader(self) -> Iterable[Any] | None:
        """Return the loader for `predict`."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Called when a fit resumes, after the loaders have been made."""
