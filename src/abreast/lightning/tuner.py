"""Lightning's Tuner."""

from typing import Any, NoReturn

from abreast.errors import ConfigurationError, inform
from abreast.lightning.data import LightningDataModule
from abreast.lightning.module import LightningModule
from abreast.lightning.trainer import Trainer
from abreast.tools.finders import LearningRates, find_learning_rate


class Sweep:
    """What `Tuner.lr_find` returns. `results` has the lists "lr" and "loss".

    Args:
        found: The result of `abreast.find_learning_rate`.

    Examples:
        >>> tuner = L.tuner.Tuner(L.Trainer())
        >>> sweep = tuner.lr_find(LitRegression(), loader, num_training=10, update_attr=False)
        >>> len(sweep.results["lr"]), len(sweep.results["loss"])
        (10, 10)
    """

    def __init__(self, found: LearningRates) -> None:
        self._found = found
        self.results = {"lr": found.rates, "loss": found.losses}

    def suggestion(self) -> float:
        """Return the learning rate at which the loss falls most steeply."""
        return self._found.suggestion

    def plot(self, suggest: bool = False, show: bool = False) -> Any:
        """Return a matplotlib figure of loss against rate. `suggest` marks the suggestion, and `show` displays it."""
        from matplotlib import pyplot

        figure, axes = pyplot.subplots()
        axes.semilogx(self.results["lr"], self.results["loss"])
        axes.set(xlabel="learning rate", ylabel="loss")
        if suggest:
            axes.axvline(self.suggestion(), color="red")
        if show:
            pyplot.show()
        return figure


class Tuner:
    """Finds a learning rate for a LightningModule.

    Args:
        trainer: Gives the settings and the strategy.

    Examples:
        >>> model = LitRegression()
        >>> sweep = L.tuner.Tuner(L.Trainer()).lr_find(model, loader, min_lr=1e-4, num_training=40)
        >>> model.lr == sweep.suggestion()
        True
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        *,
        datamodule: LightningDataModule | None = None,
        min_lr: float = 1e-8,
        max_lr: float = 1.0,
        num_training: int = 100,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> Sweep:
        """Train with a rising learning rate until the loss diverges, and then restore the weights.

        Args:
            model: The module.
            train_dataloaders: The training loader.
            val_dataloaders: Not read: the search goes by the training loss.
            datamodule: Gives the training loader, in place of `train_dataloaders`.
            min_lr: The first rate.
            max_lr: The last rate.
            num_training: The number of updates between them.
            update_attr: Set the suggested rate on the module or in its `hparams`.
            attr_name: The attribute to set. By default, "lr" or "learning_rate".
        """
        names = [attr_name] if attr_name else ["lr", "learning_rate"]
        places = [(owner, name) for name in names for owner in (model, model.hparams) if hasattr(owner, name)]
        if update_attr and not places:
            raise ConfigurationError(
                f"The model has no {' or '.join(names)} to set. Give attr_name, or update_attr=False."
            )
        data = train_dataloaders if datamodule is None else datamodule
        sweep = Sweep(find_learning_rate(self._trainer, model, data, low=min_lr, high=max_lr, steps=num_training))
        for owner, name in places if update_attr else ():
            setattr(owner, name, sweep.suggestion())
            inform(f"abreast: {name} is now {sweep.suggestion():.3g}.")
        return sweep

    def scale_batch_size(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused, since another batch size would change the run. Use `abreast.find_batch_size`."""
        raise ConfigurationError(
            "A larger batch is another run. Use abreast.find_batch_size, which keeps the global one."
        )
