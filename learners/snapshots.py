"""Parameters on their way from a learner to actors."""

import json
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from ..runtime.errors import TroupeError
from .layout import Vectors


class Snapshot(NamedTuple):
    version: int  # the learner's steps
    vectors: Vectors
    max_priorities: Mapping[str, float] = {}  # by table, for actors whose own `Table` sees no updates

    def to_bytes(self) -> bytes:
        """Returns a line of JSON, followed by the vectors' bytes."""
        sizes = {name: len(vector) for name, vector in self.vectors.items()}
        header = {"version": self.version, "sizes": sizes, "max_priorities": self.max_priorities}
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
            priorities = {name: float(priority) for name, priority in header["max_priorities"].items()}
            return cls(int(header["version"]), Vectors(dict(zip(sizes, parts, strict=True))), priorities)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TroupeError(f"the server holds parameters that Troupe did not write ({error}).") from None


class VariableSource(Protocol):
    def snapshot(self) -> Snapshot | None:
        """Returns the latest parameters, if there are any. They are the same object until they change."""
