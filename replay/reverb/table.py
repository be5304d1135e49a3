"""A table whose items are on Reverb servers, where other processes can add to them."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import warn
from ..items import Item, select
from ..packing import Packer
from ..saved import saved_items
from ..table_specs import MAIN, SMALLEST_PRIORITY, Prioritized, TableSpec, Uniform
from ..tables import Sample, Table
from . import messages
from .client import ServerUnreachableError
from .hosts import NOTHING_SAVED, Host
from .reader import Reader, Reading
from .responses import Inbox
from .server_tables import ServerTable
from .servers import Servers
from .shards import QueueReaders, ReplayReaders, Writers, items_in_a_turn
from .wire import encode_priorities

_BYTES_PER_WRITE = 4_000_000
_SECONDS_BETWEEN_COUNTS = 0.02
_SHARE_KEPT_IN_DEALING = 0.99  # at least, when a full table moves to another number of shards


class ReverbTable(Table):
    """Paced by its own counts, as in memory, so any long wait means that the server is in trouble."""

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
        """The main table is given the `host` and what that `served`, to save, restore and close them."""
        super().__init__(spec, packer, sides)
        self._name, self._host, self._served = name, host, served
        self._members = [self, *(sides or {}).values()]
        self.servers, self.address = servers, servers.address
        self._exponent = spec.sampling.priority_exponent if isinstance(spec.sampling, Prioritized) else 0
        self._reader: Reading | None = None
        self._writer: Writers | None = None
        self._published: bytes | None = None
        self._server_inserts, self._counted_at = 0, 0.0  # the servers' count, less `inserted`, when they were level

    def size(self) -> int:
        self._refuse_if_closed()
        self._settle()
        return sum(shard.size for shard in self._shards())

    def revive(self, shards: Sequence[int], state: dict[str, Any], folder: Path) -> None:
        """Start these shards anew, with what they had when `state` was saved in `folder`."""
        self._start_anew(self._served, state, folder, shards)
        for member in self._members:
            member._level(lost=shards)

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
            with contextlib.suppress(ServerUnreachableError), self._reading() as reader:  # the next sample says so
                reader.request(count)

    def confirm(self, wait: float) -> bool:
        with self._writing() as writer:
            return writer.flush(wait)

    def publish(self, parameters: bytes) -> None:
        if parameters is not self._published:
            self.servers.control.put(messages.PARAMETERS, parameters)
            self._published = parameters

    def _insert(self, items: Item, priority: float) -> None:
        step = max(_BYTES_PER_WRITE // (self.packer.stored_bytes + 200), 1)
        for start in range(0, items.size, step):
            self._settle()
            self._write(select(items, slice(start, start + step)), priority)
        self._count_others(every=10 * _SECONDS_BETWEEN_COUNTS, besides=items.size)

    def _write(self, items: Item, priority: float) -> None:
        with self._writing() as writer:
            writer.write(self.packer.pack(items), np.full(items.size, priority))

    def _sample(self, count: int) -> Sample:
        self._settle()
        if self._held() < (count if self.pace.consumes else 1):
            self._count_others(every=0)
            self._refuse_too_few(count, self._held())
        return self._read(count)

    def _held(self) -> int:
        return self.inserted - self.sampled * self.pace.consumes

    def _read(self, count: int) -> Sample:
        with self._reading() as reader:
            arrived = -1
            while not reader.wait_for(count, self.servers.timeout):
                if reader.available == arrived or not reader.available:
                    raise self._unreachable("no samples")
                arrived = reader.available
            packed, keys, probabilities, _ = reader.take(count)
        return Sample(self.packer.unpack(packed), keys, probabilities)

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Every shard gets them all, and ignores the keys that it does not hold."""
        request = encode_priorities(self._name, keys, np.maximum(priorities, SMALLEST_PRIORITY))
        self.servers.each(lambda client: client.update_priorities(request))

    def _save(self, folder: Path) -> dict[str, Any]:
        assert self._host
        for member in self._members:
            member._settle()
        return {"held": sum(shard.size for shard in self._shards())} | self._host.save(folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        assert self._host
        if state["back_end"] != "memory":
            self._start_anew(self._served, state, folder)
            if not self.pace.consumes and not (size := self.size()):
                warn("this server has none of the saved replay, so it fills anew.")
            elif not self.pace.consumes and size < _SHARE_KEPT_IN_DEALING * state.get("held", 0):
                warn(f"the servers have only {size:,} of the {state['held']:,} items that were saved.")
            return
        # A rate limiter would block these inserts, so they reach its table through a checkpoint.
        unlimited = [self._served[0].unlimited(), *self._served[1:]]
        self._start_anew(unlimited, NOTHING_SAVED, folder)
        for index, member in enumerate(self._members):
            member._copy_from_memory(state, folder, index)
        if unlimited != self._served:
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
                self._start_anew(self._served, self._host.save(Path(staging)), Path(staging))

    def _copy_from_memory(self, state: dict[str, Any], folder: Path, index: int) -> None:
        for packed, weights in saved_items(state, folder, index, self):
            with self._writing() as writer:
                writer.write(packed, weights ** (1 / self._exponent if self._exponent else 0))
            self._settle()

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        super()._restore_counts(counts)
        self._server_inserts = self._inserts_on_servers() - self.inserted

    def _start_anew(
        self, tables: Sequence[ServerTable], state: dict[str, Any], folder: Path, shards: Sequence[int] | None = None
    ) -> None:
        assert self._host
        for member in self._members:
            member._close_streams()
        self._host.restore(tables, state, folder, range(len(self.servers)) if shards is None else shards)
        self._published = None

    def _level(self, lost: Sequence[int]) -> None:
        """Go on at the agent's pace from the items that are left."""
        self._restore_counts(self._counts() | {"inserted": None})

    def _shards(self) -> list[Any]:
        return self.servers.each(lambda client: client.table(self._name))

    def _inserts_on_servers(self) -> int:
        return sum(shard.limiter.inserts.completed for shard in self._shards())

    def _unreachable(self, sign: str) -> ServerUnreachableError:
        return ServerUnreachableError(
            f"no answer from Reverb at {self.address} ({sign} for {self.servers.timeout:g} s)."
        )

    def _count_others(self, every: float = _SECONDS_BETWEEN_COUNTS, besides: int = 0) -> None:
        """Add the inserts that the server has had from other processes. `besides` of ours are not yet counted."""
        if time.monotonic() - self._counted_at >= every:
            total = self._inserts_on_servers() - self._server_inserts
            others = max(total - self.inserted - besides, 0)
            self.inserted += others
            self.env_steps += others * self.spec.items.period
            self._counted_at = time.monotonic()

    def _settle(self) -> None:
        if self._writer and not self.confirm(self.servers.timeout):
            raise self._unreachable("inserts unconfirmed")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reading]:
        with self._reopening():
            self._reader = self._reader or self._open_reader()
            yield self._reader

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Writers]:
        with self._reopening():
            self._writer = self._writer or self._open_writer()
            yield self._writer

    def _open_reader(self) -> Reading:
        inbox = functools.partial(Inbox, self.packer.row_bytes, self.packer.frame_count)
        if len(self.servers) == 1:
            return Reader(self.servers.shards[0], self._name, inbox())
        if self.pace.consumes:
            return QueueReaders(self.servers, self._name, inbox())
        return ReplayReaders(self.servers, self._name, inbox, self._exponent)

    def _open_writer(self) -> Writers:
        capacity = self.spec.sampling.capacity if isinstance(self.spec.sampling, Uniform) else None
        turn = items_in_a_turn(capacity, self.spec.items.period, len(self.servers))
        return Writers(self.servers, self._name, self.packer, turn)

    @contextlib.contextmanager
    def _reopening(self) -> Iterator[None]:
        """After a broken connection, the next call opens new streams."""
        try:
            yield
        except ServerUnreachableError:
            self._close_streams()
            raise

    def _close_streams(self) -> None:
        for stream in (self._reader, self._writer):
            if stream:
                stream.close()
        self._reader = self._writer = None

    def _close(self) -> None:
        with contextlib.ExitStack() as closing:
            if self._host:
                closing.callback(self._host.close)
                closing.callback(self.servers.close)
            closing.callback(self._close_streams)
            with contextlib.suppress(ServerUnreachableError):  # it has gone, and these items with it
                if self._writer:
                    self.confirm(messages.CALL_SECONDS / 10)
