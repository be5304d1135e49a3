"""What a Reverb table needs of the servers that it lives on, and the servers that a run starts for itself."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from ...runtime.keys import Key
from . import messages
from .client import Client, ServerError
from .marks import marks
from .saved_files import damage_in
from .server import ServerProcess, Share
from .server_tables import ServerTable
from .servers import Servers

SAVED_FOLDER = "reverb"
NOTHING_SAVED: dict[str, Any] = {"back_end": None}


class Host(Protocol):
    count: int
    servers: Servers  # the latest that `serve` gave

    def serve(self, tables: Sequence[ServerTable]) -> Servers:
        """Connections to these tables, of which each server holds a shard."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Have the servers save, into `folder` if they can, and return what `restore` needs."""

    def restore(
        self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: Sequence[int]
    ) -> None:
        """Start these shards anew, with their part of what any number of shards has saved."""

    def losses(self) -> dict[int, str]:
        """What has become of each shard that has lost its tables and could be restored."""

    def close(self) -> None: ...


class OwnServers:
    """Their processes start at once. `root` is a folder that nothing else uses."""

    def __init__(
        self,
        start: Callable[[], ServerProcess],
        count: int,
        timeout: float,
        key: Key | None = None,
        root: Path | None = None,
        more_tables: Sequence[ServerTable] = (),
    ) -> None:
        self.count, self._timeout, self._key = count, timeout, key
        self._processes = [start() for _ in range(count)]
        self._root = (root or Path(tempfile.mkdtemp(prefix="troupe-"))).absolute()
        self._more_tables, self._id = [*messages.MESSAGE_TABLES, *more_tables], secrets.token_hex(8)

    def serve(self, tables: Sequence[ServerTable]) -> Servers:
        self.servers = Servers(self._serve(tables, [], range(self.count)), self._timeout, self._key)
        return self.servers

    def save(self, folder: Path) -> dict[str, Any]:
        try:
            for shard, path in enumerate(self.servers.each(Client.checkpoint)):
                if damage := damage_in(self._root_of(shard) / Path(path).name):
                    raise ServerError(f"the Reverb server could not save: {damage}.")
                (saved := _saved_folder(folder, shard)).mkdir()
                # Reverb keeps the entry of its root whose name sorts last, which must be the next one it saves.
                shutil.move(self._root_of(shard) / Path(path).name, saved / "0")
        finally:
            for entry in self._root.glob("*/*"):  # what a failed save has left
                shutil.rmtree(entry, ignore_errors=True)
        return {"back_end": "reverb", "shards": self.count}

    def restore(
        self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: Sequence[int]
    ) -> None:
        saved_shards = state.get("shards", 1) if state["back_end"] == "reverb" else 0
        for shard in shards:
            if self._processes[shard].death():
                self._processes[shard].restart()
        self._serve(tables, [_saved_folder(folder, shard).resolve() for shard in range(saved_shards)], shards)
        for shard in shards:
            self.servers.reconnect(shard)

    def losses(self) -> dict[int, str]:
        return {shard: death for shard, process in enumerate(self._processes) if (death := process.death())}

    def close(self) -> None:
        for process in self._processes:
            process.close()
        shutil.rmtree(self._root, ignore_errors=True)

    def _serve(self, tables: Sequence[ServerTable], saved: list[Path], shards: Sequence[int]) -> list[str]:
        def serve(shard: int) -> str:
            root, is_same_split = self._root_of(shard), len(saved) == self.count
            shutil.rmtree(root, ignore_errors=True)
            if is_same_split:
                shutil.copytree(saved[shard], root, copy_function=link_or_copy)
            all_tables = [*tables, *self._more_tables, *marks(self._id, shard, self.count)]
            share = Share([] if is_same_split else saved, shard, self.count)
            return self._processes[shard].serve(all_tables, root.resolve(), share)  # it may be on another host

        threads = ThreadPoolExecutor(self.count)
        try:
            return list(threads.map(serve, shards))
        finally:
            threads.shutdown(wait=False)  # after Ctrl-C, they end when the servers do

    def _root_of(self, shard: int) -> Path:
        """Reverb empties its root at every save, so each has its own."""
        return self._root / str(shard)


def _saved_folder(checkpoint: Path, shard: int) -> Path:
    return checkpoint / (f"{SAVED_FOLDER}-{shard}" if shard else SAVED_FOLDER)


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)
