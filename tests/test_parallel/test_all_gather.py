"""`all_gather` in a model that has not declared it, on three ranks against one process."""

import copy
import socket
import threading
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support import Linear, assert_close, error_of, extended, rows, trainer
from torch import nn

from abreast.callbacks import Callback
from abreast.distributed import attendance
from abreast.distributed.local import LocalCommunicator
from abreast.distributed.store_communicator import SubsetCommunicator
from abreast.distributed.torch_communicator import DistributedCommunicator
from abreast.strategies import DDPStrategy
from abreast.testing import run_ranks

# Each epoch has two full updates of three micro-batches, and one in which the last rank is idle.
TRAIN_ROWS, VALIDATION_ROWS = 31, 7
# For each case: whether the training micro-batch with this step and index gathers.
GATHERS = {
    "at once": lambda step, index: True,
    "late": lambda step, index: step >= 4,
    "idle rank": lambda step, index: step >= 2,
    "some ranks": lambda step, index: step >= 1 and index % 3 != 1,
    "one rank": lambda step, index: index % 3 == 2,
    "unused result": lambda step, index: step >= 2,
}


def contrast(own, everyones):
    return torch.logsumexp(own @ everyones.T, dim=1).mean()


class Head(nn.Module):
    """A submodule that gathers through a function which it is given."""

    def forward(self, own, gather):
        return contrast(own, gather(own))


class Undeclared(Linear):
    def __init__(self, case):
        super().__init__()
        self.case, self.head = case, Head()

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

    def gathers(self, step, index):
        return self.case in GATHERS and GATHERS[self.case](step, index)

    def loss_of(self, own, index, gather):
        if gather is None:
            return own.square().mean()
        if self.ignores_result(index):
            gather(own.detach())
            return own.square().mean()
        return self.head(own, gather)

    def ignores_result(self, index):
        return self.case == "unused result" and index % 3 == 0

    def training_step(self, batch, batch_idx):
        gather = self.all_gather if self.gathers(self.global_step, batch_idx) else None
        return self.loss_of(self.net(batch[0]), batch_idx, gather)

    def validation_step(self, batch, batch_idx):
        own = self.net(batch[0])
        self.log("val_loss", self.loss_of(own, 1, self.all_gather if self.case == "validation" else None))


class Manual(Undeclared):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class WithNorm(Undeclared):
    """The ranks negotiate in each training pass, for a layer whose output is not used."""

    def __init__(self, case):
        super().__init__(case)
        self.norm = nn.SyncBatchNorm(6, affine=False, track_running_stats=False)

    def training_step(self, batch, batch_idx):
        self.norm(batch[0])
        return super().training_step(batch, batch_idx)


class Compiled(Undeclared):
    def training_step(self, batch, batch_idx):
        return torch.compile(super().training_step, backend="eager")(batch, batch_idx)


class GathersInHooks(Callback):
    def __init__(self):
        self.seen = []

    def on_update_end(self, trainer, module):
        self.gather(module, module.case == "hook" and trainer.global_step in (2, 5) and trainer.global_rank > 0)

    def on_fit_end(self, trainer, module):
        self.gather(module, module.case == "last hook" and trainer.global_rank > 0)

    def gather(self, module, is_due):
        if is_due:
            self.seen.append(module.all_gather(torch.tensor([module.global_rank])).tolist())


def plain_run(case):
    model, batches = Undeclared(case), list(enumerate(rows(TRAIN_ROWS)))
    optimizer = model.configure_optimizers()

    def mean_loss(group, gathers):
        own = {index: model.net(batch[0]) for index, batch in group}

        def gather(_):
            return torch.cat([v.detach() if model.ignores_result(i) else v for i, v in own.items() if gathers(i)])

        losses = [len(v) * model.loss_of(v, index, gather if gathers(index) else None) for index, v in own.items()]
        return sum(losses) / sum(map(len, own.values()))

    for step, start in enumerate([0, 3, 6] * 2):
        optimizer.zero_grad()
        mean_loss(batches[start : start + 3], lambda index, step=step: model.gathers(step, index)).backward()
        optimizer.step()
    validation = mean_loss(enumerate(rows(VALIDATION_ROWS)), lambda _: case == "validation")
    return model.state_dict(), validation.item()


def fit_cases(strategy, cases, kind):
    attendance._POLL_SECONDS = 0.02
    results = []
    for case in cases:
        hooks = GathersInHooks()
        job = trainer(strategy=copy.deepcopy(strategy), max_epochs=2, callbacks=[hooks])
        job.fit(kind(case), rows(TRAIN_ROWS), rows(VALIDATION_ROWS))
        results.append((job.full_state_dict(), job.callback_metrics["val_loss"], hooks.seen))
    assert "abreast-attendance" not in [thread.name for thread in threading.enumerate()]
    return results


def check_undeclared_gathers(strategy, cases, kind=Undeclared):
    first, *others = run_ranks(fit_cases, 3, strategy, cases, kind, timeout=60)
    for number, case in enumerate(cases):
        (weights, loss, _), (expected_weights, expected_loss) = first[number], plain_run(case)
        assert_close(weights, expected_weights)
        assert loss == pytest.approx(expected_loss, abs=1e-5), case
        seen = [[1, 2]] * {"hook": 2, "last hook": 1}.get(case, 0)
        assert [results[number][2] for results in others] == [seen, seen], case


@pytest.mark.parametrize(
    ("strategy", "kind", "cases"),
    [
        (DDPStrategy(bucket_cap_mb=1e-5), Undeclared, [*GATHERS, "validation", "hook", "last hook"]),
        ("ddp", Manual, ["late", "idle rank", "some ranks", "validation", "hook"]),
        ("ddp", WithNorm, ["idle rank", "validation", "hook"]),
        ("fsdp", Undeclared, ["idle rank", "some ranks", "validation", "hook"]),
        extended("ddp", Compiled, ["idle rank"]),
    ],
    ids=["ddp", "manual", "batchnorm", "fsdp", "compiled"],
)
def test_an_undeclared_all_gather_works_wherever_it_is_called(strategy, kind, cases):
    check_undeclared_gathers(strategy, cases, kind)


class Counted(Undeclared):
    def on_update_end(self):
        self.counts.append(Counter(self.calls))
        self.calls.clear()


def count_messages():
    calls, counts = [], {}
    for name in "all_reduce", "start_sum", "all_gather_object", "broadcast_object":
        original = getattr(DistributedCommunicator, name)
        setattr(DistributedCommunicator, name, lambda *a, f=original, **k: calls.append(f.__name__) or f(*a, **k))
    for case, declared in ("never", False), ("never", None), ("idle rank", True), ("idle rank", None):
        model = Counted(case)
        model.gathers_across_ranks, model.calls, model.counts = declared, calls, []
        job = trainer(strategy=DDPStrategy(bucket_cap_mb=1e-5), max_epochs=2)
        handle = model.net[0].weight.register_hook(lambda _: calls.extend(["overlap"] * ("start_sum" in calls)))
        job.fit(model, rows(TRAIN_ROWS))
        handle.remove()
        counts[case, declared] = model.counts
    return counts


def test_only_a_model_that_has_gathered_pays_for_it():
    counts = run_ranks(count_messages, 3, timeout=60)[0]
    assert counts["never", None][1:] == counts["never", False][1:]
    assert all(each["overlap"] for each in counts["never", None][1:])
    # The first gather, in the third update, goes through the store. Later ones go as if they had been declared.
    assert counts["idle rank", None][1] == counts["never", False][1]
    assert counts["idle rank", None][4:] == counts["idle rank", True][4:]


class FailsWhileAwaited(Undeclared):
    def training_step(self, batch, batch_idx):
        if self.global_rank:
            self.trainer.barrier()
        return super().training_step(batch, batch_idx)


def fail_while_awaited():
    return error_of(trainer().fit, FailsWhileAwaited("at once"), rows(8))


def test_a_rank_that_waits_for_its_first_gather_learns_of_a_failure():
    assert all("barrier needs all ranks" in message for message in run_ranks(fail_while_awaited, 2, timeout=30))


def test_a_payload_may_be_larger_than_a_tcp_store_allows():
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    tensors = {0: torch.full((3 << 20,), 1.0), 2: torch.full((3 << 20,), 2.0)}

    def reduce(rank):
        comm = LocalCommunicator(torch.device("cpu"))
        comm.topology = type(comm.topology)(rank, 3)
        subset = SubsetCommunicator(comm, [0, 2], server.clone())
        subset.all_reduce(tensors[rank])
        subset.reduce_values([0])

    threads = [threading.Thread(target=reduce, args=(rank,), daemon=True) for rank in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert [tensor.unique().tolist() for tensor in tensors.values()] == [[3.0], [3.0]]
    # Only the last message of each rank is left: its length and one chunk.
    assert server.num_keys() <= 5
