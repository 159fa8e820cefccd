"""The CUDA path. Tests that need two GPUs skip where there is one."""

import pytest
import torch
from support import Linear, assert_close, plain_fit, recorded_warnings, rows, run, trainer, write
from test_fast_paths import Poisoned, PoisonedSGD, poisoned_by_hand

from abreast.strategies import FSDPStrategy, TensorParallelStrategy
from abreast.testing import CASES, check_conformance
from abreast.testing.tasks import TENSOR_PLAN

pytestmark = pytest.mark.gpu

DIVIDED = [
    ("fsdp", 2),
    (FSDPStrategy(cpu_offload=True), 2),
    (TensorParallelStrategy(TENSOR_PLAN), 2),
    ("pipeline", 2),
    ("hsdp", 4),
]


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("strategy", "ranks"), [("single", 1), ("ddp", 2), ("ddp_sharded", 2), *DIVIDED])
def test_matches_a_plain_loop_on_the_cpu(strategy, ranks, case):
    needs_gpus(ranks)
    check_conformance(strategy, case, ranks, accelerator="cuda", tolerance=1e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_and_the_devices_random_state(precision):
    model, before = Linear(), torch.cuda.get_rng_state()
    trainer(accelerator="cuda", devices=1, precision=precision).fit(model, rows(40, pin_memory=True))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_close(model.cpu().state_dict(), plain_fit(Linear(), rows(40)), 0.2)


@pytest.mark.parametrize(("accelerator", "backend"), [("cuda", "nccl"), ("cpu", "gloo")])
def test_the_back_end_follows_the_device(tmp_path, accelerator, backend):
    needs_gpus(2 if accelerator == "cuda" else 1)
    script = f"""
        import torch.distributed as dist
        from support import Linear, rows, trainer
        trainer(accelerator="{accelerator}", devices=2).fit(Linear(), rows(16))
        assert dist.get_backend() == "{backend}"
    """
    code, output = run(write(tmp_path / "train.py", script), cwd=tmp_path, gpus=True)
    assert code == 0, output


@pytest.mark.parametrize("kind", [Poisoned, PoisonedSGD])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_step_never_waits_for_the_device_and_drops_a_bad_update_there(precision, kind):
    class Watched(kind):
        def on_update_end(self):
            # From after the first step, which makes the optimizer's state, up to the report on the last.
            torch.cuda.set_sync_debug_mode("error" if self.global_step < 10 else "default")

    job = trainer(accelerator="cuda", devices=1, precision=precision, gradient_clip_val=0.5, enable_progress_bar=True)
    try:
        with recorded_warnings() as messages:
            job.fit(model := Watched(), rows(40))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("Dropped the update at step 3" in message for message in messages) == 1
    assert_close(model.cpu().state_dict(), poisoned_by_hand(4, kind), 1e-4 if precision == "32-true" else 0.1)


def test_a_model_split_between_the_gpu_and_the_cpu_trains_where_it_is():
    class Split(Linear):
        def build(self):
            return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 2))

        def loss(self, batch):
            first, second = self.net
            assert batch[0].device == first.weight.device
            return torch.nn.functional.mse_loss(second(first(batch[0]).cpu()), batch[1].cpu())

    model = Split()
    model.net[0].cuda()
    job = trainer(accelerator="cuda")
    job.fit(model, rows(40))
    assert job.is_model_parallel
    assert [layer.weight.device.type for layer in model.net] == ["cuda", "cpu"]
    assert_close(job.full_state_dict(), plain_fit(Split(), rows(40)), 1e-4)
