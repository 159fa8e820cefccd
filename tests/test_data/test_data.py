"""Which rank gets which samples, and with which noise."""

import contextlib
import io
import itertools
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Linear, assert_close, error_of, plain_fit, recorded_warnings, rows, trainer
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

import abreast
from abreast.config import Topology
from abreast.data import same_on_all_ranks, split_by_user
from abreast.data.direct import direct_order
from abreast.data.sharded_loader import round_robin
from abreast.data.slices import join_slices, slice_bounds
from abreast.testing import run_ranks
from abreast.testing.data import Rows, Stream
from abreast.utils.nested import moved
from abreast.utils.samples import count_samples

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def train_on(make_loader, options=None):
    """What this rank trained on, and what it told the user."""
    model, run = Linear(), trainer(**options or {})
    with contextlib.redirect_stderr(io.StringIO()) as said:
        run.fit(model, make_loader(run.global_rank, run.world_size))
    return model.seen, said.getvalue()


def refusal(make_loader, options=None):
    return error_of(train_on, make_loader, options)


def numbers(results):
    return sorted(row for seen, _ in results for _, batch in seen for row in batch)


def plain(rank, ranks):
    return rows(9, batch_size=1)


def test_the_ith_micro_batch_of_an_update_goes_to_rank_i_mod_n():
    results = run_ranks(train_on, 3, plain, {"global_batch_size": 4})
    assert [[index for index, _ in seen] for seen, _ in results] == [[0, 3, 4, 7, 8], [1, 5], [2, 6]]
    assert "global batch 4 = 1 × 4 micro-batches over 3 ranks | 3 steps" in results[0][1]
    assert results[1][1] == ""


@quick
@given(count=st.integers(1, 40), ranks=st.integers(1, 9))
def test_dealing_gives_all_ranks_as_many_slots_and_loses_nothing(count, ranks):
    topologies = [Topology(data_rank=rank, data_size=ranks) for rank in range(ranks)]
    updates = [round_robin(list(range(count))[t.data_rank :: ranks], count, t) for t in topologies]
    in_turn = [item for slots in zip(*(u.slots for u in updates), strict=True) for item in slots if item is not None]
    assert in_turn == list(range(count))
    assert {update.donor_rank for update in updates} == {None if all(u.micro_batches for u in updates) else 0}


@quick
@given(size=st.integers(1, 200), parts=st.integers(1, 16))
def test_slices_are_even_and_cover_the_batch(size, parts):
    pieces = [torch.arange(size)[slice_bounds(size, part, parts)] for part in range(parts)]
    sizes = [len(piece) for piece in pieces]
    assert max(sizes) - min(sizes) <= 1
    assert join_slices(pieces, sizes).tolist() == list(range(size))


class Counting(Rows):
    reads = 0

    def __getitem__(self, row):
        Counting.reads += 1
        return super().__getitem__(row)


def count_reads():
    trainer().fit(Linear(), DataLoader(Counting(40), batch_size=2))
    return Counting.reads


def test_a_rank_loads_only_its_share_and_one_batch_to_compare():
    assert run_ranks(count_reads, 2) == [22, 22]


def test_shuffling_depends_on_seed_and_epoch_alone():
    def orders(seed):
        torch.seed()
        seen, _ = train_on(lambda *_: rows(16, batch_size=16, shuffle=True), {"seed": seed, "max_epochs": 2})
        return [batch for _, batch in seen]

    assert orders(1) == orders(1) != orders(2)
    assert orders(1)[0] != orders(1)[1]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_users_generator_shuffles_as_in_a_plain_loop(workers):
    def make(*_):
        return rows(10, shuffle=True, generator=torch.Generator().manual_seed(7), **workers)

    loader = make()
    seen, _ = train_on(make, {"max_epochs": 3})
    assert [batch for _, batch in seen] == [batch[2].tolist() for _ in range(3) for batch in loader]


class Lazy:
    """Draws each index from the global generators when it is asked for, and never ends."""

    def __iter__(self):
        return ((random.randrange(20) + np.random.randint(20)) % 20 for _ in itertools.count())


def endless(*_):
    return DataLoader(Rows(20), batch_size=2, sampler=Lazy())


def weighted(*_):
    return DataLoader(Rows(20), batch_size=2, sampler=WeightedRandomSampler(range(20), 300))


@pytest.mark.parametrize("make", [endless, weighted])
def test_random_samplers_give_one_sequence_on_any_number_of_ranks(make):
    options = {"global_batch_size": 4, "max_steps": 70}
    alone, _ = train_on(make, options)
    assert sorted(item for seen, _ in run_ranks(train_on, 3, make, options) for item in seen) == alone


class Private:
    def __len__(self):
        return 20

    def __iter__(self):
        return iter(np.random.default_rng().permutation(20).tolist())


def private_order(*_):
    return DataLoader(Rows(20), batch_size=2, sampler=Private())


def test_a_sampler_with_its_own_generator_follows_rank_zero():
    results = run_ranks(train_on, 3, private_order, {"max_epochs": 2})
    assert numbers(results) == sorted([*range(20)] * 2)
    assert results[0][1].count("All follow rank 0's") == 1


def distributed_sampler(rank, ranks):
    return DataLoader(Rows(12), batch_size=2, sampler=DistributedSampler(Rows(12)))


def own_sampler(rank, ranks):
    return DataLoader(Rows(12), batch_size=2, sampler=range(rank, 12, ranks))


def own_subset(rank, ranks):
    return split_by_user(DataLoader(Subset(Rows(12), range(rank, 12, ranks)), batch_size=2))


def own_stream(rank, ranks):
    return DataLoader(Stream(12, range(12) if rank else range(0)), batch_size=2)


def own_generator(rank, ranks):
    return (batch for batch in DataLoader(Stream(12, range(rank, 12, ranks)), batch_size=2))


@pytest.mark.parametrize("make", [distributed_sampler, own_sampler, own_subset, own_stream, own_generator])
@pytest.mark.parametrize("per_step", [1, 3])
def test_data_that_the_user_split_is_not_split_again(make, per_step):
    results = run_ranks(train_on, 2, make, {"micro_batches_per_step": per_step})
    assert numbers(results) == list(range(12))
    assert "already split by rank" in results[0][1]


def test_a_distributed_sampler_is_told_the_epoch():
    seen, _ = run_ranks(train_on, 2, distributed_sampler, {"max_epochs": 2})[0]
    assert seen[:3] != seen[3:]


def padded_sampler():
    with recorded_warnings() as messages:
        train_on(lambda *_: DataLoader(Rows(7), sampler=DistributedSampler(Rows(7))))
    return messages


def test_padding_by_a_distributed_sampler_is_pointed_out():
    assert "repeats 1 sample(s)" in run_ranks(padded_sampler, 2)[0][0]


def shared_generator(rank, ranks):
    return (batch for batch in rows(22, batch_size=2))


def declared_split(rank, ranks):
    return split_by_user(DataLoader(Stream(6), batch_size=2))


def declared_same(rank, ranks):
    source = Stream(6)
    source._source.inputs += rank
    return same_on_all_ranks(DataLoader(source, batch_size=2))


@pytest.mark.parametrize(
    ("make", "expected", "verdict"),
    [
        (shared_generator, range(22), "the same on all ranks"),
        (declared_split, sorted([*range(6)] * 2), "already split by rank"),
        (declared_same, range(6), "the same on all ranks"),
    ],
)
def test_streams_are_detected_or_declared(make, expected, verdict):
    results = run_ranks(train_on, 2, make)
    assert numbers(results) == list(expected)
    assert verdict in results[0][1]


def shorter_on_one_rank(rank, ranks):
    return DataLoader(Stream(40, range(40 - 10 * rank)), batch_size=2)


def parting_later(rank, ranks):
    return DataLoader(Stream(60, [*range(10), *range(10 + rank, 60, 2)]), batch_size=2)


@pytest.mark.parametrize(("make", "evidence"), [(shorter_on_one_rank, "ended earlier"), (parting_later, "differ at")])
def test_a_stream_that_only_began_alike_is_an_error_and_not_a_hang(make, evidence):
    for message in run_ranks(refusal, 2, make):
        assert evidence in message
        assert "split_by_user" in message


def unseeded_split(*_):
    return DataLoader(random_split(Rows(40), [30, 10])[0], batch_size=2)


def unseeded_split_with_sampler(*_):
    dataset = random_split(Rows(40), [30, 10])[0]
    return DataLoader(dataset, sampler=DistributedSampler(dataset))


def unseeded_permutation(*_):
    order, source = torch.randperm(40)[:30], Rows(40)
    return DataLoader(TensorDataset(source.inputs[order], source.targets[order], torch.arange(30)), 4, num_workers=1)


def other_length(rank, ranks):
    return rows(8 + rank)


@pytest.mark.parametrize(
    ("make", "evidence"),
    [
        (unseeded_split, "random_split"),
        (unseeded_split_with_sampler, "random_split"),
        (unseeded_permutation, "different samples"),
        (other_length, "rank 0 has 8 items and rank 1 has 9"),
    ],
)
def test_data_that_differs_between_ranks_is_refused(make, evidence):
    assert all(evidence in message for message in run_ranks(refusal, 2, make))


class OwnNoise(Rows):
    def __getitem__(self, row):
        inputs, targets, row = super().__getitem__(row)
        return inputs + np.random.default_rng().random(), targets, row


def own_noise_and_rounding(rank, ranks):
    dataset = OwnNoise(12)
    dataset.targets *= 1 + 2e-7 * rank
    return DataLoader(dataset, batch_size=2)


def test_private_noise_and_rounding_are_not_taken_for_other_data():
    assert numbers(run_ranks(train_on, 2, own_noise_and_rounding)) == list(range(12))


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


class Draws(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return draws()


class StreamOfDraws(IterableDataset):
    def __init__(self, tag=0):
        self.tag = tag

    def __iter__(self):
        worker = get_worker_info()
        for _ in range(6 // (worker.num_workers if worker else 1)):
            yield (*draws(), self.tag)


class Drawing(Linear):
    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, tuple(batch[:3]), draws()))


def noise(kind, workers):
    model, run = Drawing(), trainer(max_epochs=2, seed=3)
    dataset = {"indexed": Draws(), "stream": StreamOfDraws(), "split": StreamOfDraws(run.global_rank)}[kind]
    run.fit(model, DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0))
    return model.seen


def all_distinct(records):
    values = [round(value, 7) for _, _, loaded, stepped in records for value in (*loaded, *stepped)]
    return len(set(values)) == len(values)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_noise_differs_between_micro_batches_and_ignores_ranks_and_workers(kind):
    alone = noise(kind, 0)
    assert len(alone) == 12
    assert all_distinct(alone)
    assert sorted(itertools.chain(*run_ranks(noise, 3, kind, 2))) == alone


def test_the_data_rank_joins_the_seed_of_split_data():
    without_workers = run_ranks(noise, 2, "split", 0)
    assert all_distinct(itertools.chain(*without_workers))
    assert run_ranks(noise, 2, "split", 2) == without_workers


def default_seed():
    run = trainer(seed=None)
    own = torch.initial_seed()
    run.fit(Linear(), rows(4))
    return own, run.seed


def test_the_seed_defaults_to_rank_zeros():
    (own, first), (other, second) = run_ranks(default_seed, 2)
    assert own == first == second != other


class NeedsWorkerInit(Rows):
    def __getitem__(self, row):
        assert self.opened
        return super().__getitem__(row)


def open_dataset(_):
    get_worker_info().dataset.opened = True


def initialised_in_workers(*_):
    return DataLoader(NeedsWorkerInit(8), batch_size=2, num_workers=1, worker_init_fn=open_dataset)


def test_worker_init_fn_sees_the_users_dataset():
    assert numbers(run_ranks(train_on, 2, initialised_in_workers)) == list(range(8))


def test_a_generator_that_runs_dry_ends_the_fit_with_a_warning():
    run = trainer(max_epochs=3)
    with pytest.warns(abreast.AbreastWarning, match="no batches in epoch 1"):
        run.fit(Linear(), iter(rows(8)))
    assert run.global_step == 2


Pair = namedtuple("Pair", "inputs names")


@dataclass(frozen=True)
class Record:
    pair: Pair
    extra: dict


@pytest.mark.parametrize(
    ("batch", "collated", "count"),
    [
        ([torch.zeros(5, 3), torch.zeros(5)], None, 5),
        ({"scale": torch.tensor(2.0), "x": {"y": np.zeros((5, 2))}}, None, 5),
        (Record(Pair(torch.zeros(5), list("abcde")), {}), None, 5),
        (["a", "b", "c"], None, 3),
        ([torch.zeros(7), torch.zeros(2), torch.zeros(4)], None, 3),
        ([torch.zeros(7), torch.zeros(7), torch.zeros(7)], 3, 3),
        (pack_sequence([torch.zeros(4), torch.zeros(2)]), None, 2),
        (torch.zeros(9, 4), 4, 4),
        ((torch.zeros(31), torch.zeros(5), torch.zeros(4, 2)), 4, 4),
        ([torch.zeros(3, 6), torch.zeros(3)], 4, 3),
        ([(torch.zeros(6), 1)] * 4, 4, 4),
        ((torch.zeros(9, 1), torch.zeros(9, 1)), 1, 1),
        ([torch.zeros(3, 4), torch.zeros(3)], 4, 3),
        (object(), 4, 4),
    ],
)
def test_counting_samples(batch, collated, count):
    assert count_samples(batch, collated) == count


def test_nested_batches_keep_their_shape_when_moved():
    batch = Record(
        Pair(torch.zeros(2), ["a", "b"]), {"ids": (torch.arange(2),), "packed": pack_sequence([torch.ones(2)])}
    )
    result = moved(batch, torch.device("cpu"), torch.float64)
    assert (result.pair.inputs.dtype, result.pair.names) == (torch.float64, ["a", "b"])
    assert result.extra["ids"] is batch.extra["ids"]
    assert result.extra["packed"].data.dtype == torch.float64
    assert batch.pair.inputs.dtype == torch.float32


def ragged(samples):
    return {
        "tokens": [inputs.repeat(1 + row % 3, 1) for inputs, _, row in samples],
        "meta": Pair(torch.stack([targets for _, targets, _ in samples]), [f"row {row}" for *_, row in samples]),
    }


class Ragged(Linear):
    def outputs(self, batch):
        return torch.stack([self.net(tokens).mean(0) for tokens in batch["tokens"]])

    def loss(self, batch):
        return (self.outputs(batch) - batch["meta"].inputs).square().mean()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch)}

    def predict_step(self, batch):
        return {"outputs": self.outputs(batch), "names": batch["meta"].names}


def ragged_run(strategy):
    model, run = Ragged(), trainer(strategy=strategy, global_batch_size=8)
    run.fit(model, rows(21, collate_fn=ragged))
    return model.state_dict(), run.predict(model, rows(9, collate_fn=ragged))


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_nested_and_ragged_batches(strategy):
    twin = Ragged()
    expected = plain_fit(twin, rows(21, batch_size=8, collate_fn=ragged))
    for weights, predictions in run_ranks(ragged_run, 2, strategy):
        assert_close(weights, expected)
        for output, batch in zip(predictions, rows(9, collate_fn=ragged), strict=True):
            assert output["names"] == batch["meta"].names
            assert_close(output["outputs"], twin.outputs(batch))


def sevens(*_):
    return rows(9, batch_size=7)


def test_dp_cuts_each_batch_and_runs_a_small_one_whole():
    results = run_ranks(train_on, 3, sevens, {"strategy": "dp"})
    assert [seen for seen, _ in results] == [[(0, [0, 1, 2]), (1, [7, 8])], [(0, [3, 4])], [(0, [5, 6])]]


def test_dp_refuses_data_that_is_already_split():
    assert "strategy='ddp'" in run_ranks(refusal, 2, own_stream, {"strategy": "dp"})[0]


class WithCursor(IterableDataset):
    """Can be read once, keeps its place out of sight, and draws noise."""

    def __init__(self, numbers):
        self.left = list(numbers)

    def __iter__(self):
        while self.left:
            yield torch.randn(6), torch.zeros(2), self.left.pop(0)


def read_once(rank, ranks):
    return DataLoader(WithCursor(range(rank, 24, ranks)), batch_size=2)


def test_detection_loses_nothing_of_a_stream_that_cannot_start_again():
    assert numbers(run_ranks(train_on, 3, read_once)) == list(range(24))


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def unseeded_split_in_a_subclass(*_):
    return OwnIteration(random_split(Rows(40), [30, 10])[0], batch_size=2)


def held_out_by_an_unseeded_sampler(rank, ranks):
    return DataLoader(Rows(100), sampler=range(10 * rank, 10 * rank + 10))


@pytest.mark.parametrize("make", [unseeded_split_in_a_subclass, held_out_by_an_unseeded_sampler])
def test_an_unseeded_split_is_not_taken_for_a_split_by_rank(make):
    assert all("differs between ranks" in message for message in run_ranks(refusal, 2, make))


def test_validation_data_that_has_run_dry_is_pointed_out():
    with pytest.warns(abreast.AbreastWarning, match="validation loader gave no batches"):
        trainer(max_epochs=2).fit(Linear(), rows(8), iter(rows(8)))


class Downloading(abreast.DataModule):
    def prepare_data(self):
        with open("downloaded", "x") as file:
            file.write("8")

    def setup(self, stage):
        with open("downloaded") as file:
            self.loader = DataLoader(random_split(Rows(20), [int(file.read()), 12])[0])

    def train_dataloader(self):
        return self.loader


def from_a_data_module(*_):
    return Downloading()


def test_a_data_module_is_prepared_once_and_set_up_under_the_seed():
    assert len(set(numbers(run_ranks(train_on, 2, from_a_data_module)))) == 8


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 300), st.integers(1, 9), st.booleans(), st.booleans())
def test_batches_by_number_are_those_that_the_sampler_gives(count, batch_size, shuffle, drop_last):
    sampler = DataLoader(range(count), batch_size, shuffle, drop_last=drop_last).batch_sampler
    torch.manual_seed(count)
    direct = direct_order(sampler)
    torch.manual_seed(count)
    assert [direct[index] for index in range(len(direct))] == list(sampler)
