"""Start and stop the Reverb server."""

import dataclasses
import json
import select
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...runtime.errors import TroupeError
from ...runtime.processes import describe_exit, end_child, start_child
from ..table_specs import MAIN, Prioritized, Queue, Uniform
from .install import server_python

_START_TIMEOUT = 600


@dataclasses.dataclass(frozen=True)
class ServerTable:
    name: str
    capacity: int
    queue: bool = False
    priority_exponent: float | None = None
    samples_per_insert: float | None = None  # None: no rate limit
    min_size: int = 1
    slack: float = 0.0  # samples by which the ratio may be off
    restored: bool = False  # keeps what a checkpoint brings


def items_table(sampling: Uniform | Queue, items_per_call: int | None = None, name: str = MAIN) -> ServerTable:
    """A table of a run's items. With `items_per_call` it holds actors and learner to each other's pace."""
    pace = sampling.pace
    slack = pace.slack(items_per_call) if items_per_call else None
    if isinstance(sampling, Queue):
        return ServerTable(name, int(slack or 2**30), queue=True, restored=True)
    exponent = sampling.priority_exponent if isinstance(sampling, Prioritized) else None
    table = ServerTable(name, sampling.capacity, priority_exponent=exponent, restored=True)
    if slack is None:
        return table
    return dataclasses.replace(table, samples_per_insert=pace.samples_per_insert, min_size=pace.min_size, slack=slack)


class Server:
    """The process starts at once, so that it loads TensorFlow while the caller does other work."""

    def __init__(self, port: int = 0, is_open: bool = False) -> None:
        self.port, self._is_open = port, is_open
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = start_child(
            [server_python(), "-I", Path(__file__).with_name("server_main.py")],
            {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2", "no_grpc_proxy": "localhost"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        if is_open:
            print(
                "warning: the Reverb server is open to other hosts and has no authentication. Whoever reaches "
                "its port can read and change this run's data and parameters. Keep it on a private network.",
                file=sys.stderr,
            )

    def serve(self, tables: Sequence[ServerTable], root: Path) -> str:
        """Serve these tables, restored from the checkpoint in `root` if there is one, and return the address.

        Saving a checkpoint deletes everything else in `root`.
        """
        assert self.process.stdin and self.process.stdout
        root.mkdir(parents=True, exist_ok=True)
        request = {"tables": list(map(dataclasses.asdict, tables)), "root": str(root.absolute())}
        self.check()
        self.process.stdin.write(json.dumps(request | {"port": self.port, "open": self._is_open}).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], _START_TIMEOUT)[0]:
            raise TroupeError(f"the Reverb server did not start within {_START_TIMEOUT} s.")
        reply = json.loads(self.process.stdout.readline() or "{}")
        if "error" in reply:
            where = f" on port {self.port}" if self.port else ""
            raise TroupeError(f"the Reverb server could not start{where}: {reply['error']}.")
        if not reply:
            self.process.wait(timeout=10)
            self.check()
        self.port = reply["port"]
        return f"127.0.0.1:{self.port}"

    def check(self) -> None:
        if (code := self.process.poll()) is not None:
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().splitlines()
            last_words = f" Its last words: {said[-1]}" if said and code != -9 else ""
            raise TroupeError(f"the Reverb server {describe_exit(code)}.{last_words}")

    def close(self) -> None:
        end_child(self.process)
        for file in (self.process.stdin, self.process.stdout, self._log):
            if file:
                file.close()
