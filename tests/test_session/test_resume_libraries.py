"""Streams of the libraries that have a `state_dict`."""

import datasets
import pytest
from resuming import attempt, interrupted
from support import assert_close
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from abreast.testing.data import Rows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")

SOURCE = Rows(38)


def from_datasets(workers):
    stream = datasets.Dataset.from_dict({"row": list(range(38))}).to_iterable_dataset(num_shards=4)
    return DataLoader(
        stream, 4, num_workers=workers, collate_fn=lambda rows: default_collate([SOURCE[r["row"]] for r in rows])
    )


def from_torchdata(workers):
    return StatefulDataLoader(SOURCE, 4, shuffle=True, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [from_datasets, from_torchdata])
def test_it_resumes_from_its_own_state(tmp_path, capsys, make, workers):
    options = {"data": lambda: make(workers)}
    assert_close(*interrupted(tmp_path, "single", [1, 4, 6], options), 0)
    for epochs in 1, 3:
        resumed = attempt(tmp_path / "epochs", max_epochs=epochs, **options)
    assert_close(resumed[0], attempt(tmp_path / "whole", **options)[0], 0)
    assert "replayed" not in capsys.readouterr().err
