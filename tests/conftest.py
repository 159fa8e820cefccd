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
