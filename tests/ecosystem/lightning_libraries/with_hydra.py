"""A Hydra project: all is built from `_target_` strings, and the best checkpoint is tested."""

import hydra
import lightning as L
import torch
import torchmetrics
from hydra.utils import instantiate
from results import keep
from torch.utils.data import DataLoader, TensorDataset


class Data(L.LightningDataModule):
    def setup(self, stage):
        inputs = torch.randn(70, 4, generator=torch.Generator().manual_seed(0))
        self.rows = TensorDataset(inputs, (inputs[:, 0] > 0).long())

    def train_dataloader(self):
        return DataLoader(self.rows, 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, 8)

    test_dataloader = val_dataloader


class Net(L.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.best = net, torchmetrics.MaxMetric()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log_dict({"val/accuracy": self.accuracy, "val/loss": self.training_step(batch, 0)})

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.best(self.accuracy.compute())
        self.log("val/best", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.trainer.model.parameters())


@hydra.main(".", "with_hydra", version_base="1.3")
def main(config):
    L.seed_everything(0, workers=True)
    model, data, trainer = instantiate(config.model), Data(), instantiate(config.trainer, _convert_="all")
    trainer.fit(model, datamodule=data)
    best = trainer.callback_metrics["val/best"]
    path = trainer.checkpoint_callback.best_model_path
    keep(model, best=best, **trainer.test(model, datamodule=data, ckpt_path=path, weights_only=False)[0])


main()
