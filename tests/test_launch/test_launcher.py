"""Real scripts, started as users start them."""

import os
import re
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest
from support import extended, finish, run, session_members, start, write

JOB = """
    import os, signal, sys, time
    import torch
    import abreast
    from support import Linear, plain_fit, rows, trainer

    def mark(name, text=""):
        with open(os.path.join(os.environ["MARKS"], name), "w") as file:
            file.write(str(text))

    class Task(Linear):
        def training_step(self, batch, batch_idx):
            rank, step = self.global_rank, self.global_step
            {in_step}
            return super().training_step(batch, batch_idx)

    model = Task()
    {body}
"""
LONG_FIT = "trainer(devices=3, max_epochs=10**6).fit(model, rows(240, num_workers=1, persistent_workers=True))"
SHORT_FIT = "run = trainer(devices=2); run.fit(model, rows(8))\n    "
COMPARE = """run = trainer(global_batch_size=8, max_epochs=2, {options})
    run.fit(model, rows(37))
    run.test(model, rows(5))
    expected = plain_fit(Linear(), rows(37, batch_size=8), 2)
    gap = max((model.state_dict()[name] - value).abs().max() for name, value in expected.items())
    mark(f"done-{{run.global_rank}}", [run.world_size, bool(gap < 1e-5), torch.get_num_threads(), sys.argv[1:]])"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("MARKS", str(tmp_path))
    return lambda body, in_step="pass": write(tmp_path / "train.py", JOB.format(body=body, in_step=in_step))


def wait_for(*paths):
    deadline = time.monotonic() + 90
    while not all(path.exists() and path.read_text() for path in paths):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return [path.read_text() for path in paths]


@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"]])
def test_a_script_starts_its_ranks_shares_the_cores_and_waits_for_them(job, tmp_path, how):
    (tmp_path / "elsewhere").mkdir()
    body = COMPARE.format(options="devices=2")
    alone_first = "trainer(max_steps=1).fit(Linear(), rows(4))"
    linger = "time.sleep(run.global_rank); mark('last', run.global_rank)"
    job("\n    ".join(["os.chdir('elsewhere')", alone_first, body, linger]))
    code, output = run(*how, "--flag", "a b", cwd=tmp_path, env={"TMPDIR": str(tmp_path / "elsewhere")})
    assert code == 0, output
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert wait_for(tmp_path / "done-0", tmp_path / "done-1") == [str([2, True, share, ["--flag", "a b"]])] * 2
    assert (tmp_path / "last").read_text() == "1"
    assert [re.split(r" [|(]", line)[0] for line in output.splitlines()] == [
        "abreast: single on 1 CPU process",
        "abreast: ddp on 2 CPU processes",
    ]
    assert not list((tmp_path / "elsewhere").glob("abreast-*"))


def torchrun(*arguments, cwd):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return run("-m", "torch.distributed.run", *options, *arguments, cwd=cwd, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_it_joins_a_torchrun_job_and_reports_a_failure_there_once(job, tmp_path):
    job(COMPARE.format(options="") + "\n    trainer(global_batch_size=7).fit(model, rows(8))")
    code, output = torchrun("train.py", cwd=tmp_path)
    assert wait_for(tmp_path / "done-0", tmp_path / "done-1") == [str([2, True, 1, []])] * 2
    assert code != 0
    assert output.count("is not a multiple of the loader's batch size") == 1, output


FAULTS = {
    "one_raises": ("if rank == 1: mark('fault', time.time()); raise KeyError('the ' + 'cause')", "the cause", 1),
    "all_raise": ("mark('fault', time.time()); raise KeyError('the ' + 'cause')", "the cause", 1),
    "rank_zero_raises_while_others_sleep": (
        "time.sleep(600 * rank + 1); mark('fault', time.time()); raise KeyError('the ' + 'cause')",
        "the cause",
        1,
    ),
    "one_raises_while_rank_zero_is_deaf": (
        "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(1 if rank == 2 else 600); "
        "mark('fault', time.time()); raise KeyError('the ' + 'cause')",
        "the cause",
        1,
    ),
    "one_is_killed": (
        "if rank == 2: mark('fault', time.time()); os.kill(os.getpid(), 9)",
        "rank 2 was killed by SIGKILL",
        0,
    ),
    "rank_zero_is_killed": (
        "if rank == 0: mark('fault', time.time()); os.kill(os.getpid(), 9)",
        "rank 0 was killed",
        0,
    ),
    "one_exits": ("if rank == 1: mark('fault', time.time()); sys.exit(7)", "rank 1 called sys.exit(7)", 0),
}


@pytest.mark.parametrize("fault", [f if f in ("one_raises", "one_is_killed") else extended(f) for f in FAULTS])
def test_a_failing_rank_ends_the_job_within_five_seconds_and_is_shown_once(job, tmp_path, fault):
    action, cause, tracebacks = FAULTS[fault]
    job(LONG_FIT, f"if step == 3:\n                {action}")
    code, output = run("train.py", cwd=tmp_path)
    assert time.time() - (tmp_path / "fault").stat().st_mtime < 5
    assert code != 0
    assert (output.count(cause), output.count("Traceback")) == (1, tracebacks), output


@pytest.mark.extended
def test_a_failed_rank_zero_exits_last_and_every_rank_gets_to_clean_up(job, tmp_path):
    body = "left_open = open(f'log-{os.getpid()}', 'w'); left_open.write('kept')\n    "
    body += f"try: {LONG_FIT}\n    finally: mark(f'cleaned-{{os.environ[\"RANK\"]}}', os.getpid())"
    # Rank 2 stays for as long as it is let.
    deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN) if rank == 2 else None"
    job(body, f"if step == 3: {deaf}; time.sleep(600 * rank + 1); sys.exit(7)")
    # Not in `tmp_path`, which is too long a name for the socket of a loader's worker.
    with tempfile.TemporaryDirectory() as temporary:
        process = start("train.py", cwd=tmp_path, env={"TMPDIR": temporary})
        try:
            process.wait(90)
            left = [*session_members(process.pid), *Path(temporary).glob("abreast-*")]
        finally:
            code, output = finish(process)
    assert (code, left) == (7, []), output
    assert sorted(path.name for path in tmp_path.glob("cleaned-*")) == ["cleaned-0", "cleaned-1"]
    assert (tmp_path / f"log-{process.pid}").read_text() == "kept"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if os.environ.get('RANK'): raise KeyError('the ' + 'cause')\n    " + LONG_FIT, "the cause"),
        ("if os.environ.get('RANK') == '1': sys.exit(0)\n    " + LONG_FIT, "without calling the Trainer"),
        (
            SHORT_FIT + "if run.global_rank: time.sleep(1); {}['the ' + 'cause']",
            "the cause",
        ),
        (
            SHORT_FIT + "if run.global_rank: run.test(model, rows(4))",
            "same Trainer calls",
        ),
    ],
    ids=["raises_before_joining", "never_joins", "raises_after_rank_zero_is_done", "calls_alone"],
)
def test_failures_outside_a_run_end_the_job_too(job, tmp_path, body, cause):
    job(body)
    code, output = run("train.py", cwd=tmp_path)
    assert code != 0
    assert output.count(cause) == 1, output


def listening_addresses(pids):
    inodes = set()
    for pid in pids:
        inodes |= {re.sub(r"\D", "", os.readlink(fd)) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.is_socket()}
    tables = [path for path in map(Path, ["/proc/net/tcp", "/proc/net/tcp6"]) if path.exists()]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {fields[1].split(":")[0] for fields in sockets if fields[3] == "0A" and fields[9] in inodes}


def test_ranks_listen_on_loopback_only_and_sigterm_to_one_stops_all_at_one_step(job, tmp_path):
    body = "run = trainer(devices=2, max_epochs=10**6)\n    try: run.fit(model, rows(80))\n"
    job(
        body + "    except SystemExit as end: mark(f'end-{run.global_rank}', (end.code, run.global_step)); raise",
        "if step == 1: mark(f'pid-{rank}', os.getpid())",
    )
    process = start("train.py", cwd=tmp_path)
    try:
        _, other = wait_for(tmp_path / "pid-0", tmp_path / "pid-1")
        addresses = listening_addresses(session_members(process.pid))
        os.kill(int(other), signal.SIGTERM)
    finally:
        code, output = finish(process)
    assert addresses == {"0100007F"}
    assert code == 143, output
    first, second = wait_for(tmp_path / "end-0", tmp_path / "end-1")
    assert first == second
    assert first.startswith("(143, ")
