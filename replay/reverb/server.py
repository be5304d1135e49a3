"""Start and stop the Reverb server."""

import dataclasses
import functools
import json
import select
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from ...runtime.errors import TroupeError, warn
from ...runtime.keys import Key
from ...runtime.processes import describe_exit, end_child, start_child
from .install import server_python
from .server_tables import ServerTable

_START_TIMEOUT = 600


@dataclasses.dataclass(frozen=True)
class Share:
    """This shard's part of what the `sources`, another number of shards, have saved."""

    sources: Sequence[Path] = ()
    shard: int = 0
    shards: int = 1


class ServerProcess(Protocol):
    def serve(self, tables: Sequence[ServerTable], root: Path, share: Share | None = None) -> str:
        """Serve these tables, restored from the checkpoint in `root` if there is one, and return the address.

        Saving a checkpoint deletes everything else in `root`.
        """

    def death(self) -> str | None:
        """How it has ended, if it has."""

    def restart(self) -> None:
        """At the same address, with no tables yet."""

    def close(self) -> None: ...


class Server:
    """The process starts at once, so that it loads TensorFlow while the caller does other work."""

    def __init__(self, port: int = 0, is_open: bool = False, key: Key | None = None) -> None:
        self.port, self._is_open, self._key = port, is_open, key
        self._start()

    def serve(self, tables: Sequence[ServerTable], root: Path, share: Share | None = None) -> str:
        assert self.process.stdin and self.process.stdout
        root.mkdir(parents=True, exist_ok=True)
        request = {"tables": list(map(dataclasses.asdict, tables)), "root": root.absolute(), **vars(share or Share())}
        request |= {"port": self.port, "open": self._is_open, "key": self._key and self._key.pem}
        self._check()
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], _START_TIMEOUT)[0]:
            raise TroupeError(f"the Reverb server did not start within {_START_TIMEOUT} s.")
        reply = json.loads(self.process.stdout.readline() or "{}")
        if "error" in reply:
            where = f" on port {self.port}" if self.port else ""
            raise TroupeError(f"the Reverb server could not start{where}: {reply['error']}.")
        if not reply:
            self.process.wait(timeout=10)
            self._check()
        self.port = reply["port"]
        return f"127.0.0.1:{self.port}"

    def death(self) -> str | None:
        if (code := self.process.poll()) is None:
            return None
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        return describe_exit(code) + (f" (its last words: {said[-1]})" if said and code != -9 else "")

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        end_child(self.process)
        for file in (self.process.stdin, self.process.stdout, self._log):
            if file:
                file.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = start_child(
            [server_python(), "-I", Path(__file__).with_name("server_main.py")],
            {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2", "no_grpc_proxy": "localhost"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )

    def _check(self) -> None:
        if death := self.death():
            raise TroupeError(f"the Reverb server {death}.")


def server_starter(is_open: bool, key: Key | None, port: int = 0) -> Callable[[], Server]:
    """For the user's own --open-server and --key. A key opens the server to other hosts, since it guards it."""
    if is_open and not key:
        warn(
            "the Reverb server is open to other hosts and has no authentication. Whoever reaches its port can read "
            "and change this run's data and parameters. Use --key, or keep it on a private network."
        )
    return functools.partial(Server, port, is_open or bool(key), key)
