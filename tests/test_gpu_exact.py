"""`exact=True`, `across_batch` and running statistics on CUDA."""

import pytest
import torch
from exact_jobs import Language, Normalised, tokens, with_optimizer
from support import trainer
from test_engine.test_running_statistics import check_statistics
from test_session.test_across_batch import check_models
from test_session.test_exact import QUICK, check_a_moved_run, check_jobs

from abreast.callbacks import Callback
from abreast.testing import run_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_the_jobs_have_the_bits_of_one_process(tmp_path):
    names = [*QUICK, "16-mixed", "bf16-true", "SGD", "Muon", "averaged", "reentrant", "recomputed", "torchmetrics"]
    check_jobs(names, [("ddp", 2), ("fsdp", 3)], tmp_path, "cuda")


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_a_run_through_four_layouts_ends_with_the_digest_of_one_process(tmp_path):
    check_a_moved_run(tmp_path, 300, "cuda")


class ForbidsWaiting(Callback):
    def on_update_end(self, trainer, module):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step < 4 else "default")


def steps_with_waiting_forbidden(strategy):
    steps = []
    for kind in Language, Normalised, with_optimizer(lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)):
        options = {"precision": "16-mixed", "micro_batches_per_step": 3, "gradient_clip_val": 0.5, "max_steps": 4}
        job = trainer(accelerator="cuda", strategy=strategy, exact=True, callbacks=[ForbidsWaiting()], **options)
        module = kind()
        if kind is Normalised:
            # With no momentum, torch's own layer waits for its count of batches.
            module.norms[1].momentum = 0.2
        job.fit(module, tokens(67))
        steps.append(job.global_step)
    return steps


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), pytest.param("fsdp", 2, marks=pytest.mark.extended)])
def test_an_exact_step_never_waits_for_the_device(strategy, ranks):
    assert run_ranks(steps_with_waiting_forbidden, ranks, strategy, on_gpus=True, timeout=240) == [[4] * 3] * ranks


@pytest.mark.extended
@pytest.mark.parametrize(("strategy", "exact"), [("ddp", False), ("fsdp", True)])
def test_across_batch_and_running_statistics_match_a_plain_loop(strategy, exact):
    check_models(strategy, 2, accelerator="cuda", exact=exact)
    check_statistics(strategy, 2, accelerator="cuda", exact=exact)
