"""One pace for all shards of a table.

A limiter on each shard would tie its samples to its own inserts, where priorities may want otherwise. So the
shards have none, and one table on the first server counts for all, with a token for every so many items.
"""

import math

import numpy as np

from ..items import Transitions
from ..pacing import Pace
from ..table_specs import TableSpec
from .client import Client
from .reader import Reader
from .responses import Inbox
from .server_tables import ServerTable
from .writer import Writer

TOKENS = "pace"
_TRANSITIONS_PER_TOKEN = 32


def _items_per_token(spec: TableSpec) -> int:
    return _TRANSITIONS_PER_TOKEN if isinstance(spec.items, Transitions) else 1


def tokens_table(spec: TableSpec, items_per_call: int) -> ServerTable:
    pace, each = spec.sampling.pace, _items_per_token(spec)
    in_tokens = Pace(math.ceil(pace.min_size / each), pace.samples_per_insert)
    return ServerTable(TOKENS, in_tokens.min_size).limited(in_tokens, math.ceil(items_per_call / each))


class ShardRateLimiter:
    def __init__(self, client: Client, spec: TableSpec) -> None:
        self._client, self._each, self._min_size = client, _items_per_token(spec), spec.sampling.pace.min_size
        self._inserted = self._allowed = 0  # items that make no whole token yet, and those that taken tokens allow
        self._reader: Reader | None = None
        self._writer: Writer | None = None

    def start_with(self, held: int) -> None:
        """Count a restored table's items, but owe no samples for them."""
        self.count_inserts(math.ceil(min(held, self._min_size) / self._each) * self._each)

    def count_inserts(self, count: int) -> None:
        tokens, self._inserted = divmod(self._inserted + count, self._each)
        if tokens:
            self._writer = self._writer or Writer(self._client, TOKENS)
            self._writer.write_rows(np.zeros((tokens, 1), np.uint8))

    def flush(self, timeout: float) -> bool:
        """Whether the pace has let every insert through."""
        return self._writer is None or self._writer.flush(timeout)

    def allows(self, count: int, wait: float) -> bool:
        if (tokens := math.ceil((count - self._allowed) / self._each)) > 0:
            self._reader = self._reader or Reader(self._client, TOKENS, Inbox(1, 0))
            if not self._reader.wait_for(tokens, wait):
                return False
            self._reader.take(tokens)
            self._allowed += tokens * self._each
        return True

    def count_samples(self, count: int) -> None:
        self._allowed -= count

    def close(self) -> None:
        """Until its next use."""
        for stream in (self._reader, self._writer):
            if stream:
                stream.close()
        self._reader = self._writer = None
