"""Troupe uses a few private names of JAX and jaxlib. A release that changes one fails here first."""

import re
import subprocess
import sys

from kit import ROOT

PROGRAM = """
import socket
from troupe.runtime.xla import private
assert not private.jax_has_started()
import jax
assert not private.jax_has_started(), "importing JAX must not count as starting it"
with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}"
jax.distributed.initialize(address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address)
assert private.cpu_client_listening_at("127.0.0.1").local_devices()
own = private.new_cpu_device()
assert own not in jax.devices() and (jax.device_put(1, own) + 1).devices() == {own}
assert private.jax_has_started()
"""


def test_the_private_names_of_jax_still_do_their_jobs():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, f"runtime/xla/private.py no longer fits this JAX:\n{done.stderr}"


def test_one_file_holds_all_private_names_of_jax():
    sources = [path for package in ROOT.glob("*/__init__.py") for path in package.parent.rglob("*.py")]
    users = [path for path in sources if re.search(r"\bjax\._[a-z]|from jaxlib\b", path.read_text())]
    assert users == [ROOT / "runtime/xla/private.py"]
