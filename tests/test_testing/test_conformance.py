import pytest
from support import extended

from abreast.strategies import (
    ContextParallelStrategy,
    ExpertParallelStrategy,
    MeshStrategy,
    PipelineStrategy,
    Strategy,
    TensorParallelStrategy,
)
from abreast.testing import CASES, check_conformance
from abreast.testing.tasks import INTERLEAVED_SPLITS, TENSOR_PLAN

# What `dp` cannot keep: each slice draws its own dropout mask, and it refuses data that is already split.
NOT_UNDER_DP = ("dropout_shuffling_and_augmentation", "stream_split_by_user")
BOTH = ("trainer", "session")


@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("ddp", 3)])
def test_matches_a_plain_loop(strategy, ranks):
    check_conformance(strategy, CASES, ranks, through=BOTH)


def test_dp_matches_a_plain_loop():
    check_conformance("dp", [case for case in CASES if case not in NOT_UNDER_DP], 3, through=BOTH)


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("ddp_sharded", 2),
        ("fsdp", 2),
        pytest.param(TensorParallelStrategy(TENSOR_PLAN), 2, id="tensor"),
        ("pipeline", 2),
        # These models have no sequence but in some cases, so it cuts the rows.
        pytest.param(ContextParallelStrategy(sequence_axis=0), 2, id="context"),
        pytest.param(ExpertParallelStrategy("net.blocks"), 2, id="expert"),
        extended(PipelineStrategy(schedule="zero_bubble"), 2, id="zero_bubble"),
        extended(PipelineStrategy(INTERLEAVED_SPLITS, schedule="interleaved"), 2, id="interleaved"),
        extended("hsdp", 4),
        extended(TensorParallelStrategy(TENSOR_PLAN, size=2, fsdp=True), 4, id="fsdp_x_tensor"),
        extended(PipelineStrategy(stages=2), 4, id="data_x_pipeline"),
    ],
)
def test_a_divided_model_matches_a_plain_loop(strategy, ranks):
    check_conformance(strategy, CASES, ranks, through=BOTH)


FURTHER = {
    "gpipe": (PipelineStrategy(["net.blocks.1"], schedule="gpipe"), 2),
    "fsdp_on_3": ("fsdp", 3),
    "data_x_tensor": (TensorParallelStrategy(TENSOR_PLAN, size=2), 4),
    "fsdp_x_pipeline": (PipelineStrategy(stages=2, fsdp=True, schedule="zero_bubble"), 4),
    "fsdp_x_context": (ContextParallelStrategy(size=2, sequence_axis=1, fsdp=True), 4),
    "replicas_x_fsdp_x_expert": (ExpertParallelStrategy("net.blocks", size=2, fsdp=True), 4),
    "pipeline_x_tensor": (MeshStrategy(pipeline_stages=2, tensor_size=2, tensor_plan=TENSOR_PLAN), 4),
}


@pytest.mark.extended
@pytest.mark.parametrize("layout", FURTHER)
def test_further_meshes(layout):
    strategy, ranks = FURTHER[layout]
    cases = "token_weights_with_accumulation_and_clipping", "tied_and_frozen_weights", "branches"
    check_conformance(strategy, cases, ranks)


class Careless(Strategy):
    """Never shares a gradient."""

    def connect(self, job, settings):
        comm = super().connect(job, settings)
        comm.start_sum = lambda tensor: lambda: None
        return comm


def test_the_suite_catches_a_strategy_that_does_not_reduce():
    with pytest.raises(AssertionError, match="branches: weights"):
        check_conformance(Careless(), "branches", 2)
    with pytest.raises(AssertionError, match="branches, through a Session"):
        check_conformance(Careless(), "branches", 2, through="session")


def test_each_case_that_fails_in_one_launch_is_named():
    with pytest.raises(AssertionError, match=r"(?s)branches: weights.*custom_sampler: weights"):
        check_conformance(Careless(), ["branches", "custom_sampler"], 2)
