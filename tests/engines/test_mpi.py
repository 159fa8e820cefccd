"""Real MPICH, Open MPI, and torchrun on several nodes."""

import sys

import cluster_job
import pytest
from support import finish, free_port, run, start

LAUNCHERS = {
    "MPICH": [f"{sys.prefix}/bin/mpirun", "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"],
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
}


def mpirun(name, *arguments, cwd):
    program, *options = LAUNCHERS[name]
    # The other MPI's libraries must stay out of its way.
    return run(*options, "-n", 2, sys.executable, *arguments, cwd=cwd, python=program, env={"LD_LIBRARY_PATH": ""})


@pytest.mark.parametrize("name", LAUNCHERS)
def test_mpirun_matches_one_process(tmp_path, name):
    code, output = mpirun(name, *cluster_job.command(tmp_path), cwd=tmp_path)
    assert code == 0, output
    cluster_job.assert_trained(tmp_path, ranks=2)


def test_a_device_count_that_contradicts_the_job_is_shown_once(tmp_path):
    code, output = mpirun("MPICH", *cluster_job.command(tmp_path, devices=3), cwd=tmp_path)
    assert code != 0
    assert output.count("devices=3, but this process is in a job of 2 ranks") == 1, output


def test_torchrun_on_two_nodes_of_unequal_size_restarts_and_matches_one_process(tmp_path):
    meeting = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"
    agents = [
        start(
            *("-m", "torch.distributed.run", *meeting, f"--node-rank={node}", f"--nproc-per-node={2 - node}"),
            *cluster_job.command(tmp_path, fault="kill"),
            cwd=tmp_path,
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in (0, 1)
    ]
    results = [finish(agent, timeout=200) for agent in agents]
    assert [code for code, _ in results] == [0, 0], results
    assert "resuming at step 6" in results[0][1]
    cluster_job.assert_trained(tmp_path, ranks=3, nodes=2)
