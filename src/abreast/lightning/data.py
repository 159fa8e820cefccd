"""Lightning's data hooks, and the ways in which its Trainer takes loaders."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from abreast.checkpoint.folder import Location
from abreast.data import split_by_user
from abreast.data.inspection import iterate
from abreast.errors import warn
from abreast.lightning.attributes import Attributes
from abreast.lightning.checkpoints import read_model
from abreast.lightning.hyperparameters import HasHyperparameters, rebuilt
from abreast.trainer.datamodule import DataModule
from abreast.trainer.module import overrides
from abreast.utils.nested import leaves, map_leaves, moved

T = TypeVar("T", bound="LightningDataModule")
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class DataHooks:
    """The hooks that a LightningModule and a LightningDataModule both have."""

    prepare_data_per_node = True

    def prepare_data(self) -> None:
        """Called on one rank of each node, or of the job, while the other ranks wait."""

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return moved(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch


def defines(owner: object, base: type, name: str) -> bool:
    return getattr(type(owner), name, None) not in (None, getattr(base, name)) or name in getattr(owner, "__dict__", ())


class LightningDataModule(DataHooks, HasHyperparameters, DataModule):
    """An `abreast.DataModule` with Lightning's hyperparameters and batch-transfer hooks.

    Examples:
        >>> data = L.LightningDataModule.from_datasets(dataset, batch_size=16)
        >>> trainer = L.Trainer(max_epochs=1, enable_progress_bar=False)
        >>> trainer.fit(LitRegression(), datamodule=data)
        >>> trainer.global_step
        4
    """

    trainer: Attributes | None = None

    def teardown(self, stage: str) -> None: ...

    def on_exception(self, exception: BaseException) -> None: ...

    @classmethod
    def from_datasets(
        cls,
        train_dataset: Dataset[Any] | None = None,
        val_dataset: Dataset[Any] | None = None,
        test_dataset: Dataset[Any] | None = None,
        predict_dataset: Dataset[Any] | None = None,
        batch_size: int = 1,
        num_workers: int = 0,
    ) -> "LightningDataModule":
        data = cls()
        datasets = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for name, given in datasets.items():
            if given is not None:
                shuffle = name == "train" and not isinstance(given, IterableDataset)
                loader = DataLoader(given, batch_size, shuffle=shuffle, num_workers=num_workers)
                setattr(data, f"{name}_dataloader", lambda loader=loader: loader)
        return data

    @classmethod
    def load_from_checkpoint(cls: type[T], checkpoint_path: Location, **kwargs: Any) -> T:
        saved, _ = read_model(checkpoint_path, kwargs.pop("weights_only", None))
        data = rebuilt(cls, saved, kwargs, "datamodule_")
        if (state := saved.get(cls.__qualname__, saved.get("datamodule"))) is not None:
            data.load_state_dict(state)
        return data


class Sources(DataModule):
    """Takes each loader from the call's arguments, or else from the data module, or else from the module."""

    def __init__(self, trainer: Attributes, datamodule: DataModule | None, **given: Any) -> None:
        self._trainer, self.datamodule, self.given = trainer, datamodule, given

    def train_dataloader(self) -> Any:
        found = self._find("train")
        is_several = isinstance(found, list | tuple | Mapping) and any(isinstance(e, DataLoader) for e in leaves(found))
        self._trainer.train_dataloader = found
        return self._as_declared(_Combined(found) if is_several else found)

    def val_dataloader(self) -> Any:
        loaders = self._several("val")
        module = self._trainer.model
        if (
            loaders is not None
            and "train" in self.given
            and module is not None
            and not overrides(module, "validation_step")
        ):
            warn(f"{type(module).__name__} has validation data but no validation_step, so it is not validated.")
            return None
        return loaders

    def test_dataloader(self) -> Any:
        self._trainer.test_dataloaders = loaders = self._several("test")
        return loaders

    def predict_dataloader(self) -> Any:
        self._trainer.predict_dataloaders = loaders = self._several("predict")
        return loaders

    def state_dict(self) -> dict[str, Any]:
        return {} if self.datamodule is None else self.datamodule.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.datamodule is not None:
            self.datamodule.load_state_dict(state_dict)

    def _find(self, name: str) -> Any:
        found = self.given.get(name)
        for owner in self.datamodule, self._trainer.model:
            if found is None and hasattr(owner, f"{name}_dataloader"):
                found = getattr(owner, f"{name}_dataloader")()
        return found

    def _several(self, name: str) -> Any:
        found = self._find(name)
        found = list(found.values()) if isinstance(found, Mapping) else found
        if isinstance(found, list | tuple) and all(isinstance(each, DataLoader) for each in found):
            return [self._as_declared(each) for each in found] or None
        return self._as_declared(found)

    def _as_declared(self, loader: Any) -> Any:
        return loader if loader is None or self._trainer.lightning_state.shards_data else split_by_user(loader)


class _Combined:
    """A batch from each loader at a time, for as long as the longest lasts. The others start again."""

    def __init__(self, loaders: Any) -> None:
        self._loaders = loaders

    def __len__(self) -> int:
        return max(map(len, leaves(self._loaders)))

    def __iter__(self) -> Iterator[Any]:
        ended: set[int] = set()

        def cycle(place: int, loader: Iterable[Any]) -> Iterator[Any]:
            yield from loader
            ended.add(place)
            while (first := list(itertools.islice(rest := iterate(loader), 1))) and len(ended) < len(sources):
                yield from itertools.chain(first, rest)

        sources = [cycle(*each) for each in enumerate(leaves(self._loaders))]
        for batches in zip(*sources, strict=False):
            yield _shaped_like(self._loaders, iter(batches))


def _shaped_like(loaders: Any, batches: Iterator[Any]) -> Any:
    return map_leaves(lambda _: next(batches), loaders)
