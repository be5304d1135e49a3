"""The server's process. It runs in the server's environment, so it cannot import Troupe as a package.

Each line of standard input describes a server, which replaces the one before. Each gets a line in reply.
"""

import errno
import functools
import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

# A scheduler signals every process at once. The server stays for the last checkpoint, and ends with its parent.
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "runtime")]

import reverb  # noqa: E402
import tensorflow as tf  # noqa: E402
from own_user import admit_only_own_user  # noqa: E402
from server_checkpoints import prepare_root  # noqa: E402
from server_tls import TLSProxy  # noqa: E402


def make_table(table: dict[str, Any]) -> reverb.Table:
    sampler = reverb.selectors.Fifo() if table["queue"] else reverb.selectors.Uniform()
    if table["priority_exponent"] is not None:
        sampler = reverb.selectors.Prioritized(table["priority_exponent"])
    if table["queue"]:
        limiter = reverb.rate_limiters.Queue(table["capacity"])
    elif table["rate_limit"]:
        limiter = reverb.rate_limiters.SampleToInsertRatio(*table["rate_limit"])
    else:
        limiter = reverb.rate_limiters.MinSize(1)
    signature = [tf.TensorSpec(shape, tf.uint8, name) for name, shape in table["columns"]]
    options = {"max_times_sampled": int(table["queue"]), "signature": signature or None}
    return reverb.Table(table["name"], sampler, reverb.selectors.Fifo(), table["capacity"], limiter, **options)


def close_to_other_hosts(port: int) -> None:
    """Reverb listens on every interface and has no option for it, so tie its socket to loopback."""
    closed = 0
    for descriptor in os.listdir("/proc/self/fd"):
        if not Path("/proc/self/fd", descriptor).is_socket():
            continue
        try:
            held = socket.socket(fileno=os.dup(int(descriptor)))
        except OSError as error:
            if error.errno not in (errno.EBADF, errno.ENOTSOCK):
                raise
            continue  # Another thread has closed that connection meanwhile. The listening socket stays open.
        with held:
            if held.family not in (socket.AF_INET, socket.AF_INET6) or held.getsockname()[1] != port:
                continue
            if held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                held.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                closed += 1
    if not closed:
        raise OSError("its listening socket was not found")


@functools.cache
def close_to_other_users() -> None:
    """Call this before a server listens. It takes effect once for the whole process."""
    try:
        admit_only_own_user(Path(reverb.__file__).parent)
    except OSError as error:
        raise OSError(f"cannot close it to other users ({error})") from error


def free_port(port: int) -> int:
    """Checks that the port is free, or picks one for 0. gRPC would silently share a port with another server."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
        return probe.getsockname()[1]


def start(request: dict[str, Any], port: int, is_open: bool) -> reverb.Server:
    tables = {table["name"]: make_table(table) for table in request["tables"]}
    restored = {table["name"]: table["capacity"] for table in request["tables"] if table["restored"]}
    root, saved = Path(request["root"]), list(map(Path, request["saved"]))
    is_restored = prepare_root(root, saved, request["shard"], request["shards"], tables, restored)
    os.chdir(root.parent)  # Reverb treats its root as a glob, so it is given only the last part, which Troupe chose
    checkpointer = reverb.checkpointers.DefaultCheckpointer(root.name)
    if not is_open:
        close_to_other_users()
    server = reverb.Server(list(tables.values()), free_port(port), checkpointer)
    if not is_open:
        try:
            close_to_other_hosts(server.port)
        except OSError as error:
            raise OSError(f"cannot close it to other hosts ({error}); that needs Linux 5.7 or later") from error
    if is_restored:  # the checkpoint has brought back old messages too
        for name in tables.keys() - restored.keys():
            server.localhost_client().reset(name)
    return server


def main() -> None:
    server = proxy = None
    for request in map(json.loads, sys.stdin):
        if server is not None:
            server.stop()
            server = None  # its destructor holds the GIL, so it must run before the next server accepts connections
        try:
            if request["key"]:
                proxy = proxy or TLSProxy(request["port"], request["key"], request["open"])
                server = start(request, proxy.inner_port, is_open=False)
                proxy.inner_port = server.port
            else:
                server = start(request, request["port"], request["open"])
        except Exception as error:
            print(json.dumps({"error": str(error)}), flush=True)
            break
        print(json.dumps({"port": (proxy or server).port}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
