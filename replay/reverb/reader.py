"""Sample items from a Reverb table."""

from typing import Any, NamedTuple

import numpy as np

from ...runtime.errors import TroupeError
from ..items import concatenate, select
from ..packing import Packed, Packer
from ..tables import Sample
from .client import Client, Stream
from .protocol import MESSAGES
from .wire import decode_rows

_ITEMS_PER_REQUEST = 512  # the server is slower per item on larger requests
_NO_TIMEOUT = {"milliseconds": -1}


class _Received(NamedTuple):
    packed: Packed
    keys: np.ndarray
    probabilities: np.ndarray


class Reader:
    def __init__(self, client: Client, packer: Packer, table: str) -> None:
        self._packer, self._table = packer, table
        self._requested = self.available = 0
        self._received: list[_Received] = []
        self._partial: Any = None  # an item whose chunks are spread over several responses
        self._stream = Stream(client, "SampleStream", self._receive)

    def request(self, count: int) -> None:
        """See that `count` items are here or on their way."""
        while self._requested < count:
            more = min(count - self._requested, _ITEMS_PER_REQUEST)
            self._stream.send(
                MESSAGES["SampleRequest"](table=self._table, count=more, timeout=_NO_TIMEOUT).SerializeToString()
            )
            self._requested += more

    def wait_for(self, count: int, timeout: float) -> bool:
        """Whether `count` items arrived in time. Those that did are kept either way."""
        self.request(count)
        return self._stream.wait(lambda: self.available >= count, timeout)

    def take(self, count: int) -> Sample:
        with self._stream.changed:
            received = concatenate(self._received)
            self.available -= count
            self._received = [select(received, slice(count, None))] if self.available else []
        self._requested -= count
        packed, keys, probabilities = select(received, slice(count))
        return Sample(self._packer.unpack(packed), keys, probabilities)

    def close(self) -> None:
        self._stream.close()

    def _receive(self, response: bytes) -> None:
        for received in self._with_frames(response) if self._packer.frame_count else [self._rows_only(response)]:
            self._received.append(received)
            self.available += len(received.keys)

    def _rows_only(self, response: bytes) -> _Received:
        merged = MESSAGES["MergedResponse"].FromString(response).entry
        keys = np.array(merged.info.item.keys[:], np.uint64)
        rows = decode_rows(merged.chunk.data.tensor.contents[:], len(keys), self._packer.row_bytes)
        return _Received(Packed(rows, np.empty((len(keys), 0), object)), keys, np.array(merged.info.probabilities[:]))

    def _with_frames(self, response: bytes) -> list[_Received]:
        complete = []
        for entry in MESSAGES["SampleResponse"].FromString(response).entries:
            if self._partial is not None:
                self._partial.MergeFrom(entry)
                entry = self._partial
            self._partial = None if entry.is_complete else entry
            if entry.is_complete:
                complete.append(self._unpack_entry(entry))
        return complete

    def _unpack_entry(self, entry: Any) -> _Received:
        contents = {chunk.key: chunk.data.tensors[0].content for chunk in entry.chunks}
        row, *frames = (contents[column.slices[0].chunk_key] for column in entry.info.item.trajectory.columns)
        size = self._packer.row_bytes
        rows = decode_rows([row], 1, size + 4 * self._packer.frame_count)
        index = rows[:, size:].copy().view(np.uint32)
        if index.max() >= len(frames):
            raise TroupeError("replay holds an item that lacks some of its frames.")
        packed = Packed(rows[:, :size], np.array(frames, object)[index])
        return _Received(packed, np.array([entry.info.item.key], np.uint64), np.array([entry.info.probability]))
