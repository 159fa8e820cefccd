"""Two encoders learn to match two noisy views of a point, with a loss over 256 pairs and the memory of 32."""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import abreast


def encoder():
    return nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.Linear(64, 16))


class Matcher(abreast.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = encoder(), encoder()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def training_step(self, batch, batch_idx):
        # Each micro-batch encodes its own 32 pairs, and gets back those of the whole global batch.
        left, right = self.across_batch(self.left(batch[0]), self.right(batch[1]))
        logits = functional.normalize(left) @ functional.normalize(right).T * self.log_scale.exp()
        partners = torch.arange(len(logits), device=logits.device)
        loss = (functional.cross_entropy(logits, partners) + functional.cross_entropy(logits.T, partners)) / 2
        self.log("loss", loss)
        self.log("matched", (logits.argmax(1) == partners).float().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32, help="256 takes each global batch in one pass.")
    options = parser.parse_args()

    torch.manual_seed(0)
    points = torch.randn(2048, 8)
    views = [(points @ torch.randn(8, 24)).tanh() + 0.1 * torch.randn(2048, 24) for _ in range(2)]
    loader = DataLoader(TensorDataset(*views), options.batch_size, shuffle=True)
    trainer = abreast.Trainer(accelerator="cpu", devices=options.devices, global_batch_size=256, max_epochs=5, seed=0)
    trainer.fit(Matcher(), loader)
    if trainer.is_global_zero:
        print("Loss {loss:.4f}; {matched:.1%} of the pairs are matched among 256.".format(**trainer.callback_metrics))


if __name__ == "__main__":
    main()
