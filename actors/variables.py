"""Versioned snapshots of parameters, and the client through which actors read them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..learners.layout import Vectors
from ..runtime.errors import TroupeError


class Snapshot(NamedTuple):
    version: int  # the learner's steps
    vectors: Vectors

    def to_bytes(self) -> bytes:
        """A line of JSON, then the vectors' bytes."""
        header = {"version": self.version, "sizes": {name: len(vector) for name, vector in self.vectors.items()}}
        return b"".join([json.dumps(header).encode(), b"\n", *(each.tobytes() for each in self.vectors.values())])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Snapshot":
        line, _, body = data.partition(b"\n")
        try:
            header, numbers = json.loads(line), np.frombuffer(body, np.float32)
            sizes = header["sizes"]
            if sum(sizes.values()) != len(numbers):
                raise ValueError(f"it holds {len(numbers)} numbers")
            parts = np.split(numbers, np.cumsum(list(sizes.values()), dtype=int))[:-1]
            return cls(int(header["version"]), Vectors(dict(zip(sizes, parts, strict=True))))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TroupeError(f"the server holds parameters that Troupe did not write ({error}).") from None


class VariableSource(Protocol):
    def newer_than(self, version: int) -> Snapshot | None:
        """The latest snapshot, unless that is the one with this version."""


class VariableClient:
    """Passes each new snapshot to `use`, as trees. An unchanged one is not fetched again."""

    def __init__(self, source: VariableSource, unflatten: Callable[[Any], Any], use: Callable[[Any], None]) -> None:
        self._source, self._unflatten, self._use = source, unflatten, use
        self.version = -1

    def update(self) -> None:
        if snapshot := self._source.newer_than(self.version):
            self._use(self._unflatten(snapshot.vectors))
            self.version = snapshot.version
