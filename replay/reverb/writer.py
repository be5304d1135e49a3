"""Inserts items into Reverb servers: into one, or into several shards in turn."""

import secrets

import numpy as np

from ..packing import Packed, Packer
from ..table_specs import TableSpec, Uniform
from .client import Client, Stream
from .protocol import MESSAGES, add_chunk, add_item, count_confirmed, encode_rows, fresh_keys, literal_header
from .servers import Servers

_MOST_STEPS_IN_A_TURN = 256  # each turn sends again the frames that it shares with the turn before
_FEWEST_TURNS_TO_FILL_A_SHARD = 16


class Writer:
    """Writes to one server without waiting. Call `flush` between writes, or unconfirmed items pile up in memory."""

    def __init__(self, client: Client, table: str) -> None:
        self._table, self._sent, self._confirmed = table, 0, 0
        self._chunk_keys: dict[bytes, int] = {}  # the frames that the server keeps for this stream
        self._stream = Stream(client, "InsertStream", self._confirm)

    def write(self, packer: Packer, packed: Packed, priorities: np.ndarray) -> None:
        if packed.frames.size or (priorities != priorities[0]).any():
            self._stream.send(self._encode_each(packer, packed, priorities))
        else:
            self._stream.send(encode_rows(self._table, packed.rows, priorities[0]))
        self._sent += len(priorities)

    def write_tokens(self, count: int) -> None:
        """Writes items that hold nothing, and are only counted."""
        self._stream.send(encode_rows(self._table, np.zeros((count, 1), np.uint8), 1.0))
        self._sent += count

    def flush(self, timeout: float) -> bool:
        """Returns whether the server confirmed every item in time."""
        return self._stream.wait(lambda: self._confirmed >= self._sent, timeout)

    def close(self) -> None:
        self._stream.close()

    def _confirm(self, response: bytes) -> None:
        self._confirmed += count_confirmed(response)

    def _encode_each(self, packer: Packer, packed: Packed, priorities: np.ndarray) -> bytes:
        """Each frame is one chunk, shared by all items that show it. A row ends with the indices of its frames."""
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


class ShardedWriter:
    """Writes to the shards in turn, so that they fill evenly however the actors' speeds differ."""

    def __init__(self, servers: Servers, table: str, spec: TableSpec) -> None:
        self._servers, self._table = servers, table
        self._turn = max(_MOST_STEPS_IN_A_TURN // spec.items.period, 1)
        if isinstance(spec.sampling, Uniform):
            self._turn = min(self._turn, spec.sampling.capacity // (len(servers) * _FEWEST_TURNS_TO_FILL_A_SHARD) or 1)
        self._written = self._turn * secrets.randbelow(len(servers))
        self._open: dict[int, Writer] = {}

    def write(self, packer: Packer, packed: Packed, priorities: np.ndarray) -> None:
        start, count = 0, len(priorities)
        while start < count:
            turn, used = divmod(self._written, self._turn)
            rows = slice(start, min(start + self._turn - used, count) if len(self._servers) > 1 else count)
            if (shard := turn % len(self._servers)) not in self._open:
                self._open[shard] = Writer(self._servers.shards[shard], self._table)
            self._open[shard].write(packer, Packed(packed.rows[rows], packed.frames[rows]), priorities[rows])
            start, self._written = rows.stop, self._written + rows.stop - start

    def flush(self, timeout: float) -> bool:
        return all(writer.flush(timeout) for writer in self._open.values())

    def close(self) -> None:
        for writer in self._open.values():
            writer.close()
