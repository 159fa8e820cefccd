"""An ordinary Lightning script, with no Abreast in it. It keeps its global batch at 64 on 1 device and on 2."""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--devices", type=int, choices=(1, 2), default=1)
devices = parser.parse_args().devices

L.seed_everything(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
train = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=32, shuffle=True)
val = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=32)
trainer = L.Trainer(accelerator="cpu", devices=devices, accumulate_grad_batches=2 // devices, max_epochs=5)
trainer.fit(Classifier(), train, val)
trainer.print(f"val_loss {trainer.callback_metrics['val_loss']:.6f}")
