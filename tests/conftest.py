import random

import numpy as np
import pytest
import torch

from abreast.testing import preload

torch.set_num_threads(1)
preload("pytest", "hypothesis.strategies", "torchmetrics", "accelerate", "transformers.models.llama.modeling_llama")
preload("peft", "sklearn.metrics", "sacrebleu", "rouge_score.rouge_scorer")

# Slow tests whose like CI runs on another layout, seed or model. `make test-exhaustive` runs them.
EXHAUSTIVE = {
    "test_optimizers.py::test_the_table_is_true": ["ddp-2", "dp-2", "tensor_parallel-2", "hsdp-4"],
    "test_loader_kinds.py::test_each_kind_trains_as_in_a_for_loop_and_resumes": [
        *("dp-2", "ddp_sharded-2", "tensor_parallel-2", "hsdp-4")
    ],
    "test_features.py::test_the_table_is_true": ["hsdp"],
    "test_conformance.py::test_a_divided_model_matches_a_plain_loop": ["fsdp_x_tensor", "data_x_pipeline"],
    "test_exact.py::test_every_job_has_the_bits_of_one_process": ["1"],
    "test_exact.py::test_any_sizes_on_any_two_layouts": ["4", "5", "6", "7"],
    "test_exact.py::test_300_steps_in_bf16_through_four_layouts_end_with_the_digest_of_one_process": [""],
    "test_finetune_real.py::test_an_exact_run_writes_the_same_file_from_one_rank_and_from_two": [""],
    "test_finetune_real.py::test_the_guide_leads_from_tool_calls_to_a_qlora_model_that_answers": [""],
    "test_gpu.py::test_matches_a_plain_loop_on_the_cpu": ["ddp_sharded", "fsdp_offloaded", "hsdp", "pipeline"],
    "test_gpu.py::test_the_table_of_features_is_true": [
        *("dp", "ddp_sharded", "hsdp", "pipeline", "tensor_parallel", "context", "expert")
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name, _, variant = f"{item.path.name}::{item.name}".removesuffix("]").partition("[")
        if variant in EXHAUSTIVE.get(name, ()):
            item.add_marker("exhaustive")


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
