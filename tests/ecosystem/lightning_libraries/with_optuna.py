"""A study in Optuna, whose callback prunes the second of three trials."""

import lightning.pytorch as pl
import optuna
import torch
from optuna_integration import PyTorchLightningPruningCallback
from results import QUIET, keep
from torch.utils.data import DataLoader


class Net(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.layer = rate, torch.nn.Linear(4, 1)

    def training_step(self, rows, batch_idx):
        return (self.layer(rows) - rows[:, :1]).square().mean()

    def validation_step(self, rows, batch_idx):
        self.log("val_loss", self.training_step(rows, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def objective(trial):
    pl.seed_everything(0)
    nets.append(Net([0.1, 1e-5, 0.2][trial.number]))
    pruning, rows = PyTorchLightningPruningCallback(trial, "val_loss"), DataLoader(torch.randn(70, 4), 8)
    trainer = pl.Trainer(max_epochs=3, callbacks=[pruning], logger=False, enable_checkpointing=False, **QUIET)
    trainer.fit(nets[-1], rows, rows)
    pruning.check_pruned()
    return trainer.callback_metrics["val_loss"].item()


nets = []
study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1))
study.optimize(objective, n_trials=3)
assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
keep(nets[-1], val_loss=study.best_value)
