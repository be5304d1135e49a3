"""Gather the items in a server's responses. Each field is read for all items at once, never item by item."""

from typing import NamedTuple

import numpy as np

from ...runtime.errors import TroupeError
from ..items import concatenate, select
from ..packing import Packed
from .protocol import MESSAGES
from .wire import decode_rows


class Received(NamedTuple):
    packed: Packed
    keys: np.ndarray
    probabilities: np.ndarray
    priorities: np.ndarray


class Inbox:
    """Items of `row_bytes` and `frame_count` frames, oldest first."""

    def __init__(self, row_bytes: int, frame_count: int) -> None:
        self._row_bytes, self._frame_count = row_bytes, frame_count
        self.available = 0
        self.newest: Received | None = None
        self._batches: list[Received] = []
        self._unfinished = b""

    def receive(self, response: bytes) -> int:
        """Return how many are available."""
        response, self._unfinished = self._unfinished + response, b""
        merged = MESSAGES["MergedResponse"].FromString(response).entry
        item, contents = merged.info.item, merged.chunk.data.tensor.contents[:]
        keys = np.array(item.keys[:], np.uint64)
        if len(merged.completed) < len(keys):  # an item's chunks go on in the next response, and joined ones merge
            self._unfinished = response
            return self.available
        if self._frame_count:
            packed = self._with_frames(keys, merged.chunk.keys[:], contents)
        else:
            packed = Packed(decode_rows(contents, len(keys), self._row_bytes), np.empty((len(keys), 0), object))
        if len(item.priorities) != len(keys):
            raise TroupeError("replay holds an item of priority 0, which Troupe did not write.")
        self.newest = Received(packed, keys, np.array(merged.info.probabilities[:]), np.array(item.priorities[:]))
        self._batches.append(self.newest)
        self.available += len(keys)
        return self.available

    def take(self, count: int) -> Received:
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
