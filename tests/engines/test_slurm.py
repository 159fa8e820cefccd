"""A real Slurm of two nodes, on loopback."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cluster_job
import pytest
from support import ROOT, free_port, wait_until, write

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost={host}(127.0.0.1)
    SlurmctldPort={ports[0]}
    SlurmUser=root
    AuthInfo=socket={folder}/munge.socket,cred_expire=5
    CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    SlurmdParameters=config_overrides
    ReturnToService=2
    StateSaveLocation={folder}
    SlurmdSpoolDir={folder}/spool-%n
    SlurmdPidFile={folder}/slurmd-%n.pid
    SlurmctldPidFile={folder}/slurmctld.pid
    NodeName=127.0.0.1 NodeHostname=first NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
    NodeName=127.0.0.2 NodeHostname=second NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
    PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Gives a function that runs one of Slurm's commands."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))
    folder.chmod(0o755)
    # Name look-ups fail on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/32", "dev", "lo"], check=True)
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
    configuration = write(folder / "slurm.conf", CONFIGURATION.format(host=host, folder=folder, ports=ports))
    environment = os.environ | {
        "SLURM_CONF": str(configuration),
        "PATH": f"{os.environ['PATH']}:/usr/sbin",
        "PYTHONPATH": f"{ROOT}/tests:{ROOT}/src",
        "LD_LIBRARY_PATH": "",
    }
    daemons = []

    def launch(*command):
        log = (folder / f"daemon-{len(daemons)}.log").open("w")
        daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def call(*command, timeout=150):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([*map(str, command)], env=environment, timeout=timeout, check=False, **options)
        return done.returncode, done.stdout

    try:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed", "log")]
        launch(
            "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", f"--key-file={folder}/key", *files
        )
        wait_until((folder / "munge.socket").exists, 30)
        launch("slurmctld", "-D")
        for node in "127.0.0.1", "127.0.0.2":
            launch("slurmd", "-D", "-N", node)
        wait_until(lambda: call("sinfo", "--noheader", "--format=%D %t")[1].strip() == "2 idle", 60)
        yield call
    finally:
        call("scancel", "--signal=KILL", "--full", "--user=root")
        for daemon in reversed(daemons):
            daemon.kill()
            daemon.wait()
        print(*(path.read_text()[-2000:] for path in folder.glob("daemon-*.log")))
        shutil.rmtree(folder, ignore_errors=True)


def test_srun_on_two_nodes_matches_one_process(slurm, tmp_path):
    script = cluster_job.command(tmp_path, num_nodes=2, devices=1)
    code, output = slurm("srun", "--nodes=2", "--ntasks=2", sys.executable, *script)
    assert code == 0, output
    cluster_job.assert_trained(tmp_path, ranks=2, nodes=2)


def test_a_node_that_never_starts_the_script_is_named(slurm, tmp_path):
    script = shlex.join([sys.executable, *cluster_job.command(tmp_path)])
    only_the_first = f'[ "$SLURM_NODEID" = 1 ] || ABREAST_JOIN_TIMEOUT=2 {script}'
    code, output = slurm("srun", "--nodes=2", "--ntasks=2", "sh", "-c", only_the_first)
    assert code != 0
    assert output.count("Rank 1 of 2, on node 127.0.0.2, did not arrive within 2 s") == 1, output


def test_an_interactive_shell_is_no_job_but_a_step_from_it_is(slurm, tmp_path):
    ask = f"{sys.executable} -c 'from abreast.launch.clusters import detect; print(\"found\", detect() is not None)'"
    shell = write(tmp_path / "shell.sh", f'[ "$SLURM_PROCID" = 0 ] || exit 0\n{ask}\nsrun --overlap -n 2 {ask}\n')
    terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    _, output = slurm(sys.executable, "-c", terminal, "srun", "--pty", "--ntasks=2", "sh", shell)
    assert [line.split()[-1] for line in output.splitlines() if "found" in line] == ["False", "True", "True"], output


def test_the_warning_of_the_time_limit_saves_and_requeues_and_the_job_resumes_by_itself(slurm, tmp_path):
    script = shlex.join([sys.executable, *cluster_job.command(tmp_path, fault="await a signal")])
    batch = write(tmp_path / "job.sh", f"#!/bin/sh\n#SBATCH --requeue --open-mode=append --ntasks=2\nsrun {script}\n")
    job = slurm("sbatch", "--parsable", f"--output={tmp_path}/log", batch)[1].strip()
    try:
        wait_until((tmp_path / "fault").exists)
        # What `--signal=USR1@120` sends. Slurm's own timer has a step of a minute.
        slurm("scancel", "--signal=USR1", job)
        wait_until(lambda: slurm("squeue", "--noheader", "--format=%T", "--jobs", job)[1].strip() == "PENDING")
        # A requeued job is held back for a while.
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: not slurm("squeue", "--noheader")[1].strip(), 150)
    finally:
        print(output := (tmp_path / "log").read_text())
    assert "resuming at step 7" in output
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)[1]
    assert cluster_job.steps_taken(tmp_path) == [(step, 2) for step in range(1, 16)]
    cluster_job.assert_trained(tmp_path, ranks=2)


def test_the_agent_and_the_doctor_find_their_nodes_from_slurm(slurm, tmp_path):
    code, output = slurm("srun", "--nodes=2", sys.executable, "-m", "abreast", "run", "-m", "abreast", "doctor")
    assert code == 0, output
    assert output.count("2 ranks on 2 node(s)") == output.count("the sum is right") == 1, output
