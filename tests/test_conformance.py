import pytest

from abreast.strategies import Strategy
from abreast.testing import CASES, check_conformance

# What `dp` cannot keep: each slice draws its own dropout mask, and it refuses data that is already split.
NOT_UNDER_DP = ("dropout_shuffling_and_augmentation", "stream_split_by_user")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("ddp", 3)])
def test_matches_a_plain_loop(strategy, ranks, case):
    check_conformance(strategy, case, ranks)


@pytest.mark.parametrize("case", [case for case in CASES if case not in NOT_UNDER_DP])
def test_dp_matches_a_plain_loop(case):
    check_conformance("dp", case, 3)


class Careless(Strategy):
    """Never shares a gradient."""

    def connect(self, job, settings):
        comm = super().connect(job, settings)
        comm.start_sum = lambda tensor: lambda: None
        return comm


def test_the_suite_catches_a_strategy_that_does_not_reduce():
    with pytest.raises(AssertionError, match="branches: weights"):
        check_conformance(Careless(), "branches", 2)
