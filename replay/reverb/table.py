"""A table whose items are on Reverb servers, where other processes can add to them."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...runtime.errors import warn
from ..items import Item, select
from ..packing import Packed, Packer
from ..saved import saved_items
from ..table_specs import MAIN, SMALLEST_PRIORITY, Prioritized, TableSpec
from ..tables import Sample, Table
from . import messages
from .client import ServerUnreachableError
from .hosts import NOTHING_SAVED, Host
from .protocol import encode_priorities
from .reader import Reader, ShardedQueueReader, ShardedReplayReader
from .server_tables import NO_LIMIT, ServerTable
from .servers import Servers
from .writer import ShardedWriter

_BYTES_PER_WRITE = 4_000_000
_SECONDS_BETWEEN_COUNTS = 0.02
_SHARE_KEPT_IN_RESHARDING = 0.99  # a full table may lose the rest when it moves to another number of shards
Opened = TypeVar("Opened")


class ReverbTable(Table):
    """Keeps the pace by its own counts, as a table in memory does. So a long wait means that a server is in trouble.

    The main table has the `host` and the tables that it `served`, with which it saves, restores and closes them all.
    """

    def __init__(
        self,
        spec: TableSpec,
        packer: Packer,
        servers: Servers,
        name: str = MAIN,
        sides: Mapping[str, "ReverbTable"] | None = None,
        host: Host | None = None,
        served: Sequence[ServerTable] = (),
    ) -> None:
        super().__init__(spec, packer, sides)
        self._name, self._host, self._served = name, host, served
        self._all_tables = [self, *(sides or {}).values()]
        self.servers, self.address = servers, servers.address
        self._exponent = spec.sampling.priority_exponent if isinstance(spec.sampling, Prioritized) else 0
        self._streams: dict[Callable[[], Any], Any] = {}  # the open readers and writers, by the method that opens each
        self._published: bytes | None = None
        self._insert_offset, self._counted_at = 0, 0.0  # the servers' count of inserts is `inserted` plus this offset

    def size(self) -> int:
        self._refuse_if_closed()
        self._flush()
        return sum(self.servers.each(lambda client: client.table(self._name).size))

    def revive(self, shards: Sequence[int], state: dict[str, Any], folder: Path) -> None:
        """Builds these shards anew, with what they held when `state` was saved in `folder`."""
        self._rebuild(self._served, state, folder, shards)
        for table in self._all_tables:
            table._reset_pace(lost=shards)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        deadline = time.monotonic() + wait
        while not super().can_sample(count):
            self._count_others()
            if time.monotonic() >= deadline:
                return super().can_sample(count)
            time.sleep(_SECONDS_BETWEEN_COUNTS)
        return True

    def has_min_size(self) -> bool:
        if not super().has_min_size():
            self._count_others()
        return super().has_min_size()

    def prefetch(self, count: int) -> None:
        if not self.pace.consumes:  # items taken early from a queue would be missing from a checkpoint
            self._request(count)

    def confirm(self, wait: float) -> bool:
        with self._using(self._writer) as writer:
            return writer.flush(wait)

    def publish(self, parameters: bytes) -> None:
        if parameters is not self._published:
            self.servers.control.put(messages.PARAMETERS, parameters)
            self._published = parameters

    def _insert(self, items: Item, priority: float) -> None:
        step = max(_BYTES_PER_WRITE // (self.packer.stored_bytes + 200), 1)
        for start in range(0, items.size, step):
            self._flush()
            piece = select(items, slice(start, start + step))
            self._write(self.packer.pack(piece), np.full(piece.size, priority))
        self._count_others(every=10 * _SECONDS_BETWEEN_COUNTS, uncounted=items.size)

    def _write(self, packed: Packed, priorities: np.ndarray) -> None:
        with self._using(self._writer) as writer:
            writer.write(self.packer, packed, priorities)

    def _flush(self) -> None:
        if self._writer in self._streams and not self.confirm(self.servers.timeout):
            raise self._unreachable("inserts unconfirmed")

    def _sample(self, count: int) -> Sample:
        self._flush()
        taken = self.sampled * self.pace.consumes
        if self.inserted - taken < (count if self.pace.consumes else 1):
            self._count_others(every=0)
            self._refuse_too_few(count, self.inserted - taken)
        return self._read(count)

    def _request(self, count: int) -> None:
        with contextlib.suppress(ServerUnreachableError), self._using(self._reader) as reader:  # `sample` will raise it
            reader.request(count)

    def _read(self, count: int) -> Sample:
        with self._using(self._reader) as reader:
            arrived = 0
            while not reader.wait_for(count, self.servers.timeout):
                if reader.available == arrived:
                    raise self._unreachable("no samples")
                arrived = reader.available
            packed, keys, probabilities, _ = reader.take(count)
        return Sample(self.packer.unpack(packed), keys, probabilities)

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Every shard gets all the keys, and ignores those that it does not hold."""
        request = encode_priorities(self._name, keys, np.maximum(priorities, SMALLEST_PRIORITY))
        self.servers.each(lambda client: client.call("MutatePriorities", request))

    def _save(self, folder: Path) -> dict[str, Any]:
        assert self._host
        for table in self._all_tables:
            table._flush()
        return {"held": self.size()} | self._host.save(folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        if state["back_end"] == "memory":
            return self._copy_from_memory(state, folder)
        self._rebuild(self._served, state, folder)
        if not self.pace.consumes and not (size := self.size()):
            warn("this server has none of the saved replay, so it fills anew.")
        elif not self.pace.consumes and size < _SHARE_KEPT_IN_RESHARDING * state.get("held", 0):
            warn(f"the servers have only {size:,} of the {state['held']:,} items that were saved.")

    def _copy_from_memory(self, state: dict[str, Any], folder: Path) -> None:
        """A rate limiter would block the inserts. So they go into a table without one, which is saved and restored."""
        assert self._host
        main, *others = self._served
        unlimited = dataclasses.replace(main, rate_limit=None, capacity=NO_LIMIT if main.queue else main.capacity)
        self._rebuild([unlimited, *others], NOTHING_SAVED, folder)
        for index, table in enumerate(self._all_tables):
            for packed, weights in saved_items(state, folder, index, table):
                table._write(packed, weights ** (1 / table._exponent if table._exponent else 0))
                table._flush()
        if unlimited != main:
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
                self._rebuild(self._served, self._host.save(Path(staging)), Path(staging))

    def _rebuild(
        self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: Sequence[int] = ()
    ) -> None:
        """Builds these shards anew, or by default all of them."""
        assert self._host
        for table in self._all_tables:
            table._close_streams()
        self._host.restore(tables, state, folder, list(shards or range(len(self.servers))))
        self._published = None

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        super()._restore_counts(counts)
        self._insert_offset = self._inserts_on_servers() - self.inserted

    def _reset_pace(self, lost: Sequence[int]) -> None:
        """Goes on at the agent's pace from the items that are left after these shards were lost."""
        self._restore_counts(self._counts() | {"inserted": None})

    def _inserts_on_servers(self) -> int:
        return sum(self.servers.each(lambda client: client.table(self._name).limiter.inserts.completed))

    def _count_others(self, every: float = _SECONDS_BETWEEN_COUNTS, uncounted: int = 0) -> None:
        """Adds other processes' inserts to the counts. This process has sent `uncounted` that `inserted` lacks."""
        if time.monotonic() - self._counted_at >= every:
            others = max(self._inserts_on_servers() - self._insert_offset - self.inserted - uncounted, 0)
            self.inserted += others
            self.env_steps += others * self.spec.items.period
            self._counted_at = time.monotonic()

    def _unreachable(self, sign: str) -> ServerUnreachableError:
        seconds = self.servers.timeout
        return ServerUnreachableError(f"no answer from Reverb at {self.address} ({sign} for {seconds:g} s).")

    @contextlib.contextmanager
    def _using(self, opener: Callable[[], Opened]) -> Iterator[Opened]:
        """Gives the reader or writer that `opener` opens on first use. After a broken connection, all open anew."""
        try:
            if opener not in self._streams:
                self._streams[opener] = opener()
            yield self._streams[opener]
        except ServerUnreachableError:
            self._close_streams()
            raise

    def _reader(self) -> Reader | ShardedQueueReader | ShardedReplayReader:
        layout = (self._name, self.packer.row_bytes, self.packer.frame_count)
        if len(self.servers) == 1:
            return Reader(self.servers.shards[0], *layout)
        if self.pace.consumes:
            return ShardedQueueReader(self.servers, *layout)
        return ShardedReplayReader(self.servers, *layout, self._exponent)

    def _writer(self) -> ShardedWriter:
        return ShardedWriter(self.servers, self._name, self.spec)

    def _close_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def _close(self) -> None:
        with contextlib.ExitStack() as closing:
            if self._host:
                closing.callback(self._host.close)
                closing.callback(self.servers.close)
            closing.callback(self._close_streams)
            with contextlib.suppress(ServerUnreachableError):  # the server has gone, and these items with it
                self.confirm(messages.CALL_SECONDS / 10)
