"""Hosts on a private bridge, as network namespaces. Nothing in them has a route to anywhere else."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Host:
    def __init__(self, name, address):
        self.name, self.address, self.prefix = name, address, ("ip", "netns", "exec", name)

    def set_link(self, state):
        ip("-n", self.name, "link", "set", "eth0", state)


@contextlib.contextmanager
def hosts(count, delay=0.0):
    """With a `delay`, every packet takes that many seconds from one host to another."""
    switch, made = f"troupe{os.getpid()}", []
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    wires = None
    try:
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        if delay:
            command = ["ip", "netns", "exec", switch, sys.executable, "-m", "slow_wires", str(count), str(delay)]
            wires = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert wires.stdout.readline()
        for number in range(1, count + 1):
            host = Host(f"{switch}-{number}", f"10.77.0.{number}")
            ip("netns", "add", host.name)
            made.append(host)
            port = f"port{number}"
            if delay:
                ip("-n", switch, "link", "set", port, "netns", host.name, "name", "eth0", "mtu", "60000")
            else:
                ip("-n", switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.name)
                ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
            ip("-n", host.name, "link", "set", "lo", "up")
            host.set_link("up")
        yield made
    finally:
        if wires:
            wires.communicate(timeout=10)
        for name in [switch, *(host.name for host in made)]:
            ip("netns", "delete", name)
