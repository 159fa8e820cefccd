import random

import numpy as np
import pytest
import torch

from abreast.testing import preload

torch.set_num_threads(1)
preload("pytest", "hypothesis.strategies", "torchmetrics", "accelerate", "transformers.models.llama.modeling_llama")
preload("peft", "sklearn.metrics", "sacrebleu", "rouge_score.rouge_scorer")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seeded():
    # Each process starts from another state, and each test would find what the one before it has left.
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


# The slowest variants of tests whose other variants stay in `make test`, by parts of their ids.
EXTENDED = (
    *("[hsdp", "[fsdp_x_tensor", "[data_x_pipeline", "strategy2-4", "strategy6-4", "seq2seq-fsdp", "idle_ranks[ddp-4"),
    *(f"table_is_true[{name}" for name in ("tensor_parallel", "pipeline", "ddp_sharded")),
    *(f"weights_of_one_process[{name}" for name in ("strategy3-2", "strategy4-3", "pipeline-2")),
    *(f"with_one_report[{fault}" for fault in ("frozen", "loader", "collective")),
    *("[rank_zero_raises_while", "[one_raises_while", "[one_exits", "[rank_zero_is_killed", "[all_raise"),
    *("[group, repeatedly", "[group-2-130", "[rank 1-10", "[supervisor-", "quits_at_once[2"),
    *("a_short_soak", "signal_kills_torchrun", "fork_server_outl", "rank_zero_exits_last"),
)


def pytest_itemcollected(item):
    if any(part in item.name for part in EXTENDED):
        item.add_marker(pytest.mark.extended)
