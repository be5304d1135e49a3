"""Declares the part of Reverb 0.14's gRPC protocol that Troupe uses, and encodes rows of bytes in it.

An item's first column is its row of bytes. Any further columns hold its image frames.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ...runtime.errors import TroupeError
from ..packing import snappy_header

SERVICE = "/deepmind.reverb.ReverbService/"
_UINT8 = 4  # TensorFlow's number for this type
_KEY_BYTES = 10
_SHIFTS = np.arange(_KEY_BYTES, dtype=np.uint64) * np.uint64(7)
_PLACEHOLDER_KEY = 0xF1E2_D3C4_B5A6_9788

# Each field is "number name type"; a star marks a repeated one.
_MESSAGES = {
    "Dim": "1 size int64",
    "Shape": "2 dim *Dim",
    "Tensor": "1 dtype int32, 2 shape Shape, 4 content bytes",
    "Tensors": "1 tensors *Tensor",
    "Range": "1 episode_id uint64, 2 start int32, 3 end int32",
    "Chunk": "1 key uint64, 2 range Range, 5 data Tensors, 6 tensor_count int32, 7 uncompressed_size int64",
    "Slice": "1 chunk_key uint64, 2 offset int32, 3 length int32, 4 index int32",
    "Column": "1 slices *Slice, 2 squeeze bool",
    "Trajectory": "1 columns *Column",
    "Item": "1 key uint64, 2 table string, 5 priority double, 8 trajectory Trajectory",
    "InsertRequest": "1 chunks *Chunk, 2 items *Item, 3 keep_chunk_keys *uint64",
    "InsertResponse": "1 keys *uint64",
    "Timeout": "1 milliseconds int64",
    "SampleRequest": "1 table string, 2 count int64, 3 timeout Timeout",
    "Priority": "1 key uint64, 2 priority double",
    "MutateRequest": "1 table string, 2 updates *Priority",
    "CallCount": "2 completed int64",
    "Limiter": "5 inserts CallCount, 6 samples CallCount",
    "TableInfo": "5 limiter Limiter, 7 size int64, 8 name string",
    "InfoResponse": "1 birth bytes, 2 tables *TableInfo",
    "CheckpointResponse": "1 path string",
    # These declare a response of samples with singular and repeated fields swapped. Protobuf merges the repeats
    # of a singular message, so a response parses into one list per field, and Python never loops over its entries.
    "MergedTensor": "4 contents *bytes",
    "MergedTensors": "1 tensor MergedTensor",
    "MergedChunk": "1 keys *uint64, 5 data MergedTensors",
    "MergedItem": "1 keys *uint64, 5 priorities *double",
    "MergedInfo": "1 item MergedItem, 2 probabilities *double",
    "MergedEntry": "1 info MergedInfo, 2 chunk MergedChunk, 3 completed *bool",
    "MergedResponse": "1 entry MergedEntry",
}


def _declare() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="reverb.proto", package="reverb", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".reverb.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    declared = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(kind) for name, kind in declared.message_types_by_name.items()}


MESSAGES = _declare()


def sample_request(table: str, count: int, milliseconds: int) -> bytes:
    """Encodes a request for samples that waits this long for them, or for as long as it stays open if that is -1."""
    return MESSAGES["SampleRequest"](
        table=table, count=count, timeout={"milliseconds": milliseconds}
    ).SerializeToString()


def count_confirmed(response: bytes) -> int:
    return len(MESSAGES["InsertResponse"].FromString(response).keys)


def fresh_keys(count: int) -> np.ndarray:
    """Returns random keys. Their top bit is set, so each encodes to ten bytes."""
    return np.uint64(2**63 + secrets.randbits(62)) + np.arange(count, dtype=np.uint64)


def _varints(keys: np.ndarray) -> np.ndarray:
    encoded = ((keys[:, None] >> _SHIFTS) & np.uint64(0x7F)).astype(np.uint8)
    encoded[:, :-1] |= 0x80
    return encoded


def literal_header(size: int) -> bytes:
    """Returns the header that makes `size` plain bytes a valid snappy block. Rows of floats barely compress."""
    return snappy_header(size) + bytes([63 << 2]) + (size - 1).to_bytes(4, "little")


def add_chunk(request: Any, key: int, content: bytes) -> None:
    size = cramjam.snappy.decompress_raw_len(content)
    tensor = {"dtype": _UINT8, "shape": {"dim": [{"size": 1}, {"size": size}]}, "content": content}
    request.chunks.add(
        key=key, range={"episode_id": key}, data={"tensors": [tensor]}, tensor_count=1, uncompressed_size=size
    )


def add_item(request: Any, table: str, priority: float, row_key: int, frames: Sequence[Sequence[int]] = ()) -> None:
    """Adds an item under the key of its row's chunk. `frames` holds the chunk keys of each further column."""
    columns = [{"slices": [{"chunk_key": row_key, "length": 1}], "squeeze": True}]
    columns += [{"slices": [{"chunk_key": key, "length": 1} for key in keys]} for keys in frames]
    request.items.add(key=row_key, table=table, priority=priority, trajectory={"columns": columns})


def encode_priorities(table: str, keys: np.ndarray, priorities: np.ndarray) -> bytes:
    request = MESSAGES["MutateRequest"](table=table)
    for key, priority in zip(keys.tolist(), priorities.tolist(), strict=True):
        request.updates.add(key=key, priority=priority)
    return request.SerializeToString()


def encode_rows(table: str, rows: np.ndarray, priority: float) -> bytes:
    """Encodes an insert request. Joined messages merge, so this encodes one item, tiles it, and fills in the copies."""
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
    """Decodes the chunks of `count` items into a uint8 array of shape [count, size]."""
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
