"""A GAN that learns a ring, with two optimizers under manual control. It needs no flag to run under DDP."""

import math

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import abreast


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class GAN(abreast.Module):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(4, 2), mlp(2, 1)

    def training_step(self, real, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(real), 4, device=self.device))

        for_critic.zero_grad()
        self.manual_backward(softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean())
        for_critic.step()

        for_generator.zero_grad()
        self.manual_backward(softplus(-self.critic(fake)).mean())
        for_generator.step()

        self.log("radius", fake.norm(dim=1).mean(), prog_bar=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), lr=1e-3, betas=(0.5, 0.99)) for net in (self.generator, self.critic)]


if __name__ == "__main__":
    torch.manual_seed(0)
    angles = torch.rand(6400) * 2 * math.pi
    ring = 2 * torch.stack([angles.cos(), angles.sin()], dim=1)
    abreast.Trainer(accelerator="cpu", devices=2, max_steps=400).fit(GAN(), DataLoader(ring, 32, shuffle=True))
