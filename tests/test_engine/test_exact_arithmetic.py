"""The arithmetic behind `exact=True`, on drawn sizes and values."""

import itertools
import math
import random
from fractions import Fraction

import pytest
import torch

from abreast.distributed.local import LocalCommunicator
from abreast.distributed.ordered_sum import RoundSum
from abreast.engine.exact.kernels import ExactKernels
from abreast.engine.exact.norm import exact_norm
from abreast.metrics.exact import ExactAccumulator
from abreast.strategies import Communicator, Settings, Strategy
from abreast.testing import run_ranks

CPU = torch.device("cpu")


def norm_of(parts):
    return exact_norm(list(parts), LocalCommunicator(CPU), CPU).item()


def cut(tensor, draw):
    bounds = sorted(draw.randint(0, len(tensor)) for _ in range(draw.randint(1, 5)))
    return [tensor[start:stop] for start, stop in itertools.pairwise([0, *bounds, len(tensor)])]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_norm_is_accurate_and_the_same_however_the_values_are_cut(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float64])
    values = (torch.randn(draw.choice([1, 77, 300_001])) ** 3 * 10 ** draw.uniform(-25, 12)).to(dtype)
    assert norm_of([values]) == norm_of(cut(values, draw)[::-1])
    assert norm_of([values]) == pytest.approx(values.double().norm().item(), rel=1e-7, abs=0)


def test_the_norm_of_odd_values():
    assert (norm_of([]), norm_of([torch.zeros(3)]), norm_of([torch.tensor(3 + 4j)])) == (0, 0, 5)
    assert norm_of([torch.full((3 << 22,), 1.5)]) == math.sqrt(2.25 * (3 << 22))
    assert [norm_of([torch.ones(2), torch.tensor([bad])]) for bad in (math.nan, -math.inf)] == [math.inf] * 2


def pointwise_step(weight, other):
    weight.lerp_(other, 0.3).add_(other, alpha=0.37).addcdiv_(other, other.abs().sqrt() + 1, value=0.01)
    torch._foreach_addcmul_([weight], torch._foreach_sigmoid([other]), [other], value=0.7)


@pytest.mark.parametrize("seed", range(12))
def test_pointwise_operators_give_a_value_the_same_bits_in_any_shard(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    whole, other = torch.randn(2, draw.choice([131, 70_001, 250_007])).to(draw.choice([torch.float32, torch.bfloat16]))
    sharded, plain = whole.clone(), whole.clone()
    pointwise_step(plain, other)
    torch.set_num_threads(1 + seed % 3)
    try:
        with ExactKernels():
            pointwise_step(whole, other)
            for shards in zip(cut(sharded, random.Random(seed)), cut(other, random.Random(seed)), strict=True):
                pointwise_step(*shards)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(whole, sharded)
    torch.testing.assert_close(whole, plain, rtol=0.05, atol=0.05 if whole.dtype == torch.bfloat16 else 1e-6)


def terms_of(seed):
    generator, draw = torch.Generator().manual_seed(seed), random.Random(seed)
    size, dtype = draw.randint(1, 50), draw.choice([torch.float32, torch.bfloat16])
    terms = [
        torch.randn(size, generator=generator).mul(10 ** draw.uniform(-3, 3)).to(dtype)
        for _ in range(draw.randint(1, 9))
    ]
    for term in terms:
        term[0] = -0.0
    return terms


def ordered_sums(with_defaults):
    strategy = Strategy()
    comm = strategy.connect(strategy.locate(Settings(), None), Settings())
    for name in ("start_all_to_all", "start_all_gather") if with_defaults else ():
        setattr(comm, name, getattr(Communicator, name).__get__(comm))
    rank, ranks, totals = comm.topology.rank, comm.topology.world_size, []
    for terms in map(terms_of, range(20)):
        total = RoundSum(comm, terms[0], ordered=True)
        for start in range(0, len(terms), ranks):
            total.add(terms[start + rank] if start + rank < len(terms) else None)
        totals.append(bits(total.total()))
    return totals


@pytest.mark.parametrize(("ranks", "with_defaults"), [(3, False), (2, True)])
def test_an_ordered_sum_is_that_of_a_plain_loop_down_to_the_sign_of_zero(ranks, with_defaults):
    expected = [bits(sum(terms[1:], terms[0])) for terms in map(terms_of, range(20))]
    assert run_ranks(ordered_sums, ranks, with_defaults) == [expected] * ranks


@pytest.mark.parametrize("seed", range(10))
def test_a_logged_mean_is_rounded_once(seed):
    draw = random.Random(seed)
    pairs = [(draw.gauss(0, 1) * 10 ** draw.uniform(-9, 9), draw.random()) for _ in range(30)]
    accumulator = ExactAccumulator("mean")
    for pair in pairs:
        accumulator.add(*pair)
    total, weight = sum(Fraction(v) * Fraction(w) for v, w in pairs), sum(Fraction(w) for _, w in pairs)
    assert accumulator.value == float(total / weight)
    accumulator.add(math.nan, 1.0)
    assert math.isnan(accumulator.value)
