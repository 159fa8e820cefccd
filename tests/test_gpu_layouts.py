"""Context and expert parallelism and the static schedule on CUDA, with transformers' own attention and experts."""

import pytest
from sequence_models import Causal, check_against_a_plain_loop
from test_parallel.test_static_schedule import take_detours

from abreast.strategies import ContextParallelStrategy, ExpertParallelStrategy
from abreast.testing import run_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.extended]


def models_match():
    for strategy in "context", ContextParallelStrategy(fsdp=True):
        check_against_a_plain_loop(Causal("llama"), strategy, accelerator="cuda")
    mixture = Causal("mixtral", experts_implementation="eager")
    check_against_a_plain_loop(mixture, ExpertParallelStrategy(fsdp=True), accelerator="cuda")


def test_a_split_sequence_and_spread_experts():
    run_ranks(models_match, 2, on_gpus=True, timeout=240)


def test_a_rank_that_leaves_the_static_schedule():
    run_ranks(take_detours, 2, "fsdp", True, 5, "cuda", on_gpus=True, timeout=240)
