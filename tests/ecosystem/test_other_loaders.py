"""The loaders of Lightning and Accelerate."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from loader_matrix import SOURCE, Task, check_loader
from support import run, write
from torch.utils.data import DataLoader, Subset

from abreast.testing import run_ranks


def combined():
    shuffled = DataLoader(Subset(SOURCE, range(12)), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    return CombinedLoader({"long": DataLoader(SOURCE, 4), "short": shuffled}, "max_size_cycle")


class OnBoth(Task):
    """A CombinedLoader gives the batches, their index and the loader's."""

    def loss(self, batch, batch_idx):
        return sum(Task.loss(self, part, batch_idx) for part in batch[0].values())

    def batch_weight(self, batch):
        return 1


def check_combined(strategy, root):
    check_loader(combined, combined, strategy, root, OnBoth)


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("fsdp", 2)])
def test_lightnings_combined_loader(tmp_path, strategy, ranks):
    run_ranks(check_combined, ranks, strategy, tmp_path)


PREPARED = """
    import sys
    import accelerate
    from support import Linear, assert_close, plain_fit, rows, trainer

    job = trainer(devices=2, max_epochs=2, global_batch_size=8)
    if sys.argv[1] == "connected":
        job.connect()
    job.fit(model := Linear(), accelerate.Accelerator(cpu=True).prepare(rows(32)))
    assert_close(model.state_dict(), plain_fit(Linear(), rows(32, batch_size=8), epochs=2))
"""


def test_a_loader_that_accelerate_has_split_among_the_ranks(tmp_path):
    code, output = run(write(tmp_path / "train.py", PREPARED), "connected", cwd=tmp_path)
    assert code == 0, output


def test_an_accelerator_that_comes_before_the_ranks_is_told_the_way_out(tmp_path):
    code, output = run(write(tmp_path / "train.py", PREPARED), "early", cwd=tmp_path)
    assert code != 0
    assert output.count("Call trainer.connect() before that line") == 1
