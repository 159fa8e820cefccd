import pytest

from abreast.strategies import MeshStrategy, PipelineStrategy, Strategy, TensorParallelStrategy
from abreast.testing import CASES, check_conformance
from abreast.testing.tasks import TENSOR_PLAN

# What `dp` cannot keep: each slice draws its own dropout mask, and it refuses data that is already split.
NOT_UNDER_DP = ("dropout_shuffling_and_augmentation", "stream_split_by_user")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("ddp", 3)])
def test_matches_a_plain_loop(strategy, ranks, case):
    check_conformance(strategy, case, ranks)


@pytest.mark.parametrize("case", [case for case in CASES if case not in NOT_UNDER_DP])
def test_dp_matches_a_plain_loop(case):
    check_conformance("dp", case, 3)


DIVIDED = {
    "ddp_sharded": ("ddp_sharded", 2),
    "fsdp": ("fsdp", 2),
    "tensor": (TensorParallelStrategy(TENSOR_PLAN), 2),
    "1f1b": ("pipeline", 2),
    "hsdp": ("hsdp", 4),
    "fsdp_x_tensor": (TensorParallelStrategy(TENSOR_PLAN, size=2, fsdp=True), 4),
    "data_x_pipeline": (PipelineStrategy(stages=2), 4),
}
FURTHER = {
    "gpipe": (PipelineStrategy(["net.blocks.1"], schedule="gpipe"), 2),
    "fsdp_on_3": ("fsdp", 3),
    "data_x_tensor": (TensorParallelStrategy(TENSOR_PLAN, size=2), 4),
    "fsdp_x_pipeline": (PipelineStrategy(stages=2, fsdp=True), 4),
    "pipeline_x_tensor": (MeshStrategy(pipeline_stages=2, tensor_size=2, tensor_plan=TENSOR_PLAN), 4),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", DIVIDED)
def test_a_divided_model_matches_a_plain_loop(layout, case):
    strategy, ranks = DIVIDED[layout]
    check_conformance(strategy, case, ranks)


@pytest.mark.parametrize(
    "case", ["token_weights_with_accumulation_and_clipping", "tied_and_frozen_weights", "branches"]
)
@pytest.mark.parametrize("layout", FURTHER)
@pytest.mark.extended
def test_further_meshes(layout, case):
    strategy, ranks = FURTHER[layout]
    check_conformance(strategy, case, ranks)


class Careless(Strategy):
    """Never shares a gradient."""

    def connect(self, job, settings):
        comm = super().connect(job, settings)
        comm.start_sum = lambda tensor: lambda: None
        return comm


def test_the_suite_catches_a_strategy_that_does_not_reduce():
    with pytest.raises(AssertionError, match="branches: weights"):
        check_conformance(Careless(), "branches", 2)
