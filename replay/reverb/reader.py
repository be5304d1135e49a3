"""Samples items from Reverb servers: from one, or from several shards as if they were one table."""

import math
import time
from typing import NamedTuple

import numpy as np

from ...runtime.errors import TroupeError
from ..items import concatenate, select
from ..packing import Packed
from .client import Client, Stream
from .protocol import MESSAGES, decode_rows, sample_request
from .servers import Servers

_ITEMS_PER_REQUEST = 512  # the server is slower per item on larger requests
_SECONDS_BETWEEN_POLLS = 0.01
_SECONDS_FOR_A_SEEN_ITEM = 0.05  # another learner may have taken it


class Received(NamedTuple):
    packed: Packed
    keys: np.ndarray
    probabilities: np.ndarray
    priorities: np.ndarray


class Inbox:
    """Decodes a server's responses, one field of all items at a time, and holds the items until they are taken."""

    def __init__(self, row_bytes: int, frame_count: int) -> None:
        self._row_bytes, self._frame_count = row_bytes, frame_count
        self.available, self._unfinished = 0, b""
        self.newest: Received | None = None
        self._batches: list[Received] = []

    def receive(self, response: bytes) -> int:
        """Adds the items in a response, and returns their number."""
        response, self._unfinished = self._unfinished + response, b""
        merged = MESSAGES["MergedResponse"].FromString(response).entry
        item, contents = merged.info.item, merged.chunk.data.tensor.contents[:]
        keys = np.array(item.keys[:], np.uint64)
        if len(merged.completed) < len(keys):  # the last item's chunks go on in the next response
            self._unfinished = response
            return 0
        if self._frame_count:
            packed = self._with_frames(keys, merged.chunk.keys[:], contents)
        else:
            packed = Packed(decode_rows(contents, len(keys), self._row_bytes), np.empty((len(keys), 0), object))
        if len(item.priorities) != len(keys):
            raise TroupeError("replay holds an item of priority 0, which Troupe did not write.")
        self.newest = Received(packed, keys, np.array(merged.info.probabilities[:]), np.array(item.priorities[:]))
        self._batches.append(self.newest)
        self.available += len(keys)
        return len(keys)

    def take(self, count: int) -> Received:
        """Removes and returns the oldest `count` items."""
        held = concatenate(self._batches)
        self.available -= count
        self._batches = [select(held, slice(count, None))] if self.available else []
        return select(held, slice(count)) if self.available else held

    def _with_frames(self, keys: np.ndarray, sent: list[int], contents: list[bytes]) -> Packed:
        """Chunks come in the order in which items name them: a row, under the item's key, and then its frames."""
        if len(contents) != len(sent):
            raise TroupeError("replay holds an item whose parts Troupe did not write.")
        rows_keys = set(keys.tolist())
        starts = np.array([place for place, key in enumerate(sent) if key in rows_keys], int)
        chunks = np.array(contents, object)
        rows = decode_rows(chunks[starts].tolist(), len(keys), self._row_bytes + 4 * self._frame_count)
        places = rows[:, self._row_bytes :].copy().view(np.uint32) + (starts[:, None] + 1)
        if (places.max(axis=1) >= np.append(starts[1:], len(sent))).any():
            raise TroupeError("replay holds an item that lacks some of its frames.")
        return Packed(rows[:, : self._row_bytes], chunks[places])


class Reader(Inbox):
    """Samples from one server, through a stream that stays open."""

    def __init__(self, client: Client, table: str, row_bytes: int, frame_count: int = 0) -> None:
        super().__init__(row_bytes, frame_count)
        self._table, self.requested = table, 0
        self._stream = Stream(client, "SampleStream", self.receive)

    def request(self, count: int) -> None:
        """Makes sure that `count` items are here or on their way."""
        while self.requested < count:
            more = min(count - self.requested, _ITEMS_PER_REQUEST)
            self._stream.send(sample_request(self._table, more, -1))
            self.requested += more

    def wait_for(self, count: int, timeout: float) -> bool:
        """Returns whether `count` items arrived in time. Those that did arrive are kept either way."""
        self.request(count)
        return self._stream.wait(lambda: self.available >= count, timeout)

    def take(self, count: int) -> Received:
        self.requested -= count
        with self._stream.changed:
            return super().take(count)

    def close(self) -> None:
        self._stream.close()


class ShardedQueueReader(Inbox):
    """Takes only the items that it has seen waiting. An open request could hold items that another learner needs."""

    def __init__(self, servers: Servers, table: str, row_bytes: int, frame_count: int) -> None:
        super().__init__(row_bytes, frame_count)
        self._servers, self._table, self._first = servers, table, 0

    def request(self, count: int) -> None:
        """A sharded queue is not prefetched."""

    def wait_for(self, count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.available < count:
            sizes = self._servers.each(lambda client: client.table(self._table).size)
            self._first += 1  # the shards take turns to go first, so that no item waits long
            for shard in np.roll(range(len(sizes)), self._first).tolist():
                if wanted := min(sizes[shard], count - self.available):
                    self._servers.shards[shard].sample(self._table, wanted, _SECONDS_FOR_A_SEEN_ITEM, self.receive)
            if self.available < count:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_SECONDS_BETWEEN_POLLS)
        return True

    def close(self) -> None:
        """It keeps no stream open."""


class ShardedReplayReader:
    """Draws each item of a batch from a shard that is chosen in proportion to the shard's total weight.

    An item's weight is its priority to the power `exponent`. That weight divided by the item's probability is its
    shard's total, so every sample tells the total. Each batch asks every shard for at least one item, to keep it fresh.
    """

    def __init__(self, servers: Servers, table: str, row_bytes: int, frame_count: int, exponent: float) -> None:
        self._servers, self._table, self._sizes, self._exponent = servers, table, (row_bytes, frame_count), exponent
        self._readers: dict[int, Reader] = {}  # only shards that hold items have one
        self._random = np.random.default_rng()
        self._left_over: list[int] = []  # each reader's items from the batch before; empty until a batch is requested
        self._counts: list[int] = []  # each reader's items in this batch; empty until they are drawn

    @property
    def available(self) -> int:
        return sum(reader.available for reader in self._readers.values())

    def request(self, count: int) -> None:
        if self._left_over:
            return
        for shard, client in enumerate(self._servers.shards):
            if shard not in self._readers and client.table(self._table).size:
                self._readers[shard] = Reader(client, self._table, *self._sizes)
        totals = self._totals()
        for reader, total in zip(self._readers.values(), totals, strict=True):
            expected = count * total / (totals.sum() or 1)
            wanted = math.ceil(expected + 2 * math.sqrt(expected)) or 1  # enough that a second request is rare
            if (surplus := reader.available - wanted + 1) > 0:
                reader.take(surplus)
            self._left_over.append(reader.available)
            reader.request(wanted)

    def wait_for(self, count: int, timeout: float) -> bool:
        self.request(count)
        readers = list(self._readers.values())
        if not readers:
            time.sleep(min(timeout, _SECONDS_FOR_A_SEEN_ITEM))
            return False
        if sum(self._counts) != count:
            if not all(reader.wait_for(reader.requested, timeout) for reader in readers):
                return False
            totals = self._totals()
            self._counts = self._random.multinomial(count, totals / totals.sum()).tolist()
        for reader, needed in zip(readers, self._counts, strict=True):
            reader.request(needed)
        return all(reader.wait_for(needed, timeout) for reader, needed in zip(readers, self._counts, strict=True))

    def take(self, count: int) -> Received:
        total, parts = self._totals().sum(), []
        for reader, needed, left_over in zip(self._readers.values(), self._counts, self._left_over, strict=True):
            if needed or left_over:  # an item waits for one more batch at most, so its priority stays fresh
                parts.append(select(reader.take(max(needed, left_over)), slice(needed)))
        mixed: Received = select(concatenate(parts), self._random.permutation(count))
        self._left_over, self._counts = [], []
        return mixed._replace(probabilities=mixed.priorities**self._exponent / total)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _totals(self) -> np.ndarray:
        newest = [reader.newest for reader in self._readers.values()]
        return np.array([new.priorities[-1] ** self._exponent / new.probabilities[-1] if new else 0 for new in newest])
