"""Read and write several shards as if they were one table."""

import math
import secrets
import time
from collections.abc import Callable

import numpy as np

from ..items import concatenate, select
from ..packing import Packed, Packer
from .reader import Reader
from .responses import Inbox, Received
from .servers import Servers
from .writer import Writer

_STEPS_IN_A_TURN = 256  # at most; each turn sends again the frames that it shares with the one before
_TURNS_TO_FILL_A_SHARD = 16  # at least
_SECONDS_BETWEEN_LOOKS = 0.01
_SECONDS_FOR_A_SEEN_ITEM = 0.05  # another learner may have taken it


class Writers:
    """It writes to the shards in turn, so they fill evenly however the actors' speeds differ."""

    def __init__(self, servers: Servers, table: str, packer: Packer, items_in_a_turn: int) -> None:
        self._servers, self._table, self._packer, self._turn = servers, table, packer, items_in_a_turn
        self._written = items_in_a_turn * secrets.randbelow(len(servers))
        self._open: dict[int, Writer] = {}

    def write(self, packed: Packed, priorities: np.ndarray) -> None:
        start, count = 0, len(priorities)
        while start < count:
            turn, used = divmod(self._written, self._turn)
            rows = slice(start, min(start + self._turn - used, count) if len(self._servers) > 1 else count)
            if (shard := turn % len(self._servers)) not in self._open:
                self._open[shard] = Writer(self._servers.shards[shard], self._table)
            self._open[shard].write(self._packer, Packed(packed.rows[rows], packed.frames[rows]), priorities[rows])
            start, self._written = rows.stop, self._written + rows.stop - start

    def flush(self, timeout: float) -> bool:
        return all(writer.flush(timeout) for writer in self._open.values())

    def close(self) -> None:
        for writer in self._open.values():
            writer.close()


def items_in_a_turn(capacity: int | None, period: int, shards: int) -> int:
    """For a table of this `capacity`, or a queue, whose items start every `period` steps."""
    return max(min(_STEPS_IN_A_TURN // period, (capacity or 2**30) // (shards * _TURNS_TO_FILL_A_SHARD)), 1)


class ReplayReaders:
    """Each item of a batch picks its shard in proportion to the shard's total weight.

    An item's weight is its priority to the `exponent`. That over its probability is its shard's total, so every
    sample says how much its shard weighs. Each batch asks every shard for at least one, to hear of any change.
    """

    def __init__(self, servers: Servers, table: str, inbox: Callable[[], Inbox], exponent: float) -> None:
        self._servers, self._table, self._inbox, self._exponent = servers, table, inbox, exponent
        self._readers: dict[int, Reader] = {}  # of the shards that hold anything
        self._random = np.random.default_rng()
        self._is_requested = False
        self._left_over: list[int] = []  # for each reader, from the batch before
        self._origins: np.ndarray | None = None

    @property
    def available(self) -> int:
        return sum(reader.available for reader in self._readers.values())

    def request(self, count: int) -> None:
        if self._is_requested:
            return
        for shard, client in enumerate(self._servers.shards):
            if shard not in self._readers and client.table(self._table).size:
                self._readers[shard] = Reader(client, self._table, self._inbox())
        totals, self._left_over = self._totals(), []
        for reader, total in zip(self._readers.values(), totals, strict=True):
            expected = count * total / (totals.sum() or 1)
            wanted = math.ceil(expected + 2 * math.sqrt(expected)) or 1  # so that a second trip is rare
            if (surplus := reader.available - wanted + 1) > 0:
                reader.take(surplus)
            self._left_over.append(reader.available)
            reader.request(wanted)
        self._is_requested = bool(self._readers)

    def wait_for(self, count: int, timeout: float) -> bool:
        self.request(count)
        readers = list(self._readers.values())
        if not readers:
            time.sleep(min(timeout, _SECONDS_FOR_A_SEEN_ITEM))
            return False
        if self._origins is None or len(self._origins) != count:
            if not all(reader.wait_for(reader.requested, timeout) for reader in readers):
                return False
            totals = self._totals()
            self._origins = self._random.choice(len(readers), count, p=totals / totals.sum())
        needs = list(zip(readers, np.bincount(self._origins, minlength=len(readers)).tolist(), strict=True))
        for reader, needed in needs:
            reader.request(needed)
        return all(reader.wait_for(needed, timeout) for reader, needed in needs)

    def take(self, count: int) -> Received:
        assert self._origins is not None
        counts, total, parts = np.bincount(self._origins, minlength=len(self._readers)), self._totals().sum(), []
        for reader, needed, left_over in zip(self._readers.values(), counts.tolist(), self._left_over, strict=True):
            if needed or left_over:  # an item waits for one more batch at most, so priorities stay fresh
                parts.append(select(reader.take(max(needed, left_over)), slice(needed)))
        mixed: Received = select(concatenate(parts), self._random.permutation(count))
        self._origins, self._is_requested = None, False
        return mixed._replace(probabilities=mixed.priorities**self._exponent / total)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _totals(self) -> np.ndarray:
        newest = [reader.inbox.newest for reader in self._readers.values()]
        return np.array(
            [each.priorities[-1] ** self._exponent / each.probabilities[-1] if each else 0 for each in newest]
        )


class QueueReaders:
    """It takes only what it has seen waiting. A standing request could hold items that another learner needs."""

    def __init__(self, servers: Servers, table: str, inbox: Inbox) -> None:
        self._servers, self._table, self._inbox = servers, table, inbox
        self._first = 0

    @property
    def available(self) -> int:
        return self._inbox.available

    def request(self, count: int) -> None:
        """Nothing is asked for ahead."""

    def wait_for(self, count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.available < count:
            self._fetch(count - self.available)
            if self.available < count:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        return True

    def take(self, count: int) -> Received:
        return self._inbox.take(count)

    def close(self) -> None:
        """It keeps no stream open."""

    def _fetch(self, missing: int) -> None:
        """Shards take turns to go first, so that no item waits long."""
        sizes = self._servers.each(lambda client: client.table(self._table).size)
        self._first += 1
        for shard in np.roll(range(len(sizes)), self._first).tolist():
            before = self.available
            if wanted := min(sizes[shard], missing):
                self._servers.shards[shard].sample(
                    self._table,
                    wanted,
                    _SECONDS_FOR_A_SEEN_ITEM,
                    lambda response, before=before: self._inbox.receive(response) - before,  # type: ignore[misc]
                )
            missing -= self.available - before
