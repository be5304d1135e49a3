"""Insert items into a table on one Reverb server."""

import numpy as np

from ..packing import Packed, Packer
from .client import Client, Stream
from .protocol import MESSAGES
from .wire import add_chunk, add_item, encode_rows, fresh_keys, literal_header


class Writer:
    """Writing returns at once. Call `flush` between writes, or unconfirmed items pile up in memory."""

    def __init__(self, client: Client, table: str) -> None:
        self._table = table
        self._unconfirmed = 0
        self._chunk_keys: dict[bytes, int] = {}  # frames that the server keeps for this stream
        self._stream = Stream(client, "InsertStream", self._confirm)

    def write(self, packer: Packer, packed: Packed, priorities: np.ndarray) -> None:
        if packed.frames.size or (priorities != priorities[0]).any():
            self._send(self._encode_each(packer, packed, priorities), len(priorities))
        else:
            self.write_rows(packed.rows, priorities[0])

    def write_rows(self, rows: np.ndarray, priority: float = 1.0) -> None:
        self._send(encode_rows(self._table, rows, priority), len(rows))

    def flush(self, timeout: float) -> bool:
        """Whether the server confirmed every item in time."""
        return self._stream.wait(lambda: self._unconfirmed == 0, timeout)

    def close(self) -> None:
        self._stream.close()

    def _send(self, request: bytes, items: int) -> None:
        with self._stream.changed:
            self._unconfirmed += items
        self._stream.send(request)

    def _confirm(self, response: bytes) -> None:
        self._unconfirmed -= len(MESSAGES["InsertResponse"].FromString(response).keys)

    def _encode_each(self, packer: Packer, packed: Packed, priorities: np.ndarray) -> bytes:
        """Each frame is a chunk, which all items that show it share. A row ends with the places of its frames."""
        request = MESSAGES["InsertRequest"]()
        keys = iter(fresh_keys(len(packed.rows) + packed.frames.size).tolist())
        by_size = [np.equal(packer.frame_sizes, size) for size in sorted(set(packer.frame_sizes))]
        for row, frames, priority in zip(packed.rows, packed.frames, priorities.tolist(), strict=True):
            columns = [dict.fromkeys(frames[same].tolist()) for same in by_size]
            places = {frame: place for place, frame in enumerate(each for column in columns for each in column)}
            content = row.tobytes() + np.array([places[frame] for frame in frames], np.uint32).tobytes()
            add_chunk(request, row_key := next(keys), literal_header(len(content)) + content)
            for frame in places:
                if frame not in self._chunk_keys:
                    self._chunk_keys[frame] = next(keys)
                    add_chunk(request, self._chunk_keys[frame], frame)
            chunk_keys = [[self._chunk_keys[frame] for frame in column] for column in columns]
            add_item(request, self._table, priority, row_key, chunk_keys)
        recent = packer.recent_frames()
        self._chunk_keys = {frame: key for frame, key in self._chunk_keys.items() if frame in recent}
        request.keep_chunk_keys.extend(self._chunk_keys.values())
        return request.SerializeToString()
