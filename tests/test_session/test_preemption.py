"""Signals to real jobs."""

import os
import signal
import time

import pytest
from resuming import attempt, steps_saved
from support import Linear, assert_close, extended, finish, free_port, rows, session_members, start, trainer, write

SCRIPT = """
    import os, pathlib, sys, time
    from support import Linear, rows, trainer

    class Paused(Linear):
        def on_update_end(self):
            if self.global_step == 2:
                pathlib.Path(f"pid-{self.global_rank}-{os.getpid()}").touch()
                while not os.path.exists("go") and (self.global_rank or self.trainer.world_size == 1):
                    time.sleep(0.02)

    options = {"max_epochs": 3, "global_batch_size": 12, "log_every_n_steps": 3}
    try:
        if __name__ == "__main__":
            job = trainer(devices=int(sys.argv[1]), default_root_dir=".", **options)
            job.fit(Paused(), rows(38, shuffle=True, num_workers=1, multiprocessing_context=sys.argv[2]))
    except SystemExit as leaving:
        pathlib.Path(f"exit-{os.environ.get('RANK', 0)}-{leaving.code}").touch()
        raise
"""


def paused_job(folder, ranks=2, workers="fork", launcher=()):
    """After step 2, the last rank waits for the file "go", and rank 0 for it."""
    process = start(*launcher, write(folder / "train.py", SCRIPT), ranks, workers, cwd=folder)
    deadline = time.monotonic() + 100
    while len(marks := sorted(folder.glob("pid-*"))) < ranks and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(marks) == ranks, finish(process)
    return process, [int(mark.name.split("-")[2]) for mark in marks]


def supervisor_of(process):
    def is_supervisor(pid):
        with open(f"/proc/{pid}/cmdline") as file:
            return "supervisor.py" in file.read()

    return next(filter(is_supervisor, session_members(process.pid)))


@pytest.mark.parametrize(
    ("target", "signum", "code"),
    [
        extended("rank 1", signal.SIGUSR1, 143),
        extended("supervisor", signal.SIGTERM, 143),
        ("group, repeatedly", signal.SIGTERM, 143),
        extended("group", signal.SIGINT, 130),
    ],
)
def test_a_signal_saves_at_the_next_step_boundary(tmp_path, target, signum, code):
    process, ranks = paused_job(tmp_path)
    pid = {"rank 1": ranks[1], "supervisor": supervisor_of(process)}.get(target, -process.pid)
    os.kill(pid, signum)
    time.sleep(0.2)
    (tmp_path / "go").touch()
    while "repeatedly" in target and process.poll() is None:
        os.kill(pid, signum)
        time.sleep(0.005)
    found, output = finish(process)
    assert found == code, output
    assert output.count("resume with ckpt_path='last'") == 1
    assert "Traceback" not in output
    assert sorted(path.name for path in tmp_path.glob("exit-*")) == [f"exit-0-{code}", f"exit-1-{code}"]
    assert steps_saved(tmp_path) in ([2], [3])
    options = {"kind": Linear, "data": lambda: rows(38, shuffle=True)}
    assert_close(attempt(tmp_path, **options)[0], attempt(tmp_path / "whole", **options)[0])


@pytest.mark.extended
def test_a_fork_server_outlives_a_signal_to_the_group(tmp_path):
    process, _ = paused_job(tmp_path, 1, "forkserver")
    os.killpg(process.pid, signal.SIGTERM)
    time.sleep(0.2)
    (tmp_path / "go").touch()
    code, output = finish(process)
    assert (code, steps_saved(tmp_path)) == (143, [2]), output


@pytest.mark.extended
def test_the_ranks_save_though_the_signal_kills_torchrun(tmp_path):
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--nproc-per-node=2",
    )
    process, ranks = paused_job(tmp_path, launcher=torchrun)
    for pid in process.pid, *ranks:
        os.kill(pid, signal.SIGUSR1)
    time.sleep(0.2)
    (tmp_path / "go").touch()
    _, output = finish(process)
    assert output.count("resume with ckpt_path='last'") == 1, output
    assert attempt(tmp_path, kind=Linear, data=lambda: rows(38, shuffle=True))[2][0][0] in (6, 9)


@pytest.mark.parametrize("ranks", [1, extended(2)])
def test_a_second_ctrl_c_quits_at_once(tmp_path, ranks):
    process, _ = paused_job(tmp_path, ranks)
    for _ in range(2):
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
    code, output = finish(process, timeout=20)
    assert code in (130, -signal.SIGINT), output
    assert steps_saved(tmp_path) == []


def test_a_script_that_catches_the_exit_has_its_handlers_back():
    class Terminated(Linear):
        def on_update_end(self):
            os.kill(os.getpid(), signal.SIGTERM)

    before = [signal.getsignal(signum) for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
    code = None
    try:
        trainer().fit(Terminated(), rows(8))
    except SystemExit as leaving:
        code = leaving.code
    assert code == 143
    assert [signal.getsignal(signum) for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)] == before
