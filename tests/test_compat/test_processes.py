"""The meaning of the private APIs for loaders, their workers, stacks and the elastic agent."""

import os
import sys
import threading
from contextlib import closing
from multiprocessing import resource_sharer

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler

from abreast._compat import dataloader, frames
from abreast.testing import run_ranks
from abreast.utils.patching import Patches


def test_a_subclass_with_an_iterator_of_its_own_is_told_apart():
    class Plain(DataLoader):
        pass

    class Own(DataLoader):
        def _get_iterator(self):
            return iter("own")

    assert (dataloader.has_stock_iterator(Plain), dataloader.has_stock_iterator(Own)) == (True, False)
    assert list(Own([1])) == list("own")
    assert [dataloader.has_fixed_sample_count(RandomSampler([1, 2], num_samples=n)) for n in (None, 2)] == [False, True]


def test_persistent_workers_can_be_ended_and_replaced():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, timeout=60)
    next(iterator := iter(loader))
    assert iter(loader) is iterator
    (worker,), (feeder,) = dataloader.workers_of(iterator), dataloader.feeder_threads(iterator)
    assert worker.is_alive() and feeder.is_alive()
    joins = []
    with closing(Patches()) as patches:
        patches.wrap(worker, "join", lambda join, timeout=None: joins.append(join(timeout)))
        dataloader.shut_down_workers(iterator)
    feeder.join(10)
    assert joins and not worker.is_alive() and not feeder.is_alive()
    dataloader.forget_iterator(loader)
    assert len(list(loader)) == 4
    dataloader.shut_down_workers(iter(loader))
    assert dataloader.workers_of(iter(DataLoader([1]))) == dataloader.workers_of(None) == []


def test_a_traceback_shows_the_iterator_that_was_fetching():
    with pytest.raises(ZeroDivisionError) as caught:
        next(iterator := iter(DataLoader([1], collate_fn=lambda _: 1 / 0)))
    assert dataloader.iterators_waited_on(caught.tb) == [iterator]


def test_the_first_shared_descriptor_opens_the_socket():
    starts = []
    resource_sharer.stop()
    with closing(Patches()) as patches, open(os.devnull) as file:
        dataloader.wrap_socket_creation(patches.wrap, lambda start: starts.append(start()))
        for _ in range(2):
            os.close(resource_sharer.DupFd(file.fileno()).detach())
    resource_sharer.stop()
    assert len(starts) == 1


def test_frames_are_found_by_depth_and_by_thread():
    assert frames.caller(0).f_code.co_name == "test_frames_are_found_by_depth_and_by_thread"
    assert (lambda: frames.caller(1))() is frames.caller(0) is frames.frames_by_thread()[threading.get_ident()]


def test_the_files_of_torch_that_mark_long_tasks_exist():
    torch_folder = os.path.dirname(os.path.dirname(dist.__file__))
    files = [pattern for pattern in frames.LONG_TASK_FRAMES["compiling"] if pattern.startswith("_")]
    assert [name for name in files if not os.path.exists(os.path.join(torch_folder, name))] == []


def agents_hooks():
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    from abreast._compat.elastic import HookedAgent
    from abreast.launch.agent import _OneNode

    calls = []

    class Agent(HookedAgent):
        def before_start(self, group):
            calls.append("start")

        def after_start(self, pids):
            calls.append(len(pids))

        def after_stop(self):
            calls.append("stop")

        def before_poll(self):
            calls.extend(["poll"] * (calls[-1] != "poll"))

        def on_failure(self, group, result):
            calls.append(f"{self.restarts_left} left")
            if self.restarts_left == 4:
                self.forbid_restarts()

    spec = WorkerSpec(
        "rank", 2, _OneNode(), entrypoint=sys.executable, args=("-Sc", "raise SystemExit(3)"), max_restarts=5
    )
    return Agent(spec, DefaultLogsSpecs(os.devnull)).run().is_failed(), calls


def test_the_elastic_agent_calls_its_hooks_and_heeds_a_ban_on_restarts():
    ((has_failed, calls),) = run_ranks(agents_hooks, 1, timeout=30)
    assert has_failed
    assert calls[:9] == ["start", 2, "poll", "5 left", "stop", "start", 2, "poll", "4 left"]
    assert "start" not in calls[9:]
