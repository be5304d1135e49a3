"""Rows of bytes to and from Reverb's messages. An item's first column is its row, and the others its frames."""

import secrets
from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np

from ...runtime.errors import TroupeError
from ..packing import snappy_header
from .protocol import MESSAGES, UINT8

_KEY_BYTES = 10
_SHIFTS = np.arange(_KEY_BYTES, dtype=np.uint64) * np.uint64(7)
_PLACEHOLDER_KEY = 0xF1E2_D3C4_B5A6_9788


def fresh_keys(count: int) -> np.ndarray:
    """Keys with the top bit set, which therefore all encode to ten bytes."""
    return np.uint64(2**63 + secrets.randbits(62)) + np.arange(count, dtype=np.uint64)


def _varints(keys: np.ndarray) -> np.ndarray:
    encoded = ((keys[:, None] >> _SHIFTS) & np.uint64(0x7F)).astype(np.uint8)
    encoded[:, :-1] |= 0x80
    return encoded


def literal_header(size: int) -> bytes:
    """What makes `size` plain bytes a valid snappy block. Rows of floats would barely compress."""
    return snappy_header(size) + bytes([63 << 2]) + (size - 1).to_bytes(4, "little")


def add_chunk(request: Any, key: int, content: bytes) -> None:
    size = cramjam.snappy.decompress_raw_len(content)
    tensor = {"dtype": UINT8, "shape": {"dim": [{"size": 1}, {"size": size}]}, "content": content}
    request.chunks.add(
        key=key, range={"episode_id": key}, data={"tensors": [tensor]}, tensor_count=1, uncompressed_size=size
    )


def add_item(request: Any, table: str, priority: float, row_key: int, frames: Sequence[Sequence[int]] = ()) -> None:
    """An item under the key of its row's chunk. `frames` has the keys of the chunks in each further column."""
    columns = [{"slices": [{"chunk_key": row_key, "length": 1}], "squeeze": True}]
    columns += [{"slices": [{"chunk_key": key, "length": 1} for key in keys]} for keys in frames]
    request.items.add(key=row_key, table=table, priority=priority, trajectory={"columns": columns})


def encode_priorities(table: str, keys: np.ndarray, priorities: np.ndarray) -> bytes:
    request = MESSAGES["MutateRequest"](table=table)
    for key, priority in zip(keys.tolist(), priorities.tolist(), strict=True):
        request.updates.add(key=key, priority=priority)
    return request.SerializeToString()


def encode_rows(table: str, rows: np.ndarray, priority: float) -> bytes:
    """An insert request. Joined messages merge, so one item's encoding is tiled and then filled in."""
    size = rows.shape[1]
    header, request = literal_header(size), MESSAGES["InsertRequest"]()
    add_chunk(request, _PLACEHOLDER_KEY, header + bytes(size))
    add_item(request, table, priority, _PLACEHOLDER_KEY)
    template = request.SerializeToString()
    encoded = np.tile(np.frombuffer(template, np.uint8), (len(rows), 1))
    keys, placeholder = (_varints(fresh_keys(len(rows))), _varints(np.array([_PLACEHOLDER_KEY], np.uint64)).tobytes())
    at = -1
    while (at := template.find(placeholder, at + 1)) >= 0:
        encoded[:, at : at + _KEY_BYTES] = keys
    at = template.index(header + bytes(size)) + len(header)
    encoded[:, at : at + size] = rows
    return encoded.tobytes()


def decode_rows(contents: Sequence[bytes], count: int, size: int) -> np.ndarray:
    """uint8 [count, size] from the chunks of `count` items."""
    if len(contents) != count:
        raise TroupeError(f"replay holds an item of several parts, but this run's items are {size} bytes in one.")
    header = np.frombuffer(literal_header(size), np.uint8)
    joined = np.frombuffer(b"".join(contents), np.uint8)
    if len(joined) == count * (len(header) + size):
        blocks = joined.reshape(count, -1)
        if (blocks[:, : len(header)] == header).all():
            return blocks[:, len(header) :]
    rows = [decompress(content) for content in contents]  # another client wrote these
    for row in rows:
        if len(row) != size:
            raise TroupeError(f"replay holds an item of {len(row)} bytes, but this run's items have {size}.")
    return np.frombuffer(b"".join(rows), np.uint8).reshape(count, size)


def decompress(content: bytes) -> bytes:
    try:
        return bytes(cramjam.snappy.decompress_raw(content))
    except cramjam.DecompressionError as error:
        raise TroupeError(f"replay holds an item that Troupe did not write ({error}).") from None
