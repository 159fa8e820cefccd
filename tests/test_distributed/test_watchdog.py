"""Jobs that hang, and jobs that are only slow."""

import importlib
import re
import sys
import time

import pytest
import torch
from support import Linear, error_of, extended, recorded_warnings, rows, run, trainer, write

from abreast.checkpoint.folder import Folder
from abreast.testing import run_ranks

SCRIPT = """
    import os, signal, sys, time, torch
    from torch.utils.data import DataLoader
    from support import Linear, Rows, trainer

    fault, devices = sys.argv[1], int(sys.argv[2])

    class Data(Rows):
        def __getitem__(self, row):
            if fault == "loader" and row == 20:
                time.sleep(1000)
            return super().__getitem__(row)

    class Task(Linear):
        def training_step(self, batch, batch_idx):
            if self.global_step == 2 and self.global_rank == (fault != "frozen"):
                if fault == "step":
                    time.sleep(1000)
                if fault == "collective":
                    torch.distributed.all_reduce(torch.ones(1))
                if fault == "frozen":
                    os.kill(os.getpid(), signal.SIGSTOP)
            return super().training_step(batch, batch_idx)

    trainer(devices=devices, hang_timeout=2).fit(Task(), DataLoader(Data(48), 4, num_workers=int(fault == "loader")))
"""


@pytest.mark.parametrize(
    ("fault", "ranks", "report"),
    [
        pytest.param(
            "step",
            3,
            r"rank 1 has been in training_step \(train.py:18\) for \d s at step 2; "
            "ranks 0 and 2 wait in the gradient reduction",
        ),
        extended("loader", 2, r"rank 1 has been loading a batch .* at step 2; rank 0 waits in the gradient reduction"),
        extended(
            "collective", 2, r"rank 1 has been in all_reduce, a collective that training_step \(train.py:20\) calls"
        ),
        extended("frozen", 2, r"rank 0 does not answer \(frozen.*; rank 1 has waited in the gradient reduction"),
    ],
    ids=["step", "loader", "collective", "frozen"],
)
def test_a_hang_ends_the_job_with_one_report(tmp_path, fault, ranks, report):
    code, output = run(write(tmp_path / "train.py", SCRIPT), fault, ranks, cwd=tmp_path)
    assert code != 0
    assert len(re.findall(report, output)) == output.count("The job is stuck") == 1, output
    assert "The stack of rank 1:" in output
    assert "Traceback" not in output


CATCHING = """
    import contextlib, time, abreast
    from support import rows, trainer
    from test_parallel.test_sharding import Penalised

    with contextlib.suppress(abreast.AbreastError):
        trainer(strategy="pipeline", devices=2, hang_timeout=2).fit(Penalised(), rows(16))
    time.sleep(1000)
"""


@pytest.mark.extended
def test_an_error_that_the_script_has_caught_is_named_when_the_others_wait_in_a_mesh(tmp_path):
    code, output = run(write(tmp_path / "train.py", CATCHING), cwd=tmp_path)
    assert (code != 0, output.count("The job is stuck")) == (True, 1), output
    assert "rank 1 left the call with TrainingError: A weight seems to be used outside its own layer" in output


def test_a_process_that_runs_alone_gets_an_error_that_it_can_catch():
    def stuck_stream():
        yield next(iter(rows(4)))
        time.sleep(1000)

    model = Linear()
    message = error_of(trainer(hang_timeout=0.5).fit, model, stuck_stream())
    assert re.search(r"rank 0 has been loading a batch \(test_watchdog.py:\d+\) for \d s at step 1", message)
    assert len(model.seen) == 1


def test_a_long_hook_that_keeps_nobody_waiting_gets_a_warning():
    class Slow(Linear):
        def on_train_epoch_end(self):
            time.sleep(1.5)

    with recorded_warnings() as messages:
        trainer(hang_timeout=0.5).fit(Slow(), rows(4))
    assert ["has been in on_train_epoch_end (test_watchdog.py" in message for message in messages] == [True]


def only_slow(root):
    rank, write_file = torch.distributed.get_rank(), Folder.write

    def slow_compiler(graph, inputs):
        time.sleep(2.5 * rank)
        return graph

    def slow_disk(folder, name, parts, **options):
        time.sleep(2.5 * rank * name.startswith("shard"))
        write_file(folder, name, parts, **options)

    class Task(Linear):
        def loss(self, batch):
            importlib.import_module("slow_to_import")
            return torch.compile(super().loss, backend=slow_compiler)(batch)

        def predict_step(self, batch, batch_idx):
            time.sleep(0.2 * rank)

    Folder.write = slow_disk
    sys.path.append(str(root))
    job = trainer(hang_timeout=1, default_root_dir=root)
    job.fit(Task(), rows(8))
    # Rank 0 waits at the end for all of rank 1's slow pass.
    return len(job.predict(Task(), rows(96)))


def test_long_imports_compiles_and_saves_do_not_set_it_off(tmp_path):
    write(tmp_path / "slow_to_import.py", "import time, torch; time.sleep(2.5 * torch.distributed.get_rank())")
    assert run_ranks(only_slow, 2, tmp_path) == [24, 24]
