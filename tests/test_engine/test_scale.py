import importlib
import sys

import pytest
from support import ROOT, Linear, assert_close, plain_fit, rows, trainer

from abreast.engine import zero1 as zero
from abreast.testing import run_ranks


def counts(strategy, ranks):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    found = importlib.import_module("scale").count(strategy, ranks)
    return found.step, found.checkpoint


@pytest.mark.extended
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_on_1024_ranks_has_the_messages_and_bytes_of_one_on_8(strategy):
    (few_step, few_save), (many_step, many_save) = (run_ranks(counts, 1, strategy, n)[0] for n in (8, 1024))
    assert few_step == many_step
    assert few_step[1] >= 4 * 4 * 1024 * 1025
    assert few_save[0] == many_save[0]


def fit_as_with_many_owners():
    zero._MOST_BROADCASTS = 1
    trainer(strategy="ddp_sharded", global_batch_size=8).fit(model := Linear(), rows(37))
    return model.state_dict()


def test_a_sharded_optimizers_owners_can_share_their_weights_in_one_message():
    for weights in run_ranks(fit_as_with_many_owners, 3):
        assert_close(weights, plain_fit(Linear(), rows(37, 8)))
