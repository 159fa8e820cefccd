"""Running statistics on several ranks, against a plain loop that takes the micro-batches in turn."""

import pytest
import torch
from support import Linear, assert_close, extended, rows, trainer
from torch import nn

from abreast.strategies import PipelineStrategy
from abreast.testing import run_ranks

ROWS, BATCH, K = 54, 4, 5


class Uncounted(nn.BatchNorm1d):
    def forward(self, inputs):
        return nn.functional.batch_norm(inputs, self.running_mean, self.running_var, training=self.training)


class Norms(nn.Module):
    """Runs one layer more often for some batches, and has one in eval mode."""

    def __init__(self):
        super().__init__()
        self.plain, self.average = nn.BatchNorm1d(6, momentum=0.3), nn.BatchNorm1d(6, momentum=None)
        self.instance, self.frozen = nn.InstanceNorm1d(2, track_running_stats=True), nn.BatchNorm1d(6)
        self.linear = nn.Sequential(nn.Linear(6, 6), Uncounted(6, affine=False))

    def forward(self, inputs):
        hidden = self.frozen.eval()(self.average(self.plain(self.linear(inputs)) * 3 + 1))
        for _ in range(int(inputs[0, 0] > 0) * 2):
            hidden = self.plain(hidden + inputs)
        return self.instance((hidden + inputs).view(-1, 2, 3)).flatten(1).tanh() + hidden


class Normalised(Linear):
    def build(self):
        return nn.Sequential(Norms(), Norms())

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0])[:, :2], batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def plain_loop():
    module, batches = Normalised(), list(rows(ROWS, BATCH))
    optimizer = module.configure_optimizers()
    for start in range(0, len(batches), K):
        optimizer.zero_grad()
        update = batches[start : start + K]
        for batch in update:
            (module.loss(batch) * len(batch[0]) / sum(len(each[0]) for each in update)).backward()
        optimizer.step()
    with torch.no_grad():
        return module.state_dict(), module.eval().loss(next(iter(rows(8, 8)))).item()


def fitted(strategy, options):
    job = trainer(strategy=strategy, micro_batches_per_step=K, **options)
    job.fit(Normalised(), rows(ROWS, BATCH), rows(8, 8))
    return job.full_state_dict(), job.callback_metrics["val_loss"]


def check_statistics(strategy, ranks, **options):
    found = run_ranks(fitted, ranks, strategy, options, on_gpus=options.get("accelerator") == "cuda", timeout=240)
    (state, loss), (expected, expected_loss) = found[0], plain_loop()
    assert_close(state, expected, 2e-5)
    assert loss == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("strategy", "ranks", "options"),
    [
        ("ddp", 2, {}),
        ("fsdp", 3, {"activation_checkpointing": True}),
        ("single", 1, {"exact": True}),
        extended("ddp_sharded", 6, {}),
        extended("hsdp", 4, {"exact": True}),
        extended(PipelineStrategy(stages=2), 4, {}),
    ],
)
def test_they_are_those_of_one_process(strategy, ranks, options):
    check_statistics(strategy, ranks, **options)
