"""Two hosts, each in a network namespace of its own, joined by a cable that can be cut."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cluster_job
import pytest
from support import finish, start, wait_until

ADDRESSES = "10.99.0.1", "10.99.0.2"


class Host:
    def __init__(self, name):
        self._holder = subprocess.Popen(["unshare", "--net", "--uts", "sleep", "600"])
        self.pid = str(self._holder.pid)
        wait_until(lambda: os.readlink(f"/proc/{self.pid}/ns/uts") != os.readlink("/proc/self/ns/uts"))
        self._enter = "--target", self.pid, "--net", "--uts"
        self.call("hostname", name)
        self.call("ip", "link", "set", "lo", "up")

    def call(self, *command):
        subprocess.run(["nsenter", *self._enter, *command], check=True)

    def start(self, *arguments, cwd):
        return start(*self._enter, sys.executable, *arguments, cwd=cwd, python="nsenter")

    def close(self):
        self._holder.kill()
        self._holder.wait()


@pytest.fixture
def hosts():
    pair = Host("first"), Host("second")
    try:
        pair[0].call("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", pair[1].pid)
        for host, address in zip(pair, ADDRESSES, strict=True):
            host.call("ip", "address", "add", f"{address}/24", "dev", "cable")
            host.call("ip", "link", "set", "cable", "up")
        yield pair
    finally:
        for host in pair:
            host.close()


def test_two_hosts_train_together_one_is_cut_off_and_the_job_ends_with_the_right_weights(hosts, tmp_path):
    quickly = "last_call_timeout=12,keep_alive_interval=2,keep_alive_max_attempt=4,read_timeout=15,close_timeout=2"
    agent = "-m", "abreast", "run", "--nnodes=1:2", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-conf={quickly}"
    script = cluster_job.command(tmp_path, fault="await the test", global_batch_size=None, hang_timeout=10)
    agents = [host.start(*agent, *script, cwd=tmp_path) for host in hosts]
    try:
        wait_until((tmp_path / "fault").exists, 120)
        hosts[1].call("ip", "link", "set", "cable", "down")
    finally:
        (tmp_path / "go").touch()
        with ThreadPoolExecutor() as pool:
            (code, output), (cut_off_code, cut_off_output) = pool.map(partial(finish, timeout=170), agents)
    assert code == 0, output
    assert "The job is stuck: rank 1 does not answer" in output
    assert cluster_job.steps_taken(tmp_path) == [(n, 2) for n in range(1, 8)] + [(n, 1) for n in range(7, 16)]
    cluster_job.assert_trained(tmp_path, ranks=1)
    assert cut_off_code != 0
    assert "cannot be reached from here" in cut_off_output
