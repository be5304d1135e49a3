"""The main table of a distributed run, whose servers hold actors and learners to the agent's pace."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from ..items import Item
from ..tables import Sample
from .client import ServerUnreachableError
from .rate_limiter import ShardRateLimiter
from .table import ReverbTable


class RateLimitedTable(ReverbTable):
    """Waiting for it is normal, and the caller's to bound."""

    def inserts_missing(self, count: int) -> int:
        return max(count - (self._reader.available if self._reader else 0), 0)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        with self._reading() as reader:
            return reader.wait_for(count, wait)

    def prefetch(self, count: int) -> None:
        with contextlib.suppress(ServerUnreachableError), self._reading() as reader:  # the next sample says so
            reader.request(count)

    def _insert(self, items: Item, priority: float) -> None:
        self._write(items, priority)

    def _sample(self, count: int) -> Sample:
        return self._read(count)

    def _counts(self) -> dict[str, Any]:
        return super()._counts() | {"inserted": None}  # only the servers know


class PacedShards(RateLimitedTable):
    """Replay on several servers, with one pace for them all."""

    @functools.cached_property
    def _rate_limiter(self) -> ShardRateLimiter:
        return ShardRateLimiter(self.servers.control, self.spec)

    def can_sample(self, count: int, wait: float = 0.0) -> bool:
        with self._reopening():
            return self._rate_limiter.allows(count, wait) and super().can_sample(count, wait)

    def prefetch(self, count: int) -> None:
        with contextlib.suppress(ServerUnreachableError):
            if self._rate_limiter.allows(count, 0.0):
                super().prefetch(count)

    def confirm(self, wait: float) -> bool:
        with self._reopening():
            return super().confirm(wait) and self._rate_limiter.flush(wait)

    def _insert(self, items: Item, priority: float) -> None:
        super()._insert(items, priority)
        with self._reopening():
            self._rate_limiter.count_inserts(items.size)

    def _sample(self, count: int) -> Sample:
        sample = super()._sample(count)
        self._rate_limiter.count_samples(count)
        return sample

    def _restore_counts(self, counts: dict[str, Any]) -> None:
        super()._restore_counts(counts)
        self._rate_limiter.start_with(self.size())

    def _level(self, lost: Sequence[int]) -> None:
        if 0 in lost:  # and the tokens with it
            super()._level(lost)

    def _close_streams(self) -> None:
        super()._close_streams()
        self._rate_limiter.close()
