"""Insert items into a Reverb table."""

import numpy as np

from ..items import Item
from ..packing import Packed, Packer, distinct_frames
from .client import Client, Stream
from .protocol import MESSAGES
from .wire import add_chunk, add_item, encode_rows, fresh_keys, literal_header


class Writer:
    """`write` returns at once. Call `flush` between writes, or unconfirmed items pile up in memory."""

    def __init__(self, client: Client, packer: Packer, table: str) -> None:
        self._packer, self._table = packer, table
        self._unconfirmed = 0
        self._chunk_keys: dict[bytes, int] = {}  # frames that the server keeps for this stream
        self._stream = Stream(client, "InsertStream", self._confirm)

    def write(self, items: Item, priority: float) -> None:
        self.write_packed(self._packer.pack(items), np.full(items.size, priority))

    def write_packed(self, packed: Packed, priorities: np.ndarray) -> None:
        if packed.frames.size or (priorities != priorities[0]).any():
            request = self._encode_each(packed, priorities)
        else:
            request = encode_rows(self._table, packed.rows, priorities[0])
        with self._stream.changed:
            self._unconfirmed += len(packed.rows)
        self._stream.send(request)

    def flush(self, timeout: float) -> bool:
        """Whether the server confirmed every item in time."""
        # With nothing to confirm, it does not matter that a reconnection has ended the stream.
        return self._unconfirmed == 0 or self._stream.wait(lambda: self._unconfirmed == 0, timeout)

    def close(self) -> None:
        self._stream.close()

    def _confirm(self, response: bytes) -> None:
        self._unconfirmed -= len(MESSAGES["InsertResponse"].FromString(response).keys)

    def _encode_each(self, packed: Packed, priorities: np.ndarray) -> bytes:
        """Each frame is a chunk, which all items that show it share. A row ends with its frames' columns."""
        request = MESSAGES["InsertRequest"]()
        keys = iter(fresh_keys(len(packed.rows) + packed.frames.size).tolist())
        for row, frames, priority in zip(packed.rows, packed.frames, priorities.tolist(), strict=True):
            distinct: dict[bytes, int] = {}
            index = distinct_frames(frames, distinct)
            content, row_key = row.tobytes() + index.tobytes(), next(keys)
            add_chunk(request, row_key, literal_header(len(content)) + content)
            for frame in distinct:
                if frame not in self._chunk_keys:
                    self._chunk_keys[frame] = next(keys)
                    add_chunk(request, self._chunk_keys[frame], frame)
            add_item(request, self._table, priority, [row_key, *(self._chunk_keys[frame] for frame in distinct)])
        recent = self._packer.recent_frames()
        self._chunk_keys = {frame: key for frame, key in self._chunk_keys.items() if frame in recent}
        request.keep_chunk_keys.extend(self._chunk_keys.values())
        return request.SerializeToString()
