"""The simulated device catches the mistakes that it is there for, in Abreast's own code and in plain torch."""

import pytest
import simulated_cuda
import torch
from support import Linear, rows, trainer
from test_engine.test_fast_paths import Poisoned
from test_gpu import fit_momentum_encoders, fit_with_waiting_forbidden, on_gpus

from abreast.engine import torch_engine as engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not simulated_cuda.is_active(), reason="tests the simulated device")]


def without_wait_stream():
    torch.cuda.Stream.wait_stream = lambda self, stream: None
    trainer(accelerator="cuda", devices=1).fit(Linear(), rows(8))


def test_a_removed_wait_stream_is_a_race():
    with pytest.raises(AssertionError, match="Stream race"):
        on_gpus(without_wait_stream, 1)


def without_waiting_for_shard_writes():
    from abreast.parallel.fsdp.weight_writes import WeightWrites

    WeightWrites._wait_for_shard_writes = lambda self, group, unshard, *args: unshard(*args)
    fit_momentum_encoders()


def test_a_gather_that_does_not_wait_for_a_write_is_a_race():
    with pytest.raises(AssertionError, match="Stream race"):
        on_gpus(without_waiting_for_shard_writes, 2)


def judging_on_the_host():
    engine._RUN_BEHIND_THE_HOST = ()
    fit_with_waiting_forbidden("single", Poisoned, "32-true")


def test_a_host_wait_is_seen():
    with pytest.raises(AssertionError, match="synchronizing CUDA operation"):
        on_gpus(judging_on_the_host, 1)


def test_a_batch_that_is_left_on_the_host_is_refused(monkeypatch):
    monkeypatch.setattr(engine.TorchEngine, "prepare_batch", lambda self, batch: batch)
    with pytest.raises(RuntimeError, match="same device"):
        trainer(accelerator="cuda", devices=1).fit(Linear(), rows(8))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_two_gpus_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_a_copy_that_does_not_block_has_not_arrived_until_the_host_waits():
    copy = torch.zeros(2, pin_memory=True).copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1]
