"""Once updates are alike, the ranks stop negotiating. A rank that then does something else still gets the right run."""

import pytest
import torch
from support import assert_close, extended, trainer
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.distributed.torch_communicator import DistributedCommunicator
from abreast.parallel.static_schedule import StaticSchedule
from abreast.testing import run_ranks

ROWS, USUAL = 3, (0, 1, 2)
# The blocks that one micro-batch runs, long after the ranks have learnt USUAL. None skips the batch.
DETOURS = [(0, 2), (0, 3, 1, 2), (2, 1, 0), (0, 1, 2, 2, 1), None]


class Routed(abreast.Module):
    def __init__(self, has_norms):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d if has_norms else nn.LayerNorm
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        hidden, route = batch
        if route is None:
            return None
        for number in route:
            hidden = self.blocks[number](hidden)
        return (self.head(hidden) - batch[0][:, :1]).square().mean()

    def batch_weight(self, batch):
        return ROWS

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def batches(updates, size, detours):
    inputs = torch.randn(updates * size, ROWS, 4, generator=torch.Generator().manual_seed(0))
    return [(each, detours.get(place, USUAL)) for place, each in enumerate(inputs)]


def fitted(data, size, has_norms, **options):
    job = trainer(micro_batches_per_step=size, **options)
    job.fit(Routed(has_norms), DataLoader(data, batch_size=None))
    return job.full_state_dict()


def plainly_fitted(data, size):
    model = Routed(False)
    optimizer = model.configure_optimizers()
    for start in range(0, len(data), size):
        losses = [loss for each in data[start : start + size] if (loss := model.training_step(each, 0)) is not None]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
    return model.state_dict()


def take_detours(strategy, has_norms, size=5, accelerator="cpu", alike=3):
    """After `alike` updates, a detour in each place of the next, whose last round has an idle rank."""
    for number, detour in enumerate(DETOURS):
        data = batches(alike + 2, size, {alike * size + (number + 2 * has_norms + 1) % size: detour})
        options = {"strategy": strategy, "accelerator": accelerator} | ({"sync_batchnorm": True} if has_norms else {})
        found = fitted(data, size, has_norms, **options)
        if has_norms:
            # Synchronised statistics depend on the layout, so the measure is a run that always negotiates.
            order, StaticSchedule.order = StaticSchedule.order, []
            expected, StaticSchedule.order = fitted(data, size, has_norms, **options), order
        else:
            expected = plainly_fitted(data, size) if found else {}
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("strategy", "has_norms", "ranks"),
    [("fsdp", False, 2), ("ddp", True, 2), ("fsdp", True, 2), extended("fsdp", True, 3)],
)
def test_a_rank_that_leaves_the_schedule_gets_the_same_run(strategy, has_norms, ranks):
    run_ranks(take_detours, ranks, strategy, has_norms)


def host_messages(strategy, has_norms, size, updates=6):
    """The number in each update."""
    counts, reduce_values = [], DistributedCommunicator.reduce_values

    def counted(self, *args):
        if counts:
            counts[-1] += 1
        return reduce_values(self, *args)

    class Counting(Routed):
        def training_step(self, batch, batch_idx):
            counts.extend([0] * (batch_idx % size == self.global_rank))
            return super().training_step(batch, batch_idx)

    DistributedCommunicator.reduce_values = counted
    job = trainer(strategy=strategy, micro_batches_per_step=size, **({"sync_batchnorm": True} if has_norms else {}))
    job.fit(Counting(has_norms), DataLoader(batches(updates, size, {}), batch_size=None))
    return counts[:-1]


@pytest.mark.parametrize(("strategy", "has_norms", "size"), [("fsdp", False, 5), ("fsdp", True, 2), ("ddp", True, 4)])
def test_an_update_like_the_last_two_sends_one_host_message(strategy, has_norms, size):
    counts = run_ranks(host_messages, 2, strategy, has_norms, size)[0]
    assert (counts[0] > 6, counts[2:]) == (True, [1, 1, 1])


class Talkative(Routed):
    def training_step(self, batch, batch_idx):
        if batch_idx >= self.talks_from:
            torch.distributed.all_reduce(torch.ones(1))
        return super().training_step(batch, batch_idx)


def talk_and_take_a_detour():
    # From the first step, and only once the ranks have a schedule.
    for Talkative.talks_from in 0, 12:
        data = batches(6, 4, {17: (0, 1, 2, 3)})
        (job := trainer(strategy="fsdp", micro_batches_per_step=4)).fit(Talkative(False), DataLoader(data, None))
        if found := job.full_state_dict():
            assert_close(found, plainly_fitted(data, 4))


def test_a_step_with_collectives_of_its_own_keeps_negotiating():
    run_ranks(talk_and_take_a_detour, 2, timeout=60)


def evaluate_with_a_detour():
    data, twin = batches(5, 2, {7: DETOURS[1]}), Routed(False)
    with abreast.Session(strategy="fsdp", accelerator="cpu", logger=False, enable_progress_bar=False) as run:
        model = run.setup_model(Routed(False))
        found = run.predict(DataLoader(data, batch_size=None), lambda batch: model.training_step(batch, 0))
    if found:
        assert_close(found, [twin.training_step(batch, 0).detach() for batch in data])


def test_a_rank_may_leave_the_schedule_of_a_sessions_evaluation():
    run_ranks(evaluate_with_a_detour, 2)
