"""Hosts in network namespaces, with a delay on the link between them. It needs Linux, root, and VDE's tools."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

ADDRESSES = "10.99.0.1", "10.99.0.2"
INTERFACE = "cable"


@contextmanager
def two_hosts(milliseconds):
    """Gives for each host the words that run a command on it. The delay is each way."""
    if missing := [name for name in ("ip", "vde_switch", "wirefilter") if shutil.which(name) is None]:
        sys.exit(f"This needs {', '.join(missing)}. On Debian: apt-get install iproute2 vde-switch vde-wirefilter")
    with ExitStack() as stack:

        def start(*command):
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        holders = [start("unshare", "--net", "sleep", "infinity").pid for _ in range(3)]
        while any(os.readlink(f"/proc/{pid}/ns/net") == os.readlink("/proc/self/ns/net") for pid in holders):
            time.sleep(0.01)
        *hosts, link = (["nsenter", "--net", "--target", str(pid)] for pid in holders)
        # Not every kernel has netem, so the frames go through a program between two tap devices.
        start(*link, "vde_switch", "--hub", "--tap", "tap0", "--sock", f"{folder}/hub")
        time.sleep(0.5)
        start(*link, "wirefilter", "-v", f"{folder}/hub:tap://tap1", "-d", str(milliseconds))
        time.sleep(0.5)
        for number, (host, address) in enumerate(zip(hosts, ADDRESSES, strict=True)):
            subprocess.run(
                [*link, "ip", "link", "set", f"tap{number}", "netns", host[-1], "name", INTERFACE], check=True
            )
            for words in f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up":
                subprocess.run([*host, "ip", *words.split()], check=True)
        yield hosts
