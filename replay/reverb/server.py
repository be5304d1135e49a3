"""Starts and stops a Reverb server as a child process."""

import dataclasses
import functools
import json
import select
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE

from ...runtime.errors import TroupeError, warn
from ...runtime.keys import Key
from ...runtime.processes import describe_exit, end_child, start_child
from .install import server_python
from .server_tables import ServerTable

_SECONDS_TO_START = 600


class Server:
    """The process starts at once, so that it loads TensorFlow while the caller does other work.

    `is_open` lets other hosts connect, and `host` is the name by which its clients reach this machine.
    """

    def __init__(self, port: int = 0, is_open: bool = False, key: Key | None = None, host: str = "127.0.0.1") -> None:
        self.port, self._is_open, self._key, self._host = port, is_open, key, host
        self._start()

    def serve(
        self, tables: Sequence[ServerTable], root: Path, saved: Sequence[Path] = (), shard: int = 0, shards: int = 1
    ) -> str:
        """Serves these tables in place of any others, and returns the address.

        `root` is where the server writes checkpoints, and it deletes everything else there. `saved` has the folder of
        each shard of an earlier save. The server starts with its part of those items, as `shard` of `shards`.
        """
        assert self.process.stdin and self.process.stdout
        request = {"tables": list(map(dataclasses.asdict, tables)), "root": root.absolute(), "saved": list(saved)}
        request |= {"shard": shard, "shards": shards}
        request |= {"port": self.port, "open": self._is_open, "key": self._key and self._key.pem}
        self._check_alive()
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], _SECONDS_TO_START)[0]:
            raise TroupeError(f"the Reverb server did not start within {_SECONDS_TO_START} s.")
        reply = json.loads(self.process.stdout.readline() or "{}")
        if "error" in reply:
            where = f" on port {self.port}" if self.port else ""
            raise TroupeError(f"the Reverb server could not start{where}: {reply['error']}.")
        if not reply:
            self.process.wait(timeout=10)
            self._check_alive()
        self.port = reply["port"]
        return f"{self._host}:{self.port}"

    def death(self) -> str | None:
        """Says how the process has ended, or returns None if it is running."""
        if (code := self.process.poll()) is None:
            return None
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        return describe_exit(code) + (f" (its last words: {said[-1]})" if said and code != -9 else "")

    def restart(self) -> None:
        """Starts a new process, which will serve at the same address."""
        self.close()
        self._start()

    def close(self) -> None:
        end_child(self.process)
        for file in filter(None, (self.process.stdin, self.process.stdout, self._log)):
            file.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command: list[str | Path] = [server_python(), "-I", Path(__file__).with_name("server_main.py")]
        variables = {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2", "no_grpc_proxy": "localhost"}
        self.process = start_child(command, variables, stdin=PIPE, stdout=PIPE, stderr=self._log, bufsize=0)

    def _check_alive(self) -> None:
        if death := self.death():
            raise TroupeError(f"the Reverb server {death}.")


def server_starter(is_open: bool, key: Key | None, port: int = 0) -> Callable[[], Server]:
    """Returns what starts a server under the user's --open-server and --key. A key also opens it to other hosts."""
    if is_open and not key:
        warn(
            "the Reverb server is open to other hosts and has no authentication. Whoever reaches its port can read "
            "and change this run's data and parameters. Use --key, or keep it on a private network."
        )
    return functools.partial(Server, port, is_open or bool(key), key)
