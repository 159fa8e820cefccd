"""A classifier for scikit-learn's 8×8 digits.

python examples/digits.py
abreast fit --config examples/digits.yaml --trainer.devices 2
"""

import torch
import torchmetrics
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import abreast


class Classifier(abreast.Module):
    def __init__(self, width: int = 128, lr: float = 0.01):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        self.lr = lr

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.score(batch, "val")

    def test_step(self, batch, batch_idx):
        self.score(batch, "test")

    def score(self, batch, prefix):
        images, labels = batch
        logits = self.net(images)
        self.accuracy.update(logits, labels)
        self.log(f"{prefix}_loss", nn.functional.cross_entropy(logits, labels))
        self.log(f"{prefix}_accuracy", self.accuracy, prog_bar=True)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0]).argmax(dim=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Digits(abreast.DataModule):
    def __init__(self, batch_size: int = 16):
        images, labels = load_digits(return_X_y=True)
        dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
        # Every rank runs this, so the split needs a seed.
        self.train, self.val, self.test = random_split(dataset, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0))
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.batch_size)

    predict_dataloader = test_dataloader


if __name__ == "__main__":
    torch.manual_seed(0)
    model, data = Classifier(), Digits()
    stopper = abreast.callbacks.EarlyStopping("val_loss", patience=3)
    trainer = abreast.Trainer(accelerator="cpu", devices=2, global_batch_size=64, max_epochs=20, callbacks=[stopper])
    trainer.fit(model, data)
    trainer.test(model, data)
