"""Fetches an actor's parameters, from a learner in this process or through a server."""

import time
from collections.abc import Mapping

import jax

from ..learners.layout import Layout, Trees, Vectors, unflatten_all
from ..learners.snapshots import Snapshot, VariableSource
from ..replay.reverb.client import Client
from ..runtime.errors import TroupeError


class VariableClient:
    """Holds the newest parameters that it has fetched. `Parts.variables` makes it, and actors can share one."""

    def __init__(self, source: VariableSource, layouts: Mapping[str, Layout], period: float = 0.0) -> None:
        self._source, self._layouts, self._period = source, layouts, period
        self.snapshot: Snapshot | None = None
        self._asked_at = -period

    @property
    def version(self) -> int:
        """The learner's steps behind these parameters, or -1 before the first fetch."""
        return -1 if self.snapshot is None else self.snapshot.version

    def update(self) -> None:
        """Fetches the parameters, if they have changed."""
        latest = self._source.snapshot()
        if latest is not None and latest is not self.snapshot:
            self.hold(latest)

    def update_if_due(self) -> None:
        """Calls `update`, unless the client's period has not passed since the last time."""
        if (now := time.monotonic()) - self._asked_at >= self._period:
            self._asked_at = now
            self.update()

    def params(self) -> Trees:
        """Returns the groups that the policy needs, by name."""
        return self.unflatten(jax.device_get(self.held().vectors))

    def unflatten(self, vectors: Vectors) -> Trees:
        return unflatten_all(self._layouts, vectors)

    def held(self) -> Snapshot:
        if self.snapshot is None:
            self.update()
        if self.snapshot is None:
            raise TroupeError("no learner has published parameters on this server yet. Make the learner first.")
        return self.snapshot

    def hold(self, snapshot: Snapshot) -> None:
        own = {name: layout.size for name, layout in self._layouts.items()}
        if (sizes := {name: len(vector) for name, vector in snapshot.vectors.items()}) != own:
            raise TroupeError(f"the learner's parameters have sizes {sizes}, but this actor's networks {own}.")
        self.snapshot = snapshot


class RemoteVariables:
    """Fetches snapshots from a server's table, whose count of inserts tells whether there is a new one."""

    def __init__(self, client: Client, table: str) -> None:
        self._client, self._table = client, table
        self._seen = (b"", -1)
        self._latest: Snapshot | None = None

    def snapshot(self) -> Snapshot | None:
        tables = self._client.tables()
        newest = (tables.birth, tables[self._table].limiter.inserts.completed)
        if tables[self._table].size and newest != self._seen and (messages := self._client.get(self._table)):
            self._seen, self._latest = newest, Snapshot.from_bytes(messages[0])
        return self._latest
