"""The main table of a distributed run, whose servers hold actors and learners to the agent's pace."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..items import Item, Transitions
from ..pacing import Pace
from ..table_specs import TableSpec
from ..tables import Sample
from .client import ServerUnreachableError
from .reader import Reader
from .server_tables import ServerTable
from .table import ReverbTable
from .writer import Writer

_TOKENS = "pace"
_TRANSITIONS_PER_TOKEN = 32


class RateLimitedTable(ReverbTable):
    """Reverb's rate limiter makes the faster side wait. That is normal, so the caller sets the limit on each wait."""

    def inserts_missing(self, count: int) -> int:
        reader = self._streams.get(self._reader)
        return max(count - (reader.available if reader else 0), 0)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        with self._using(self._reader) as reader:
            return reader.wait_for(count, wait)

    def prefetch(self, count: int) -> None:
        self._request(count)

    def _insert(self, items: Item, priority: float) -> None:
        self._write(self.packer.pack(items), np.full(items.size, priority))

    def _sample(self, count: int) -> Sample:
        return self._read(count)

    def _counts(self) -> dict[str, Any]:
        return super()._counts() | {"inserted": None}  # only the servers know


class PacedShards(RateLimitedTable):
    """Replay on several servers, with one pace for them all.

    A rate limiter on each shard would tie its samples to its own inserts, whatever the priorities. So the shards have
    none. Instead the first server has a rate-limited table of tokens, each of which stands for a few items.
    """

    _inserts_without_token = _samples_allowed = 0

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        return self._take_tokens(count, wait) and super().can_sample(count, wait)

    def prefetch(self, count: int) -> None:
        with contextlib.suppress(ServerUnreachableError):  # `sample` will raise it
            if self._take_tokens(count, 0.0):
                super().prefetch(count)

    def confirm(self, wait: float) -> bool:
        if self._token_writer not in self._streams:
            return super().confirm(wait)
        with self._using(self._token_writer) as tokens:
            return super().confirm(wait) and tokens.flush(wait)

    def _insert(self, items: Item, priority: float) -> None:
        super()._insert(items, priority)
        self._add_tokens(items.size)

    def _sample(self, count: int) -> Sample:
        sample = super()._sample(count)
        self._samples_allowed -= count
        return sample

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        """Restored items count toward the minimum size, but no samples are owed for them."""
        super()._restore_counts(counts)
        each = _items_per_token(self.spec)
        self._add_tokens(math.ceil(min(self.size(), self.pace.min_size) / each) * each)

    def _reset_pace(self, lost: Sequence[int]) -> None:
        if 0 in lost:  # the tokens were lost with it
            super()._reset_pace(lost)

    def _add_tokens(self, inserts: int) -> None:
        tokens, self._inserts_without_token = divmod(self._inserts_without_token + inserts, _items_per_token(self.spec))
        if tokens:
            with self._using(self._token_writer) as writer:
                writer.write_tokens(tokens)

    def _take_tokens(self, samples: int, wait: float) -> bool:
        """Returns whether the pace allows this many samples within `wait` seconds."""
        each = _items_per_token(self.spec)
        if (tokens := math.ceil((samples - self._samples_allowed) / each)) > 0:
            with self._using(self._token_reader) as reader:
                if not reader.wait_for(tokens, wait):
                    return False
                reader.take(tokens)
            self._samples_allowed += tokens * each
        return True

    def _token_reader(self) -> Reader:
        return Reader(self.servers.control, _TOKENS, row_bytes=1)

    def _token_writer(self) -> Writer:
        return Writer(self.servers.control, _TOKENS)


def tokens_table(spec: TableSpec, items_per_call: int) -> ServerTable:
    each = _items_per_token(spec)
    pace = Pace(math.ceil(spec.sampling.pace.min_size / each), spec.sampling.pace.samples_per_insert)
    tolerance = pace.slack(math.ceil(items_per_call / each))
    return ServerTable(_TOKENS, pace.min_size, rate_limit=(pace.samples_per_insert, pace.min_size, tolerance))


def _items_per_token(spec: TableSpec) -> int:
    return _TRANSITIONS_PER_TOKEN if isinstance(spec.items, Transitions) else 1
