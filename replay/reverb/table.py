"""A table whose items are on a Reverb server, where other processes can add to them."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import warn
from ..items import Item, select
from ..memory import saved_items
from ..packing import Packer
from ..table_specs import MAIN, Prioritized, TableSpec
from ..tables import SMALLEST_PRIORITY, Sample, Table
from . import messages
from .client import Client, ServerUnreachableError
from .hosts import Host
from .reader import Reader
from .server import ServerTable, items_table
from .writer import Writer

_BYTES_PER_WRITE = 4_000_000
_SECONDS_BETWEEN_COUNTS = 0.02


class ReverbTable(Table):
    """Paced by its own counts, as in memory, so any long wait means that the server is in trouble."""

    def __init__(
        self,
        spec: TableSpec,
        packer: Packer,
        client: Client,
        name: str = MAIN,
        sides: Mapping[str, "ReverbTable"] | None = None,
        host: Host | None = None,
        served: Sequence[ServerTable] = (),
    ) -> None:
        """The main table is given the `host` and what that `served`, to save, restore and close them."""
        super().__init__(spec, packer, sides)
        self._name, self._host, self._served = name, host, served
        self._members = [self, *(sides or {}).values()]
        self._reader: Reader | None = None
        self._writer: Writer | None = None
        self._published: bytes | None = None
        self._connect(client)

    def size(self) -> int:
        self._refuse_if_closed()
        self._settle()
        return self.client.tables()[self._name].size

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
            with self._reading() as reader:
                reader.request(count)

    def confirm(self, wait: float) -> bool:
        with self._writing() as writer:
            return writer.flush(wait)

    def publish(self, parameters: bytes) -> None:
        if parameters is not self._published:
            self.client.put(messages.PARAMETERS, parameters)
            self._published = parameters

    def _insert(self, items: Item, priority: float) -> None:
        step = max(_BYTES_PER_WRITE // (self.packer.stored_bytes + 200), 1)
        for start in range(0, items.size, step):
            self._settle()
            with self._writing() as writer:
                writer.write(select(items, slice(start, start + step)), priority)
        self._count_others(every=10 * _SECONDS_BETWEEN_COUNTS, besides=items.size)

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
            while not reader.wait_for(count, self.client.timeout):
                if reader.available == arrived or not reader.available:
                    raise self.client.unreachable(f"no samples for {self.client.timeout:g} s")
                arrived = reader.available
            return reader.take(count)

    def _update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.client.update_priorities(self._name, keys, np.maximum(priorities, SMALLEST_PRIORITY))

    def _save(self, folder: Path) -> dict[str, Any]:
        assert self._host
        for member in self._members:
            member._settle()
        return self._host.save(self.client, folder)

    def _restore(self, state: dict[str, Any], folder: Path) -> None:
        assert self._host
        if state["back_end"] != "memory":
            self._move_to(lambda host: host.restore(self._served, state, folder))
            if not self.pace.consumes and not self.size():
                warn("this server has none of the saved replay, so it fills anew.")
            return
        # A rate limiter would block these inserts, so they reach its table through a checkpoint.
        unlimited = [items_table(self.spec.sampling), *self._served[1:]]
        self._move_to(lambda host: host.restore(unlimited, {"back_end": None}, folder))
        for index, member in enumerate(self._members):
            member._copy_from_memory(state, folder, index)
        if unlimited != self._served:
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
                staged = self._host.save(self.client, Path(staging))
                self._move_to(lambda host: host.restore(self._served, staged, Path(staging)))

    def _copy_from_memory(self, state: dict[str, Any], folder: Path, index: int) -> None:
        sampling = self.spec.sampling
        exponent = sampling.priority_exponent if isinstance(sampling, Prioritized) else 0
        for packed, weights in saved_items(state, folder, index, self.packer):
            with self._writing() as writer:
                writer.write_packed(packed, weights ** (1 / exponent if exponent else 0))
            self._settle()

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        super()._restore_counts(counts)
        self._server_inserts = self.client.tables()[self._name].limiter.inserts.completed - self.inserted

    def _move_to(self, serve: Callable[[Host], Client]) -> None:
        assert self._host
        old = self.client
        client = serve(self._host)
        for member in self._members:
            member._connect(client)
        old.close()

    def _connect(self, client: Client) -> None:
        self._close_streams()
        self.client, self.address, self._published = client, client.address, None
        self._server_inserts, self._counted_at = 0, 0.0  # the server's count, less `inserted`, when they were level

    def _count_others(self, every: float = _SECONDS_BETWEEN_COUNTS, besides: int = 0) -> None:
        """Add the inserts that the server has had from other processes. `besides` of ours are not yet counted."""
        if time.monotonic() - self._counted_at >= every:
            total = self.client.tables()[self._name].limiter.inserts.completed - self._server_inserts
            others = max(total - self.inserted - besides, 0)
            self.inserted += others
            self.env_steps += others * self.spec.items.period
            self._counted_at = time.monotonic()

    def _settle(self) -> None:
        if self._writer and not self.confirm(self.client.timeout):
            raise self.client.unreachable(f"inserts unconfirmed for {self.client.timeout:g} s")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reader]:
        with self._reopening():
            self._reader = self._reader or Reader(self.client, self.packer, self._name)
            yield self._reader

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Writer]:
        with self._reopening():
            self._writer = self._writer or Writer(self.client, self.packer, self._name)
            yield self._writer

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
                closing.callback(self.client.close)
            closing.callback(self._close_streams)
            with contextlib.suppress(ServerUnreachableError):  # it has gone, and these items with it
                if self._writer:
                    self.confirm(messages.CALL_SECONDS / 10)


class RateLimitedTable(ReverbTable):
    """The server holds actors and learner to the pace, so waiting for it is normal, and the caller's to bound."""

    def inserts_missing(self, count: int) -> int:
        return max(count - (self._reader.available if self._reader else 0), 0)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        with self._reading() as reader:
            return reader.wait_for(count, wait)

    def prefetch(self, count: int) -> None:
        self.can_sample(count)

    def _insert(self, items: Item, priority: float) -> None:
        with self._writing() as writer:
            writer.write(items, priority)

    def _sample(self, count: int) -> Sample:
        return self._read(count)

    def _counts(self) -> dict[str, Any]:
        return super()._counts() | {"inserted": None}  # only the server knows
